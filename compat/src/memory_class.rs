//! What becomes of a model, going by the C++ class of its memory. This is `kvkeep doctor`'s
//! forecast: the library ignores the class, and tests what the memory does.

/// A kind of memory that is cached.
#[derive(Clone, Copy, Debug)]
pub struct MemoryKind {
    /// What users know it as.
    pub name: &'static str,
    /// Whether a part of it cannot be paged.
    pub has_checkpoints: bool,
}

/// The kind of a memory of this class, or why it passes through. `None` for a class that no test
/// covers. `has_window` says whether the model reports a sliding window.
pub fn forecast(class: &str, has_window: bool) -> Option<Result<MemoryKind, String>> {
    let (name, has_checkpoints) = match class {
        "llama_kv_cache" | "llama_kv_cache_unified" if !has_window => ("full attention", false),
        "llama_kv_cache" | "llama_kv_cache_iswa" => ("sliding window", true),
        "llama_memory_recurrent" => ("recurrent", true),
        "llama_memory_hybrid" => ("hybrid", true),
        "llama_memory_hybrid_iswa" => ("hybrid with a sliding window", true),
        "llama_kv_cache_dsa"
        | "llama_kv_cache_dsa_iswa"
        | "llama_kv_cache_dsv4"
        | "llama_kv_cache_msa"
        | "llama_memory_hybrid_idx" => {
            return Some(Err(format!("memory of the class {class} is not supported")));
        }
        _ => return None,
    };
    Some(Ok(MemoryKind { name, has_checkpoints }))
}
