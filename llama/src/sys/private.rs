//! The private C++ methods that we call. A mangled name fixes the types of the arguments. A booking
//! assumes no layout, and those for the table of cells are in [`super::layouts`].

use std::ffi::c_void;

use super::bindings::{ggml_tensor, llama_batch, llama_context};

macro_rules! methods {
    ($exported:ident: $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $mangled:literal;)*) => {
        /// Whether this llama.cpp exports them all.
        pub fn $exported() -> bool {
            [$(crate::symbol!($mangled)),*].iter().all(|name| name.address().is_some())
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

methods! { are_exported:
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

methods! { table_methods_are_exported:
    fn state_write(table: *mut c_void, writer: *mut c_void, seq: i32, flags: u32)
        = "_ZNK14llama_kv_cache11state_writeER16llama_io_write_iij";
    fn state_write_meta(table: *mut c_void, writer: *mut c_void, cells: *const c_void, seq: i32)
        = "_ZNK14llama_kv_cache16state_write_metaER16llama_io_write_iRKNS_13cell_ranges_tEi";
    fn apply_ubatch(table: *mut c_void, cells: *const c_void, ubatch: *const c_void)
        = "_ZN14llama_kv_cache12apply_ubatchERKNS_9slot_infoERK12llama_ubatch";
    fn seq_rm(table: *mut c_void, seq: i32, from: i32, to: i32) -> bool
        = "_ZN14llama_kv_cache6seq_rmEiii";
    fn seq_pos_max(table: *mut c_void, seq: i32) -> i32 = "_ZNK14llama_kv_cache11seq_pos_maxEi";
    fn get_has_shift(table: *mut c_void) -> bool = "_ZNK14llama_kv_cache13get_has_shiftEv";
    fn get_n_stream(table: *mut c_void) -> u32 = "_ZNK14llama_kv_cache12get_n_streamEv";
    fn max_parallel_sequences() -> usize = "llama_max_parallel_sequences";
}

methods! { can_schedule_defrag:
    fn schedule_defrag(context: *mut llama_context) = "llama_kv_self_defrag";
}

/// Whether this is one of the few versions that lost that call, and still defragment.
pub fn plans_defrag() -> bool {
    crate::symbol!("_ZNK14llama_kv_cache14defrag_prepareEi").address().is_some()
}
