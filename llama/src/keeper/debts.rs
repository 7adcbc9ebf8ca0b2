//! Debts: on a model with checkpoints, the host may take a sequence to be further than it is.
//!
//! A prompt comes one batch at a time, and reuse has to end at a checkpoint, which may lie in a
//! later batch. So a batch that was seen before and wants no output is only noted. llama.cpp's
//! memory stays valid meanwhile, and merely lags behind. A debt has all its tokens and pictures,
//! so it can always be paid: from a checkpoint if there is one by then, and else by computing.

use std::collections::BTreeSet;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use kvkeep_engine::Key;

use super::owed::Owed;
use super::{FATAL, Keeper, Mode, Phase};
use crate::api::{Batch, Position, SeqId};
use crate::process;
use crate::reserve::FULL;
use crate::session::{Full, GROUP_ROWS, Piece, Route, Setting, Text};
use crate::unpaged::Unpaged;

/// A context's debts. They outlive its session.
#[derive(Default)]
pub(super) struct Debts {
    /// The context's root and its unpaged memory, if it has checkpoints.
    pub terms: Option<(Key, Arc<Unpaged>)>,
    /// What the host takes each sequence to hold, where llama.cpp may hold less.
    pub texts: Owed,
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
        if let Some(Position(end)) = self.owed(seq).map(Text::end) {
            return Some((unpaged.first_position_at(end as usize) as i32, end - 1));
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
        let is_paid =
            |text: &&Text| !self.is_passing() && self.rows_held(seq, text) == Some(text.len());
        self.debts.texts.get(&seq).filter(|text| !is_paid(text))
    }

    /// How many rows llama.cpp holds of a text that a sequence is on its way along.
    fn rows_held(&self, seq: SeqId, text: &Text) -> Option<usize> {
        let end = self.context.has(seq).then(|| self.context.next_position(seq));
        let rows = text.rows_before(end.filter(|end| *end <= text.end())?);
        // Positions do not tell how much of an M-RoPE image there is.
        match &self.phase {
            _ if !text.shares_position_at(rows) => Some(rows),
            Phase::Caching(session) if !process::is_fork() => {
                Some(session.len_of(seq)).filter(|len| *len <= rows)
            }
            _ => None,
        }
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
        self.tell_session(|session| session.reclaim(seq, text));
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
            setting.adapters == text.adapters || self.adapters.earlier(text.adapters).is_some()
        })
    }

    /// Runs work under the setting of a text that can be computed.
    pub(super) fn as_for<T>(&mut self, text: &Text, work: impl FnOnce(&mut Self) -> T) -> T {
        let work = |keeper: &mut Self| keeper.attending(true, work);
        let Some(earlier) = self.adapters.earlier(text.adapters) else { return work(self) };
        earlier.give_to(self.context);
        let present = mem::replace(&mut self.adapters, earlier);
        let result = work(self);
        present.give_to(self.context);
        self.adapters = present;
        result
    }

    /// Runs work with or without causal attention.
    fn attending<T>(&mut self, causal: bool, work: impl FnOnce(&mut Self) -> T) -> T {
        if causal != self.modes.contains(&Mode::NonCausal) {
            return work(self);
        }
        let switch = |keeper: &mut Self, causal: bool| {
            keeper.context.set_causal(causal);
            keeper.set_mode(Mode::NonCausal, !causal);
        };
        switch(self, causal);
        let result = work(self);
        switch(self, !causal);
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
        let mut here = self.rows_held(seq, text).ok_or(FATAL)?;
        loop {
            let stop =
                self.with_session(|session| Ok(session.next_stop(seq, text, route))).flatten();
            let end = stop.map_or(least.max(here), |(at, _)| at);
            self.compute(seq, text, here..end)?;
            let Some((_, role)) = stop else { return Ok(end) };
            self.tell_session(|session| session.checkpoint(seq, role));
            here = end;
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
        for Piece { entries, causal } in text.pieces(seq, rows) {
            // In a batch of several micro-batches, a window may lose rows: see `unpaged::Sight`.
            // But a picture has to come out with the same marks.
            let size = match (causal, entries[0].is_embedding()) {
                (false, _) => entries.len(),
                (true, true) => context.micro_batch_size().next_multiple_of(GROUP_ROWS),
                (true, false) => context.micro_batch_size(),
            };
            let setting = Some(Setting { causal, ..text.setting() });
            for entries in entries.chunks(size) {
                let batch = Batch { entries: entries.into(), ..Batch::default() };
                let decode =
                    |keeper: &mut Self| keeper.run(batch, setting, || context.decode(entries));
                match self.attending(causal, decode) {
                    0 => {}
                    status => return Err(status),
                }
            }
        }
        Ok(())
    }
}
