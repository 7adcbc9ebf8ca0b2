//! The private methods of `llama_kv_cache` that show its table of cells.
//!
//! Where they have other names, the live cache is not defragmented, and a long restore is slower.

use std::ffi::c_void;

use kvkeep_llama::events::inner;
use kvkeep_llama::{Entering, UsedCells};

hooks!(private {
    fn apply_ubatch(
        cache: *mut c_void, cells: *const c_void, ubatch: *const c_void,
    ) = |real| {
        inner::see_entering(Entering::from_raw(cache, cells, ubatch));
        real()
    };
    fn state_write_meta(
        cache: *const c_void, writer: *mut c_void, cells: *const c_void, seq: i32,
    ) = |real| if inner::should_write_records() { real() };
    fn state_write_data(
        cache: *const c_void, writer: *mut c_void, cells: *const c_void,
    ) = |real| if inner::should_write_rows(UsedCells::from_raw(cells)) { real() };
});
