//! Safe wrappers around llama.cpp's objects. No code above this layer follows a raw pointer.

mod adapters;
mod batch;
mod batch_builder;
mod cell_table;
mod context;
mod decoding;
mod element_type;
mod events;
mod exports;
mod graph;
mod scheduler;
mod states;
mod tensor_calls;
mod vocabulary;

use std::ffi::{CStr, c_char};
use std::path::PathBuf;

pub use batch::HostBatch;
pub use batch_builder::BatchBuilder;
pub use cell_table::{CellTable, Entering, FoundTable, Record, StreamCells, UsedCells};
pub use context::Context;
pub use element_type::ElementType;
pub use events::Events;
pub use exports::{DeviceBuffer, Export};
pub use graph::{Graph, Tensor, TensorId};
pub use kvkeep_manager::{EMBEDDED, Embedding, Entry, HiddenState, Position, Positions, SeqId};
pub use scheduler::Scheduler;
pub use tensor_calls::TensorCalls;
pub use vocabulary::Vocabulary;

use crate::sys::{self, real};

/// The commit and version of the llama.cpp in this process, if they identify its source, or else
/// the checksum that its build recorded.
pub fn source_version() -> Option<String> {
    // SAFETY: both take no arguments, and return a static string, or null if they are missing.
    let (commit, version) = unsafe { (text(real::ggml_commit()), text(real::ggml_version())) };
    let is_commit = commit.len() >= 7 && commit.bytes().all(|digit| digit.is_ascii_hexdigit());
    is_commit.then(|| format!("{version} {commit}")).or_else(sys::build::checksum)
}

/// The file that llama.cpp was loaded from.
pub fn library() -> Option<PathBuf> {
    sys::build::file()
}

/// # Safety
///
/// `string` is null, or a C string that lives for `'a`.
unsafe fn text<'a>(string: *const c_char) -> &'a str {
    // SAFETY: the caller vouches for a string that is not null.
    if string.is_null() { "" } else { unsafe { CStr::from_ptr(string) }.to_str().unwrap_or("") }
}
