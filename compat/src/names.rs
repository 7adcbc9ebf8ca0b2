//! The few things that nothing but a name tells. Tensors are otherwise known by identity.

/// Whether a buffer of this name may be memory of a CUDA device. The driver has the last word.
pub fn is_cuda_buffer(name: &str) -> bool {
    name.strip_prefix("CUDA").is_some_and(|device| device.parse::<u32>().is_ok())
}

/// Whether a buffer of this name is split by tensor, as with `-sm tensor`. ggml aborts on any
/// access to it but whole rows of a tensor with one stream.
pub fn is_split_buffer(name: &str) -> bool {
    name.starts_with("Meta")
}

/// Whether a tensor of this name comes from the model's file.
pub fn is_weight(name: &str) -> bool {
    name.ends_with(".weight") || name.ends_with(".bias")
}

/// Whether a graph has given a tensor of the memory another name, as Kimi Linear's does. What
/// reads it then counts in the signature. That only adds to the key, and stored caches have it so.
pub fn is_renamed(name: &str) -> bool {
    !name.starts_with("cache_")
}

/// Whether a plane of this name holds values. If those are taken for the keys of a further cache,
/// they are still cached, but neither shifted nor defragmented.
pub fn has_values(name: &str) -> bool {
    name.contains("_v_l")
}

/// Whether this architecture's window moves a whole window at a time.
pub fn has_chunked_window(architecture: &str) -> bool {
    architecture == "llama4"
}

/// The tensor in which a context exports its last layer's hidden states on a device.
pub const LAST_STATES_BUFFER: &str = "h_nextn_dev";
/// The same for the inputs of some layers.
pub const LAYER_INPUTS_BUFFER: &str = "layer_inp_dev";
