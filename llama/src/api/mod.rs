//! Safe wrappers around llama.cpp's objects. No code above this layer follows a raw pointer.

mod batch;
mod batch_builder;
mod context;
mod graph;
mod tensor_calls;

use std::ffi::{CStr, c_char};
use std::path::PathBuf;

pub use batch::{Batch, Entry};
pub use batch_builder::BatchBuilder;
pub use context::{Context, Positions, SeqId};
pub use graph::{Graph, Tensor, TensorId};
pub use tensor_calls::TensorCalls;

use crate::sys::{self, real};

/// The commit and version of the llama.cpp in this process, if they identify its source.
pub fn source_version() -> Option<String> {
    // SAFETY: both take no arguments, and return a static string, or null if they are missing.
    let (commit, version) = unsafe { (text(real::ggml_commit()), text(real::ggml_version())) };
    let is_commit = commit.len() >= 7 && commit.bytes().all(|digit| digit.is_ascii_hexdigit());
    is_commit.then(|| format!("{version} {commit}"))
}

/// The file that llama.cpp was loaded from.
pub fn library() -> Option<PathBuf> {
    sys::library_of(real::address_of("llama_decode")?.as_ptr())
}

/// # Safety
///
/// `string` is null, or a C string that lives for `'a`.
unsafe fn text<'a>(string: *const c_char) -> &'a str {
    // SAFETY: the caller vouches for a string that is not null.
    if string.is_null() { "" } else { unsafe { CStr::from_ptr(string) }.to_str().unwrap_or("") }
}
