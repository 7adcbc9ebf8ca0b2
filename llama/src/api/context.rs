//! A `llama_context`, and the names for its sequences and positions.

use std::fmt;
use std::ops::Range;
use std::ptr::{self, NonNull};

use super::{Entry, class_of};
use crate::sys::bindings::{LLAMA_POOLING_TYPE_NONE, llama_batch, llama_context};
use crate::sys::{private, real};

/// A sequence's number within its context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SeqId(pub i32);

impl fmt::Display for SeqId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A range of positions as llama.cpp's calls give it: a negative bound is an open one.
#[derive(Clone, Copy, Debug)]
pub struct Positions(pub i32, pub i32);

impl Positions {
    /// Every position.
    pub const ALL: Self = Self(-1, -1);

    pub(crate) fn range(self) -> Range<usize> {
        usize::try_from(self.0).unwrap_or(0)..usize::try_from(self.1).unwrap_or(usize::MAX)
    }
}

/// A live `llama_context`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context(NonNull<llama_context>);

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

    /// The name of its memory's C++ class, such as `llama_kv_cache_iswa`. The C API has no way to
    /// tell one kind from another that does not assume that we know them all.
    pub(crate) fn memory_class(self) -> Option<&'static str> {
        // SAFETY: the context is live, and its memory is an object with virtual methods.
        unsafe { class_of(real::llama_get_memory(self.0.as_ptr()).cast()) }
    }

    pub(crate) fn has_encoder(self) -> bool {
        // SAFETY: the context is live, and so is its model.
        unsafe { real::llama_model_has_encoder(real::llama_get_model(self.0.as_ptr())) }
    }

    pub(crate) fn pools(self) -> bool {
        // SAFETY: the context is live.
        unsafe { real::llama_pooling_type(self.0.as_ptr()) != LLAMA_POOLING_TYPE_NONE }
    }

    /// The most tokens that one decode takes.
    pub(crate) fn batch_size(self) -> usize {
        // SAFETY: the context is live.
        unsafe { real::llama_n_batch(self.0.as_ptr()) as usize }
    }

    /// The sequences that it was made for.
    pub(crate) fn sequences(self) -> impl DoubleEndedIterator<Item = SeqId> {
        // SAFETY: the context is live.
        (0..unsafe { real::llama_n_seq_max(self.0.as_ptr()) }.cast_signed()).map(SeqId)
    }

    /// The position behind the last one of a sequence from [`Self::sequences`].
    pub(crate) fn next_position(self, seq: SeqId) -> i32 {
        // SAFETY: the context is live, and llama.cpp accepts a null memory.
        unsafe {
            real::llama_memory_seq_pos_max(real::llama_get_memory(self.0.as_ptr()), seq.0) + 1
        }
    }

    /// Removes a sequence's cells from a position on.
    pub(crate) fn remove_from(self, seq: SeqId, position: usize) {
        // SAFETY: the context is live.
        unsafe {
            let memory = real::llama_get_memory(self.0.as_ptr());
            real::llama_memory_seq_rm(memory, seq.0, position as i32, -1);
        }
    }

    /// Waits until all that was decoded is computed.
    pub(crate) fn synchronize(self) {
        // SAFETY: the context is live.
        unsafe { real::llama_synchronize(self.0.as_ptr()) }
    }

    /// The real `llama_decode`, and its result.
    pub(crate) fn decode(self, entries: &[Entry]) -> i32 {
        // SAFETY: the context is live, and so are the batch's arrays.
        with_batch(entries, |batch| unsafe { real::llama_decode(self.0.as_ptr(), batch) })
    }

    /// The private method behind `llama_decode`, which would log the end of a booking as an error.
    pub(crate) fn decode_quietly(self, entries: &[Entry]) -> i32 {
        // SAFETY: the context is live, and so are the batch's arrays.
        with_batch(entries, |batch| unsafe { private::decode(self.0.as_ptr(), &raw const batch) })
    }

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
}

/// Makes a call with a batch whose arrays each have an element for every entry.
fn with_batch(entries: &[Entry], call: impl FnOnce(llama_batch) -> i32) -> i32 {
    let column = |field: fn(&Entry) -> i32| entries.iter().map(field).collect::<Vec<_>>();
    let (mut tokens, mut positions) = (column(|e| e.token), column(|e| e.position));
    let (mut seqs, mut seq_counts) = (column(|e| e.seq.0), column(|_| 1));
    let mut seq_lists: Vec<_> = seqs.iter_mut().map(ptr::from_mut).collect();
    let mut outputs: Vec<i8> = entries.iter().map(|entry| entry.output.into()).collect();
    let batch = llama_batch {
        n_tokens: entries.len() as i32,
        token: tokens.as_mut_ptr(),
        embd: ptr::null_mut(),
        pos: positions.as_mut_ptr(),
        n_seq_id: seq_counts.as_mut_ptr(),
        seq_id: seq_lists.as_mut_ptr(),
        logits: outputs.as_mut_ptr(),
    };
    call(batch)
}
