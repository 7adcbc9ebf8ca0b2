//! The calls that free, copy or move a sequence's cells.

use kvkeep_llama::sys::bindings::llama_memory_t;
use kvkeep_llama::{Edit, Positions, SeqId, events};

hooks!(declared {
    fn llama_memory_clear(memory: llama_memory_t, data: bool)
        = |real| events::edit(memory.addr(), Edit::CLEAR, real);
    fn llama_memory_seq_rm(memory: llama_memory_t, seq: i32, from: i32, to: i32) -> bool
        = |real| events::edit(memory.addr(), Edit::Remove(SeqId(seq), Positions(from, to)), real);
    fn llama_memory_seq_keep(memory: llama_memory_t, seq: i32)
        = |real| events::edit(memory.addr(), Edit::Keep(SeqId(seq)), real);
    fn llama_memory_seq_cp(memory: llama_memory_t, source: i32, target: i32, from: i32, to: i32) = |real| {
        let edit = Edit::Copy(SeqId(source), SeqId(target), Positions(from, to));
        events::edit(memory.addr(), edit, real)
    };
    fn llama_memory_seq_add(memory: llama_memory_t, seq: i32, from: i32, to: i32, delta: i32)
        = |real| events::edit(memory.addr(), Edit::Shift(SeqId(seq), Positions(from, to), delta), real);
    fn llama_memory_seq_div(memory: llama_memory_t, seq: i32, from: i32, to: i32, by: i32)
        = |real| events::edit(memory.addr(), Edit::Divide(SeqId(seq), Positions(from, to), by), real);
});
