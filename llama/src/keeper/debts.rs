//! Debts: on a model with checkpoints, the host may take a sequence to be further than it is.
//!
//! A prompt comes one batch at a time, and reuse has to end at a checkpoint, which may lie in a
//! later batch. So a batch that was seen before and wants no output is only noted. llama.cpp's
//! memory stays valid meanwhile, and merely lags behind. A debt is nothing but tokens, so it can
//! always be paid: from a checkpoint if there is one by then, and else by computing.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use kvkeep_engine::Key;

use super::{FATAL, Keeper};
use crate::api::{Batch, Position, SeqId};
use crate::reserve::FULL;
use crate::session::{Full, Route, Text};
use crate::unpaged::Unpaged;

/// A context's debts. They outlive its session.
#[derive(Default)]
pub(super) struct Debts {
    /// The context's root and its unpaged memory, if it has checkpoints.
    pub terms: Option<(Key, Arc<Unpaged>)>,
    /// What the host takes each sequence to hold, where llama.cpp may hold less.
    pub texts: BTreeMap<SeqId, Text>,
    /// Sequences that the host changed while their debt could not be paid. Decoding them fails
    /// until it clears them.
    pub lost: BTreeSet<SeqId>,
}

impl Debts {
    pub fn unpaged(&self) -> Option<&Unpaged> {
        self.terms.as_ref().map(|(_, unpaged)| &**unpaged)
    }

    pub fn cancel(&mut self, seq: SeqId) {
        self.texts.remove(&seq);
        self.lost.remove(&seq);
    }
}

impl Keeper {
    /// The first and the last position of a sequence as the host sees it, unless llama.cpp knows.
    pub fn positions(&mut self, seq: SeqId) -> Option<(i32, i32)> {
        let unpaged = self.debts.unpaged()?;
        if let Some(len) = self.owed(seq).map(Text::len) {
            return Some((unpaged.first_position_at(len) as i32, len as i32 - 1));
        }
        // With `--swa-full`, the server rolls back to anywhere behind the first position, although
        // a restored window lacks what the tokens there see. We mend that if we know the tokens.
        // If not, the sequence shows just its last position, and can only be continued or cleared.
        let is_unsafe = unpaged.has_all_cells
            && self.context.has(seq)
            && self.context.first_position(seq) > Position::FIRST
            && self.with_session(|session| Ok(session.knows(seq))) != Some(true);
        // A lost sequence must not look empty, or the server aborts before its decode can fail.
        let last = || (self.context.next_position(seq).0 - 1).max(0);
        (is_unsafe || self.debts.lost.contains(&seq)).then(last).map(|last| (last, last))
    }

    /// What the host takes a sequence to hold, if llama.cpp does not hold that.
    pub(super) fn owed(&self, seq: SeqId) -> Option<&Text> {
        let is_paid = |text: &&Text| !self.is_passing() && self.context.ends_at(seq, text.end());
        self.debts.texts.get(&seq).filter(|text| !is_paid(text))
    }

    /// Pays a sequence's debt, because something other than more text is about to happen to it. An
    /// error is the status of a decode, and leaves the debt as it is.
    pub(super) fn settle(&mut self, seq: SeqId) -> Result<(), i32> {
        if let Some(text) = self.owed(seq).cloned() {
            // Whatever it is, it is likely to happen here again.
            let route = Route { last: text.len(), prompt: Some(text.len()), branch: None };
            self.advance(seq, &text, text.len(), route).inspect_err(|_| self.fall_back(seq))?;
        }
        self.debts.texts.remove(&seq);
        Ok(())
    }

    /// As [`Self::settle`], inside a call of the host's that is not a decode. False if it fails.
    pub(super) fn settle_aside(&mut self, seq: SeqId) -> bool {
        let is_paid = match self.owed(seq) {
            Some(_) => self.keeping_outputs(|keeper| keeper.settle(seq)),
            None => self.settle(seq),
        };
        is_paid.is_ok() && !self.debts.lost.contains(&seq)
    }

    /// Pays all debts that it can. False if any is left.
    pub fn settle_all(&mut self) -> bool {
        let all = Vec::from_iter(self.debts.texts.keys().copied());
        all.into_iter().for_each(|seq| _ = self.settle_aside(seq));
        self.debts.texts.is_empty() && self.debts.lost.is_empty()
    }

    /// Brings a sequence along a text: to its latest checkpoint, past each place where a new one is
    /// due, and at least to row `least`. Returns how far that is. An error is the status of a decode.
    pub(super) fn advance(
        &mut self,
        seq: SeqId,
        text: &Text,
        least: usize,
        mut route: Route,
    ) -> Result<usize, i32> {
        if !self.can_compute(text) {
            log::warn!("a prompt cannot be computed, as the context's settings changed within it");
            return Err(FATAL);
        }
        self.as_for(text, |keeper| {
            match keeper.with_session(|session| session.resume(seq, text, &mut route)) {
                Some(Ok(())) => {}
                Some(Err(Full)) => return Err(FULL),
                // Only the session knew how much of what the sequence holds is right.
                None => keeper.context.remove_from(seq, Position::FIRST),
            }
            keeper.walk(seq, text, least, route)
        })
    }

    /// Whether the context has the settings that a text was sent under, or can get them back.
    pub(super) fn can_compute(&mut self, text: &Text) -> bool {
        self.setting_for(&Batch::default()).is_some_and(|setting| {
            setting == text.setting()
                || setting.causal && self.adapters.earlier(text.adapters).is_some()
        })
    }

    /// Runs work under the LoRA adapters of a text that can be computed.
    pub(super) fn as_for<T>(&mut self, text: &Text, work: impl FnOnce(&mut Self) -> T) -> T {
        let Some(earlier) = self.adapters.earlier(text.adapters) else { return work(self) };
        earlier.give_to(self.context);
        let present = mem::replace(&mut self.adapters, earlier);
        let result = work(self);
        present.give_to(self.context);
        self.adapters = present;
        result
    }

    /// The part of [`Self::advance`] that computes.
    pub(super) fn walk(
        &mut self,
        seq: SeqId,
        text: &Text,
        least: usize,
        route: Route,
    ) -> Result<usize, i32> {
        loop {
            let here = usize::try_from(self.context.next_position(seq).0).ok();
            let here = here.filter(|here| *here <= text.len()).ok_or(FATAL)?;
            let stop = self.with_session(|session| Ok(session.next_stop(seq, route))).flatten();
            let end = stop.map_or(least.max(here), |(at, _)| at);
            self.compute(seq, text, here..end)?;
            let Some((_, role)) = stop else { return Ok(end) };
            self.tell_session(|session| session.checkpoint(seq, role));
        }
    }

    /// Takes a sequence back to no more than the host takes it to hold.
    pub(super) fn fall_back(&mut self, seq: SeqId) {
        if let Some(text) = self.debts.texts.get(&seq).cloned()
            && !self.tell_session(|session| session.fall_back(seq, &text))
        {
            self.context.remove_from(seq, Position::FIRST);
        }
    }

    fn compute(&mut self, seq: SeqId, text: &Text, rows: Range<usize>) -> Result<(), i32> {
        let context = self.context;
        // In a batch of several micro-batches, a window may lose rows: see `unpaged::Sight`.
        for entries in text.entries(seq, rows).chunks(context.micro_batch_size()) {
            let batch = Batch { entries: entries.into(), ..Batch::default() };
            match self.run(batch, Some(text.setting()), || context.decode(entries)) {
                0 => {}
                status => return Err(status),
            }
        }
        Ok(())
    }
}
