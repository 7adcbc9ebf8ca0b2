//! Newer versions of llama.cpp build an opaque `llama_batch_ext` call by call. This is its shadow.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{mem, slice};

use kvkeep_engine::Token;
use parking_lot::Mutex;

use super::{Context, EMBEDDED, Entry, HiddenState, HostBatch, Position, SeqId};
use crate::sys::bindings::llama_embd;

/// The shadow of each `llama_batch_ext`, by its address.
static SHADOWS: Mutex<BTreeMap<usize, BatchBuilder>> = Mutex::new(BTreeMap::new());

/// What the calls on one `llama_batch_ext` have put into it. The methods take llama.cpp's index.
#[derive(Clone, Debug, Default)]
pub struct BatchBuilder {
    batch: HostBatch,
    /// Tokens' further sequences.
    also_in: Vec<(usize, SeqId)>,
    /// Whether the model has M-RoPE, if we saw the batch being made.
    has_mrope: Option<bool>,
}

impl BatchBuilder {
    /// The shadow of a new batch for a context.
    pub fn new(context: Option<Context>) -> Self {
        Self { has_mrope: context.map(Context::has_mrope), ..Self::default() }
    }

    /// Works on the shadow of the batch at an address.
    pub fn at<T>(address: usize, work: impl FnOnce(&mut Self) -> T) -> T {
        work(SHADOWS.lock().entry(address).or_default())
    }

    /// Drops the shadow of a batch that is freed.
    pub fn forget(address: usize) {
        SHADOWS.lock().remove(&address);
    }

    /// Records a call that we do not know, if there is a batch at this address.
    pub(crate) fn see_unknown_call(address: usize, name: &'static str) {
        if let Some(shadow) = SHADOWS.lock().get_mut(&address) {
            shadow.batch.unknown_call = Some(name);
        }
    }

    /// Records that it was emptied. What an unknown call did may outlast that.
    pub fn clear(&mut self) {
        let HostBatch { mut entries, unknown_call, .. } = mem::take(&mut self.batch);
        entries.clear();
        let batch = HostBatch { entries, unknown_call, ..HostBatch::default() };
        *self = Self { batch, also_in: Vec::new(), has_mrope: self.has_mrope };
    }

    /// Records an attempt to add a token, or with `None` an entry that awaits an embedding.
    pub fn add(&mut self, index: i32, seq: SeqId, token: Option<Token>) {
        /// llama.cpp keeps an entry without content when it returns this.
        const INVALID_CONTENT: i32 = -2;
        if index >= 0 || index == INVALID_CONTENT {
            self.batch.is_opaque |= usize::try_from(index) != Ok(self.batch.entries.len());
            self.batch.entries.push(Entry::new(seq, Position::FIRST, token.unwrap_or(EMBEDDED)));
        }
    }

    /// Records that a token belongs to another sequence too.
    pub fn add_sequence(&mut self, index: i32, seq: SeqId) {
        if self.entry(index).is_some_and(|entry| entry.seq != seq) {
            self.also_in.push((index as usize, seq));
        }
    }

    /// Records that an entry was given an embedding.
    ///
    /// # Safety
    ///
    /// llama.cpp has just accepted the same arguments, or the index is negative.
    pub unsafe fn set_embedding(&mut self, index: i32, embd: llama_embd) {
        let is_known = self.has_mrope.is_some();
        let Some(entry) = self.entry(index).filter(|_| is_known) else { return self.set_opaque() };
        // SAFETY: the caller vouches for the arguments.
        let values = unsafe { values_of(embd) };
        match entry.token {
            EMBEDDED => entry.embedding.get_or_insert_default().values = values,
            _ => self.set_hidden(index, HiddenState::Own(values)),
        }
    }

    /// Records that an entry was given the hidden state of the position before it.
    ///
    /// # Safety
    ///
    /// llama.cpp has just accepted the same arguments.
    pub unsafe fn set_state(&mut self, index: i32, embd: llama_embd) {
        // SAFETY: the caller vouches for the arguments.
        self.set_hidden(index, HiddenState::Previous(unsafe { values_of(embd) }));
    }

    /// Records that an entry was given a hidden state.
    pub fn set_hidden(&mut self, index: i32, state: HiddenState) {
        if self.entry(index).is_none_or(|entry| entry.hidden.replace(state.into()).is_some()) {
            self.set_opaque();
        }
    }

    /// Records that it was given input that an entry has no place for.
    pub fn set_opaque(&mut self) {
        self.batch.is_opaque = true;
    }

    /// Records an entry's position.
    ///
    /// # Safety
    ///
    /// llama.cpp has just accepted the same arguments.
    pub unsafe fn set_position(&mut self, index: i32, place: *const i32) {
        let has_mrope = self.has_mrope == Some(true);
        let Some(entry) = self.entry(index) else { return };
        // SAFETY: llama.cpp has read the position, and under M-RoPE an embedding's coordinates.
        unsafe {
            entry.position = Position(*place);
            if has_mrope && entry.token == EMBEDDED {
                entry.embedding.get_or_insert_default().coordinates = *place.add(1).cast();
            }
        }
    }

    /// Records whether a token wants output.
    pub fn set_output(&mut self, index: i32, output: bool) {
        if let Some(entry) = self.entry(index) {
            entry.output = output;
        }
    }

    /// The number of its tokens.
    pub fn tokens(&self) -> usize {
        self.batch.entries.len()
    }

    /// The batch as it stands.
    pub fn batch(&self) -> HostBatch {
        let mut batch = HostBatch { shares_tokens: !self.also_in.is_empty(), ..self.batch.clone() };
        let further =
            |&(index, seq): &(usize, SeqId)| Entry { seq, ..self.batch.entries[index].clone() };
        batch.entries.extend(self.also_in.iter().map(further));
        batch.is_opaque |= batch.entries.iter().any(|entry| {
            entry.hidden.is_none()
                && entry.embedding.as_ref().is_some_and(|it| it.values.is_empty())
        });
        batch
    }

    fn entry(&mut self, index: i32) -> Option<&mut Entry> {
        self.batch.entries.get_mut(usize::try_from(index).ok()?)
    }
}

/// # Safety
///
/// llama.cpp has just read all its values.
unsafe fn values_of(embd: llama_embd) -> Arc<[f32]> {
    // SAFETY: the caller vouches for them.
    unsafe { slice::from_raw_parts(embd.data, embd.n_rows * embd.n_embd) }.into()
}
