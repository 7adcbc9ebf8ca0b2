//! Has llama.cpp decode a batch of our own.

use std::ptr;

use super::{Context, Entry, HiddenState};
use crate::sys::bindings::{LLAMA_PROCESS_TYPE_DECODE, llama_batch, llama_embd};
use crate::sys::{private, real};

/// The status of a decode whose batch is not valid.
const INVALID: i32 = -1;

fn has_process() -> bool {
    crate::symbol!("llama_process").address().is_some()
}

fn embd(values: &[f32]) -> llama_embd {
    llama_embd { data: values.as_ptr(), n_rows: 1, n_embd: values.len() }
}

impl Context {
    /// A real decode, and its status.
    pub(crate) fn decode(self, entries: &[Entry]) -> i32 {
        if has_process() {
            return self.process(entries);
        }
        // SAFETY: the context is live, and so are the batch's arrays.
        self.with_batch(entries, |batch| unsafe { real::llama_decode(self.0.as_ptr(), batch) })
    }

    /// Has the next decode defragment the cache, if this is one of the older versions that can.
    /// They do so only in a KV cache of one stream.
    pub(crate) fn ask_for_own_defrag(self) -> bool {
        // SAFETY: the context is live. Where the function is gone, nothing is called.
        unsafe { private::schedule_defrag(self.0.as_ptr()) };
        private::can_schedule_defrag() || private::plans_defrag()
    }

    fn process(self, entries: &[Entry]) -> i32 {
        // SAFETY: the context is live, and the batch until it is freed. llama.cpp copies as many
        // values as it is told, and a position with at most three coordinates.
        unsafe {
            let batch = real::llama_batch_ext_init(self.0.as_ptr());
            let is_built = entries.iter().all(|entry| {
                let seq = entry.seq.0;
                let hidden = entry.hidden.as_deref();
                let index = match (hidden, &entry.embedding) {
                    (Some(HiddenState::OwnRow(row)), _) => {
                        real::llama_batch_ext_add_embd_row(batch, seq, *row)
                    }
                    (_, Some(embedding)) => {
                        real::llama_batch_ext_add_embd(batch, seq, embd(&embedding.values))
                    }
                    (_, None) => real::llama_batch_ext_add_token(batch, seq, entry.token),
                };
                // A context that takes no such state ignores it.
                let _ = match hidden {
                    Some(HiddenState::Own(values)) => {
                        real::llama_batch_ext_set_embd_token(batch, index, embd(values))
                    }
                    Some(HiddenState::Previous(values)) => {
                        real::llama_batch_ext_set_embd_state(batch, index, embd(values))
                    }
                    Some(HiddenState::PreviousRow(row)) => {
                        real::llama_batch_ext_set_embd_state_row(batch, index, *row)
                    }
                    Some(HiddenState::OwnRow(_)) | None => true,
                };
                real::llama_batch_ext_set_pos(batch, index, entry.place().as_ptr())
                    && real::llama_batch_ext_set_output_logits(batch, index, entry.output)
            });
            let status = match is_built {
                true => real::llama_process(self.0.as_ptr(), LLAMA_PROCESS_TYPE_DECODE, batch),
                false => INVALID,
            };
            real::llama_batch_ext_free(batch);
            status
        }
    }

    /// Makes a call with a batch whose arrays each have what llama.cpp reads for every entry.
    fn with_batch(self, entries: &[Entry], call: impl FnOnce(llama_batch) -> i32) -> i32 {
        let embeddings = entries.iter().filter_map(|entry| entry.embedding.as_ref());
        let mut values = Vec::from_iter(embeddings.map(|embedding| &*embedding.values)).concat();
        let is_text = values.is_empty();
        if !is_text && values.len() != entries.len() * self.embedding_width() {
            return INVALID;
        }
        let column = |field: fn(&Entry) -> i32| entries.iter().map(field).collect::<Vec<_>>();
        let mut tokens = column(|e| e.token);
        let mut positions = column(|e| e.position.0);
        if !is_text {
            (1..4).for_each(|axis| positions.extend(entries.iter().map(|e| e.place()[axis])));
        }
        let mut seqs = column(|e| e.seq.0);
        let mut seq_counts = column(|_| 1);
        let mut seq_lists: Vec<_> = seqs.iter_mut().map(ptr::from_mut).collect();
        let mut outputs: Vec<i8> = entries.iter().map(|entry| entry.output.into()).collect();
        call(llama_batch {
            n_tokens: entries.len() as i32,
            token: if is_text { tokens.as_mut_ptr() } else { ptr::null_mut() },
            embd: if is_text { ptr::null_mut() } else { values.as_mut_ptr() },
            pos: positions.as_mut_ptr(),
            n_seq_id: seq_counts.as_mut_ptr(),
            seq_id: seq_lists.as_mut_ptr(),
            logits: outputs.as_mut_ptr(),
        })
    }
}
