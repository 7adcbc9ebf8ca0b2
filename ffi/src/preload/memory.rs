//! The calls that free, copy or move a sequence's cells, and those that ask how far it reaches.

use kvkeep_llama::sys::bindings::llama_memory_t;
use kvkeep_llama::{Edit, Positions, SeqId, events};

/// An edit that llama.cpp never refuses.
pub fn edit(memory: llama_memory_t, edit: Edit, real: impl FnOnce()) {
    events::edit(memory.addr(), edit, || {
        real();
        true
    });
}

hooks!(declared {
    fn llama_memory_clear(memory: llama_memory_t, data: bool) = |real| edit(memory, Edit::CLEAR, real);
    fn llama_memory_seq_rm(memory: llama_memory_t, seq: i32, from: i32, to: i32) -> bool
        = |real| events::edit(memory.addr(), Edit::Remove(SeqId(seq), Positions(from, to)), real);
    fn llama_memory_seq_keep(memory: llama_memory_t, seq: i32)
        = |real| edit(memory, Edit::Keep(SeqId(seq)), real);
    fn llama_memory_seq_cp(memory: llama_memory_t, source: i32, target: i32, from: i32, to: i32)
        = |real| edit(memory, Edit::Copy(SeqId(source), SeqId(target), Positions(from, to)), real);
    fn llama_memory_seq_add(memory: llama_memory_t, seq: i32, from: i32, to: i32, delta: i32)
        = |real| edit(memory, Edit::Shift(SeqId(seq), Positions(from, to), delta), real);
    fn llama_memory_seq_div(memory: llama_memory_t, seq: i32, from: i32, to: i32, by: i32)
        = |real| edit(memory, Edit::Divide(SeqId(seq), Positions(from, to), by), real);

    fn llama_memory_seq_pos_min(memory: llama_memory_t, seq: i32) -> i32
        = |real| events::positions(memory.addr(), SeqId(seq)).map_or_else(real, |(first, _)| first);
    fn llama_memory_seq_pos_max(memory: llama_memory_t, seq: i32) -> i32
        = |real| events::positions(memory.addr(), SeqId(seq)).map_or_else(real, |(_, last)| last);
});
