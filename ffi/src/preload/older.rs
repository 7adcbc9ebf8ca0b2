//! What llama.cpp had until August 2025, as in the b6191 of llama-cpp-python.

use std::ffi::c_void;

use kvkeep_llama::events::{self, inner};
use kvkeep_llama::sys::bindings::{llama_context, llama_memory_t};
use kvkeep_llama::{Edit, Positions, SeqId, call_real};

use super::memory::edit;

/// # Safety
///
/// The context is live.
unsafe fn memory(ctx: *mut llama_context) -> llama_memory_t {
    // SAFETY: that is the function's signature.
    unsafe { call_real!("llama_get_memory", (ctx: *mut llama_context) -> llama_memory_t) }
}

/// A `std::vector` of the places to which cells are to move.
#[derive(Default)]
#[repr(C)]
struct Moves([usize; 3]);

hooks!(undeclared {
    // These call their successors, but not through us in every build.
    fn llama_kv_self_clear(ctx: *mut llama_context) = |real| edit(memory(ctx), Edit::CLEAR, real);
    fn llama_kv_self_seq_rm(ctx: *mut llama_context, seq: i32, from: i32, to: i32) -> bool
        = |real| events::edit(memory(ctx).addr(), Edit::Remove(SeqId(seq), Positions(from, to)), real);
    fn llama_kv_self_seq_keep(ctx: *mut llama_context, seq: i32)
        = |real| edit(memory(ctx), Edit::Keep(SeqId(seq)), real);
    fn llama_kv_self_seq_cp(ctx: *mut llama_context, source: i32, target: i32, from: i32, to: i32)
        = |real| edit(memory(ctx), Edit::Copy(SeqId(source), SeqId(target), Positions(from, to)), real);
    fn llama_kv_self_seq_add(ctx: *mut llama_context, seq: i32, from: i32, to: i32, delta: i32)
        = |real| edit(memory(ctx), Edit::Shift(SeqId(seq), Positions(from, to), delta), real);
    fn llama_kv_self_seq_div(ctx: *mut llama_context, seq: i32, from: i32, to: i32, by: i32)
        = |real| edit(memory(ctx), Edit::Divide(SeqId(seq), Positions(from, to), by), real);

    fn llama_kv_self_update(ctx: *mut llama_context) = |real| events::update(real);
});

hooks!(private {
    fn unified_defrag_prepare(cache: *const c_void, most: i32) -> Moves
        = |real| if inner::may_move_cells() { real() } else { Moves::default() };
});
