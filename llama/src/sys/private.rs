//! The private C++ methods that a booking calls. A mangled name fixes the types of the arguments,
//! and no layout is assumed: every object is opaque.

use std::ffi::c_void;

use super::Symbol;
use super::bindings::{ggml_tensor, llama_batch, llama_context};

macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $mangled:literal;)*) => {
        /// Whether this llama.cpp exports them all.
        pub fn are_exported() -> bool {
            [$(Symbol::new(concat!($mangled, "\0"))),*].iter().all(|name| name.address().is_some())
        }
        $(
            /// # Safety
            ///
            /// That of the C++ method, whose object is the first argument.
            pub unsafe fn $name($($argument: $type),*) $(-> $result)? {
                // SAFETY: the caller vouches for the arguments.
                unsafe { crate::call_real!($mangled, ($($argument: $type),*) $(-> $result)?) }
            }
        )*
    };
}

methods! {
    fn decode(context: *mut llama_context, batch: *const llama_batch) -> i32
        = "_ZN13llama_context6decodeERK11llama_batch";
    fn get_status(placement: *const c_void) -> i32
        = "_ZNK22llama_kv_cache_context10get_statusEv";
    fn get_ubatch(placement: *const c_void) -> *const c_void
        = "_ZNK22llama_kv_cache_context10get_ubatchEv";
    fn set_input_k_idxs(placement: *const c_void, cells: *mut ggml_tensor, ubatch: *const c_void)
        = "_ZNK22llama_kv_cache_context16set_input_k_idxsEP11ggml_tensorPK12llama_ubatch";
    fn apply(placement: *mut c_void) -> bool = "_ZN22llama_kv_cache_context5applyEv";
    fn delete(placement: *mut c_void) = "_ZN22llama_kv_cache_contextD0Ev";
}
