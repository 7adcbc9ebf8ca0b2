//! The outputs of the host's last batch, which it has to find although we shortened the batch, or
//! have decoded since.

use std::cell::RefCell;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use super::Keeper;
use crate::api::{Batch, Context};
use crate::session::Skipped;

#[derive(Default)]
pub(super) struct Outputs {
    skipped: Skipped,
    /// The host's indices of the entries that wanted output. Only needed where there are debts or
    /// requests.
    wanted: Vec<i32>,
    kept: Option<KeptLogits>,
    /// Whether the one output was deferred with its batch, and so is not computed yet.
    pub is_owed: bool,
}

/// A copy of the logits, from before a decode of ours replaced llama.cpp's.
#[derive(Clone)]
pub struct KeptLogits {
    wanted: Arc<[i32]>,
    /// The host may write to them, so they are only ever reached by pointer.
    values: Arc<[AtomicU32]>,
}

thread_local! {
    /// For llama.cpp's own calls to its getters, which find the keeper in use.
    static LENT: RefCell<Option<KeptLogits>> = const { RefCell::new(None) };
}

impl Outputs {
    pub fn replace(&mut self, skipped: Skipped, wanted: Vec<i32>) {
        *self = Self { skipped, wanted, kept: None, is_owed: false };
    }

    /// The batch that was decoded was itself only a part of the host's.
    pub fn leave_out(&mut self, earlier: &Skipped) {
        self.skipped = earlier.and(&self.skipped);
    }

    fn copy(&self, context: Context) -> Option<KeptLogits> {
        let rows = self.wanted.iter().map(|&index| context.logits(self.skipped.translate(index)));
        let values = rows.collect::<Option<Vec<_>>>()?.concat();
        let values: Arc<[_]> = values.into_iter().map(|value| value.to_bits().into()).collect();
        (!values.is_empty()).then(|| KeptLogits { wanted: self.wanted[..].into(), values })
    }
}

impl KeptLogits {
    /// Those that a hook further up this thread's stack has lent.
    pub fn lent() -> Option<Self> {
        LENT.try_with(|lent| lent.borrow().clone()).ok().flatten()
    }

    /// Where the logits of all outputs begin.
    pub fn all(&self) -> *mut f32 {
        self.values.as_ptr().cast_mut().cast()
    }

    /// Where those at one of the host's indices begin. A negative one counts outputs from the end.
    pub fn at(&self, index: i32) -> *mut f32 {
        let row = match index {
            ..0 => self.wanted.len().checked_sub(index.unsigned_abs() as usize),
            _ => self.wanted.binary_search(&index).ok(),
        };
        let width = self.values.len() / self.wanted.len();
        row.map_or(std::ptr::null_mut(), |row| self.all().wrapping_add(row * width))
    }
}

impl Keeper {
    /// Runs a call that reads the output at one of the host's indices, and gives it llama.cpp's.
    pub fn output<T>(&self, index: i32, real: impl FnOnce(i32) -> T) -> T {
        let Some(kept) = self.kept_logits() else {
            return real(self.outputs.skipped.translate(index));
        };
        let _ = LENT.try_with(|lent| lent.replace(Some(kept)));
        let result = real(index);
        let _ = LENT.try_with(RefCell::take);
        result
    }

    /// Computes an output that was deferred. Any call of the host's but a decode has to begin with
    /// this, as it may read that output, or change what it comes from.
    pub fn produce_output(&mut self) {
        if !mem::take(&mut self.outputs.is_owed) {
            return;
        }
        let (context, wanted) = (self.context, mem::take(&mut self.outputs.wanted));
        let Some((&seq, text)) = self.debts.texts.iter_mut().next() else { return };
        let (whole, last) = (text.clone(), text.len() - 1);
        let mut entries = text.entries(seq, last..last + 1);
        entries[0].output = true;
        text.truncate(last);
        let batch = Batch { entries: entries.clone(), ..Batch::default() };
        let setting = Some(whole.setting());
        if self.decode_deferring(batch, &[], setting, || context.decode(&entries)) == 0 {
            self.outputs.replace(Skipped::of((0..context.batch_size() - 1).collect()), wanted);
        } else {
            log::warn!("a batch that was deferred cannot be computed, so it has no output");
            self.debts.texts.insert(seq, whole);
        }
    }

    pub fn kept_logits(&self) -> Option<KeptLogits> {
        self.outputs.kept.clone()
    }

    /// The host's last batch is one that we did not shorten.
    pub fn forget_outputs(&mut self) {
        self.outputs = Outputs::default();
    }

    /// Runs work that decodes, although the host may not have read its own outputs yet.
    pub(super) fn keeping_outputs<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let mut outputs = mem::take(&mut self.outputs);
        outputs.kept = outputs.kept.take().or_else(|| outputs.copy(self.context));
        let result = work(self);
        self.outputs = outputs;
        result
    }
}
