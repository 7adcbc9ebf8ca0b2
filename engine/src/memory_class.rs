//! The kinds of model memory that are cached, by their class in llama.cpp. The library and
//! `kvkeep doctor` both go by this table.

/// A class belongs here once end-to-end tests cover it.
const CACHED: [(&str, &str); 2] = [
    ("llama_kv_cache", "full attention"),
    // Its name in older versions.
    ("llama_kv_cache_unified", "full attention"),
];

/// What kind of model has memory of this class, or why it passes through.
pub fn memory_kind(class: &str) -> Result<&'static str, String> {
    match CACHED.iter().find(|(name, _)| *name == class) {
        Some((_, kind)) => Ok(kind),
        None => Err(format!("memory of the class {class} is not supported")),
    }
}
