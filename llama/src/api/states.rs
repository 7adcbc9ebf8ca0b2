//! Reads and writes a sequence through llama.cpp's state API.

use kvkeep_engine::staged;

use super::{Context, SeqId};
use crate::sys::bindings::LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY as PARTIAL;
use crate::sys::real;

impl Context {
    /// A sequence as llama.cpp's state API writes it.
    pub(crate) fn state_of(self, seq: SeqId) -> Vec<u8> {
        // SAFETY: the context is live, and the buffer has the size that is passed.
        unsafe {
            let context = self.0.as_ptr();
            let mut state = vec![0; real::llama_state_seq_get_size(context, seq.0)];
            let size =
                real::llama_state_seq_get_data(context, state.as_mut_ptr(), state.len(), seq.0);
            state.truncate(size);
            state
        }
    }

    /// Replaces a sequence by such a state.
    pub(crate) fn set_state(self, seq: SeqId, state: &[u8]) -> Option<()> {
        // SAFETY: the context is live, and the buffer has the size that is passed.
        let size = unsafe {
            real::llama_state_seq_set_data(self.0.as_ptr(), state.as_ptr(), state.len(), seq.0)
        };
        (size > 0 && size == state.len()).then_some(())
    }

    /// Replaces the content of `state` by the part of a sequence that cannot be paged.
    pub(crate) fn partial_state(self, seq: SeqId, state: &mut Vec<u8>) -> Option<()> {
        let context = self.0.as_ptr();
        // SAFETY: the context is live, and the buffer has the size that is passed.
        let size = unsafe {
            let buffer =
                staged(state, real::llama_state_seq_get_size_ext(context, seq.0, PARTIAL))?;
            real::llama_state_seq_get_data_ext(
                context,
                buffer.as_mut_ptr(),
                buffer.len(),
                seq.0,
                PARTIAL,
            )
        };
        state.truncate(size);
        (size > 0).then_some(())
    }

    /// Replaces that part of a sequence.
    pub(crate) fn set_partial_state(self, seq: SeqId, state: &[u8]) -> Option<()> {
        // SAFETY: the context is live, and the buffer has the size that is passed.
        let size = unsafe {
            real::llama_state_seq_set_data_ext(
                self.0.as_ptr(),
                state.as_ptr(),
                state.len(),
                seq.0,
                PARTIAL,
            )
        };
        (size > 0 && size == state.len()).then_some(())
    }
}
