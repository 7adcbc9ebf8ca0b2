//! The private C++ methods that we call. [`kvkeep_compat`] has their names and their types' layouts.

use std::ffi::c_void;

use kvkeep_compat::layouts::{Padded, SlotInfo, StdString};
use kvkeep_compat::private_symbol;

use super::bindings::llama_context;

macro_rules! methods {
    ($exported:ident: $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        /// Whether this llama.cpp exports them all.
        pub fn $exported() -> bool {
            [$(crate::symbol!(private_symbol!($name))),*].iter().all(|name| name.address().is_some())
        }
        $(
            /// # Safety
            ///
            /// That of the C++ method, whose object is the first argument.
            pub unsafe fn $name($($argument: $type),*) $(-> $result)? {
                // SAFETY: the caller vouches for the arguments.
                unsafe { crate::call_real!(private_symbol!($name), ($($argument: $type),*) $(-> $result)?) }
            }
        )*
    };
}

methods! { can_find_slots:
    fn find_slot(table: *mut c_void, ubatch: *const c_void, is_contiguous: bool) -> Padded<SlotInfo<'static>>;
    fn operator_delete(allocation: *const c_void);
}

methods! { table_methods_are_exported:
    fn state_write(table: *mut c_void, writer: *mut c_void, seq: i32, flags: u32);
    fn state_write_meta(table: *mut c_void, writer: *mut c_void, cells: *const c_void, seq: i32);
    fn apply_ubatch(table: *mut c_void, cells: *const c_void, ubatch: *const c_void);
    fn seq_rm(table: *mut c_void, seq: i32, from: i32, to: i32) -> bool;
    fn seq_pos_max(table: *mut c_void, seq: i32) -> i32;
    fn get_has_shift(table: *mut c_void) -> bool;
    fn get_n_stream(table: *mut c_void) -> u32;
    fn max_parallel_sequences() -> usize;
}

methods! { can_schedule_defrag:
    fn schedule_defrag(context: *mut llama_context);
}

methods! { can_show_slot_stats:
    fn stats_to_json(stats: *const u64) -> Padded<()>;
    fn dump_json(json: *const Padded<()>, indent: i32) -> Padded<StdString>;
    fn destroy_json(json: *mut Padded<()>);
}

/// What llama-server makes of some words as the `timings` of a reply, if it can be asked.
///
/// # Safety
///
/// They begin with a `server_slot_stats`.
pub unsafe fn slot_stats_as_json(stats: &[u64]) -> Option<String> {
    // SAFETY: the caller vouches for the words. A JSON value may be moved, as may a string that has
    // allocated its bytes, and both are freed once.
    can_show_slot_stats().then(|| unsafe {
        let mut json = stats_to_json(stats.as_ptr());
        let StdString { bytes, len } = dump_json(&json, -1).0;
        destroy_json(&mut json);
        (len > StdString::MAX_INLINE_BYTES).then(|| {
            let text = String::from_utf8_lossy(std::slice::from_raw_parts(bytes, len)).into_owned();
            operator_delete(bytes.cast());
            text
        })
    })?
}

/// Whether this is one of the few versions that lost that call, and still defragment.
pub fn plans_defrag() -> bool {
    crate::symbol!(private_symbol!(defrag_prepare)).address().is_some()
}

/// Whether this version gives its graphs the Hadamard matrix as an input.
pub fn has_rotation_input() -> bool {
    crate::symbol!(private_symbol!(set_input_k_rot)).address().is_some()
}
