//! A `llama_context`.

use std::ptr::NonNull;

use super::{Position, Positions, SeqId, text};
use crate::sys::bindings::{
    LLAMA_POOLING_TYPE_NONE, LLAMA_ROPE_TYPE_IMROPE, LLAMA_ROPE_TYPE_MROPE, llama_context,
};
use crate::sys::real;

/// A live `llama_context`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context(pub(super) NonNull<llama_context>);

// SAFETY: a context belongs to no thread, and `from_raw` demands that calls take turns.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Wraps a pointer, unless it is null.
    ///
    /// # Safety
    ///
    /// The context stays alive until [`crate::events::free`] is told of it, and the host calls it
    /// from one thread at a time.
    pub unsafe fn from_raw(context: *mut llama_context) -> Option<Self> {
        NonNull::new(context).map(Self)
    }

    /// The pointer that it wraps.
    pub fn as_ptr(self) -> *mut llama_context {
        self.0.as_ptr()
    }

    /// The address of its model.
    pub(crate) fn model(self) -> usize {
        // SAFETY: the context is live.
        unsafe { real::llama_get_model(self.0.as_ptr()) }.addr()
    }

    /// The address of its memory, which is 0 if it has none.
    pub(crate) fn memory(self) -> usize {
        // SAFETY: the context is live.
        unsafe { real::llama_get_memory(self.0.as_ptr()) }.addr()
    }

    /// The context that it reads, if it is a draft head that names one.
    pub(crate) fn other(self) -> Option<Self> {
        // SAFETY: the context is live, and the host has to keep the other one so.
        unsafe { Self::from_raw(real::llama_get_ctx_other(self.0.as_ptr())) }
    }

    pub(crate) fn has_encoder(self) -> bool {
        // SAFETY: the context is live, and so is its model.
        unsafe { real::llama_model_has_encoder(real::llama_get_model(self.0.as_ptr())) }
    }

    pub(crate) fn pools(self) -> bool {
        // SAFETY: the context is live.
        unsafe { real::llama_pooling_type(self.0.as_ptr()) != LLAMA_POOLING_TYPE_NONE }
    }

    /// The number of values in an embedding, or 0 if this llama.cpp does not tell.
    pub(super) fn embedding_width(self) -> usize {
        // SAFETY: the context is live, and so is its model.
        let width = unsafe { real::llama_model_n_embd_inp(real::llama_get_model(self.0.as_ptr())) };
        usize::try_from(width).unwrap_or(0)
    }

    /// Whether an embedding has three coordinates beside its position.
    pub(crate) fn has_mrope(self) -> bool {
        // SAFETY: the context is live, and so is its model.
        let kind = unsafe { real::llama_model_rope_type(real::llama_get_model(self.0.as_ptr())) };
        matches!(kind, LLAMA_ROPE_TYPE_MROPE | LLAMA_ROPE_TYPE_IMROPE)
    }

    /// The name of its model's architecture.
    pub(crate) fn architecture(self) -> String {
        self.metadata(c"general.architecture")
    }

    /// A value of its model's metadata, or nothing.
    pub(crate) fn metadata(self, key: &std::ffi::CStr) -> String {
        let mut name = [0; 256];
        // SAFETY: the model is live, and llama.cpp ends what it writes within the size with a zero.
        unsafe {
            let model = real::llama_get_model(self.0.as_ptr());
            real::llama_model_meta_val_str(model, key.as_ptr(), name.as_mut_ptr(), name.len());
            text(name.as_ptr()).into()
        }
    }

    /// The size of its model's sliding window.
    pub(crate) fn window_tokens(self) -> Option<usize> {
        // SAFETY: the context is live, and so is its model.
        let tokens = unsafe { real::llama_model_n_swa(real::llama_get_model(self.0.as_ptr())) };
        usize::try_from(tokens).ok().filter(|&tokens| tokens > 0)
    }

    /// Whether it keeps the recurrent states of the last few tokens, to roll back to.
    pub(crate) fn keeps_past_states(self) -> bool {
        // SAFETY: the context is live.
        unsafe { real::llama_n_rs_seq(self.0.as_ptr()) > 0 }
    }

    /// The most tokens that one decode takes.
    pub(crate) fn batch_size(self) -> usize {
        // SAFETY: the context is live.
        unsafe { real::llama_n_batch(self.0.as_ptr()) as usize }
    }

    /// The most tokens in one graph.
    pub(crate) fn micro_batch_size(self) -> usize {
        // SAFETY: the context is live.
        unsafe { real::llama_n_ubatch(self.0.as_ptr()) as usize }
    }

    /// The most tokens that it holds, in all sequences together.
    pub(crate) fn cells(self) -> usize {
        // SAFETY: the context is live.
        unsafe { real::llama_n_ctx(self.0.as_ptr()) as usize }
    }

    /// The sequences that it was made for.
    pub(crate) fn sequences(self) -> impl DoubleEndedIterator<Item = SeqId> {
        // SAFETY: the context is live.
        (0..unsafe { real::llama_n_seq_max(self.0.as_ptr()) }.cast_signed()).map(SeqId)
    }

    /// The position behind the last one of a sequence from [`Self::sequences`].
    pub(crate) fn next_position(self, seq: SeqId) -> Position {
        // SAFETY: the context is live, and llama.cpp accepts a null memory.
        let last = unsafe {
            real::llama_memory_seq_pos_max(real::llama_get_memory(self.0.as_ptr()), seq.0)
        };
        Position(last).next()
    }

    /// The first position that all parts of the memory have of such a sequence, or -1.
    pub(crate) fn first_position(self, seq: SeqId) -> Position {
        // SAFETY: the context is live, and llama.cpp accepts a null memory.
        Position(unsafe {
            real::llama_memory_seq_pos_min(real::llama_get_memory(self.0.as_ptr()), seq.0)
        })
    }

    pub(crate) fn has(self, seq: SeqId) -> bool {
        self.sequences().any(|id| id == seq)
    }

    /// The size of its model's vocabulary.
    pub(crate) fn words(self) -> i32 {
        // SAFETY: the context is live, and so is its model.
        unsafe {
            let model = real::llama_get_model(self.0.as_ptr());
            real::llama_vocab_n_tokens(real::llama_model_get_vocab(model))
        }
    }

    /// The token that begins a text, if its model has one.
    pub(crate) fn first_token(self) -> Option<i32> {
        // SAFETY: the context is live, and so is its model.
        let token = unsafe {
            let model = real::llama_get_model(self.0.as_ptr());
            real::llama_vocab_bos(real::llama_model_get_vocab(model))
        };
        (0..self.words()).contains(&token).then_some(token)
    }

    /// The number of positions that its model was trained on.
    pub(crate) fn trained_positions(self) -> usize {
        // SAFETY: the context is live, and so is its model.
        let count =
            unsafe { real::llama_model_n_ctx_train(real::llama_get_model(self.0.as_ptr())) };
        usize::try_from(count).unwrap_or(0)
    }

    /// A copy of the logits at an index of the last batch, if it has any there.
    pub(crate) fn logits(self, index: i32) -> Option<Vec<f32>> {
        // SAFETY: the context is live, and its logits have a value for each word.
        unsafe {
            let words = usize::try_from(self.words()).ok()?;
            let logits = NonNull::new(real::llama_get_logits_ith(self.0.as_ptr(), index))?;
            Some(NonNull::slice_from_raw_parts(logits, words).as_ref().into())
        }
    }

    /// Removes a sequence's cells from a position on.
    pub(crate) fn remove_from(self, seq: SeqId, position: Position) {
        self.remove(seq, Positions(position.0, -1));
    }

    /// Removes some of a sequence's cells.
    pub(crate) fn remove(self, seq: SeqId, Positions(from, to): Positions) {
        // SAFETY: the context is live.
        unsafe {
            let memory = real::llama_get_memory(self.0.as_ptr());
            real::llama_memory_seq_rm(memory, seq.0, from, to);
        }
    }

    /// Whether its attention is causal, if this llama.cpp tells.
    pub(crate) fn says_it_is_causal(self) -> Option<bool> {
        // SAFETY: the context is live.
        real::address_of("llama_get_causal_attn")
            .map(|_| unsafe { real::llama_get_causal_attn(self.0.as_ptr()) })
    }

    pub(crate) fn set_causal(self, causal: bool) {
        // SAFETY: the context is live.
        unsafe { real::llama_set_causal_attn(self.0.as_ptr(), causal) }
    }

    /// Waits until all that was decoded is computed.
    pub(crate) fn synchronize(self) {
        // SAFETY: the context is live.
        unsafe { real::llama_synchronize(self.0.as_ptr()) }
    }
}
