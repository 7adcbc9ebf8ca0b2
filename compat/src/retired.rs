//! The roots that kvkeep's first release may have filled with wrong rows. They get new keys, and
//! what lies under the old ones is evicted like anything else that is not used.

use kvkeep_engine::{Key, KeyBuilder};

/// How many rules [`replace`] has. It is part of a root's record, so that no other build finds a root
/// by a record from before a rule that may have retired it.
pub const RULES: i64 = 2;

/// What a context shows of its llama.cpp and its memory.
#[derive(Clone, Copy, Debug)]
pub struct Evidence<'a> {
    /// The name of the input that holds the cells of a batch's keys.
    pub cells_input: &'a str,
    /// Whether llama.cpp exports `private_symbol!(set_input_k_rot)`.
    pub has_rotation_input: bool,
    /// Whether it has a sliding window.
    pub has_window: bool,
    /// Whether any plane has a quantized type.
    pub is_quantized: bool,
}

/// The key that stands in the place of a root, which is the root itself unless that is retired.
pub fn replace(root: Key, evidence: Evidence<'_>) -> Key {
    // From 0.6.0 on, the inputs of a window's cells and of the paged ones share this name. That
    // release told them apart by name.
    let shares_names = evidence.cells_input == "attn_inp_k_idxs";
    let mistook_cells = shares_names && evidence.has_window;
    // From 1.0.0 on, the Hadamard matrix is no input, and that release left it out of the key.
    let mixed_rotations = shares_names && !evidence.has_rotation_input && evidence.is_quantized;
    if mistook_cells || mixed_rotations {
        KeyBuilder::new("retired").bytes(root.0).finish()
    } else {
        root
    }
}
