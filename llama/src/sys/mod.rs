//! llama.cpp's declarations, and its functions as found at run time.
//!
//! Nothing is linked: programs that are not llama.cpp inherit the preload too.

#[allow(missing_docs, non_camel_case_types, non_upper_case_globals)]
pub mod bindings;
pub(crate) mod layouts;
pub(crate) mod private;
pub(crate) mod real;
mod symbol;

pub use symbol::Symbol;
pub(crate) use symbol::library_of;
