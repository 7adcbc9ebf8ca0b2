//! The kinds of model memory that are cached, by their class in llama.cpp. The library and
//! `kvkeep doctor` both go by this table.

/// A kind of memory that is cached.
#[derive(Clone, Copy, Debug)]
pub struct MemoryKind {
    /// What users know it as.
    pub name: &'static str,
    /// Whether a part of it cannot be paged.
    pub has_checkpoints: bool,
}

/// A class belongs here once end-to-end tests cover it.
const CACHED: [(&str, &str, bool); 6] = [
    ("llama_kv_cache", "full attention", false),
    // Its name in older versions.
    ("llama_kv_cache_unified", "full attention", false),
    ("llama_kv_cache_iswa", "sliding window", true),
    ("llama_memory_recurrent", "recurrent", true),
    ("llama_memory_hybrid", "hybrid", true),
    ("llama_memory_hybrid_iswa", "hybrid with a sliding window", true),
];

/// What kind of model has memory of this class, or why it passes through.
pub fn memory_kind(class: &str) -> Result<MemoryKind, String> {
    match CACHED.iter().find(|(known, ..)| *known == class) {
        Some(&(_, name, has_checkpoints)) => Ok(MemoryKind { name, has_checkpoints }),
        None => Err(format!("memory of the class {class} is not supported")),
    }
}
