//! The private methods of `llama_kv_cache` that show its table of cells.
//!
//! Where they have other names, the live cache is not defragmented.

#![allow(non_snake_case)]

use std::ffi::c_void;

use kvkeep_llama::events::inner;
use kvkeep_llama::{Entering, UsedCells};

hooks!(undeclared {
    fn _ZN14llama_kv_cache12apply_ubatchERKNS_9slot_infoERK12llama_ubatch(
        cache: *mut c_void, cells: *const c_void, ubatch: *const c_void,
    ) = |real| if inner::should_enter_tokens(Entering::from_raw(cache, cells, ubatch)) { real() };
    fn _ZNK14llama_kv_cache16state_write_metaER16llama_io_write_iRKNS_13cell_ranges_tEi(
        cache: *const c_void, writer: *mut c_void, cells: *const c_void, seq: i32,
    ) = |real| if inner::should_write_records() { real() };
    fn _ZNK14llama_kv_cache16state_write_dataER16llama_io_write_iRKNS_13cell_ranges_tE(
        cache: *const c_void, writer: *mut c_void, cells: *const c_void,
    ) = |real| if inner::should_write_rows(UsedCells::from_raw(cells)) { real() };
});
