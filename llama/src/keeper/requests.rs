//! A context that a program has attached through the API, and which caches only on request.

use std::iter;

use kvkeep_engine::Token;

use super::{Keeper, Phase};
use crate::api::{Batch, Entry, Position, SeqId};
use crate::error::{Error, ErrorKind};
use crate::process::{Process, contain};
use crate::session::{Full, Prefetch, Salt, Session, Setting};

/// Who decides what a context caches. It never becomes automatic again, so that no salted rows are
/// stored without their salt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Control {
    Automatic,
    Attached,
    /// An attachment has failed or ended.
    Detached,
    /// The context is gone.
    Freed,
}

impl Keeper {
    /// Turns automatic caching off. [`Self::finish`] and [`Self::attach_to`] have to follow.
    pub fn take_control(&mut self) -> Result<(), Error> {
        if self.control == Control::Attached {
            return Err(ErrorKind::AlreadyAttached.because("free its attachment first"));
        }
        self.produce_output();
        self.settle_all();
        self.control = Control::Detached;
        Ok(())
    }

    pub fn attach_to(&mut self, process: &Process) -> Result<(), Error> {
        let has_debts = !self.debts.texts.is_empty() || !self.debts.lost.is_empty();
        self.setting()?;
        if !has_debts {
            self.forget_outputs();
            contain(|| self.attach(process)).ok_or_else(Error::internal)?;
        }
        if has_debts || matches!(self.phase, Phase::Waiting) {
            self.phase = Phase::Passing;
            return Err(ErrorKind::ContextFull.because("attach a context while it is empty"));
        }
        self.ask(|_| ())?;
        self.control = Control::Attached;
        Ok(())
    }

    /// Saves what was stored. The caller must not hold the gate.
    pub fn detach(&mut self) {
        if self.control != Control::Attached {
            return;
        }
        self.control = Control::Detached;
        // A restored window lacks older rows, which only the session can bring back.
        let has_window = self.debts.unpaged().is_some_and(|unpaged| unpaged.window.is_some());
        let is_empty = |seq| self.context.ends_at(seq, Position::FIRST);
        match has_window && !self.context.sequences().all(is_empty) {
            true => self.tell_session(|session| _ = session.flush()),
            false => return self.finish(),
        };
    }

    /// The host is about to free the context. The caller must not hold the gate.
    pub fn free(&mut self) {
        self.finish();
        self.control = Control::Freed;
    }

    pub fn is_freed(&self) -> bool {
        self.control == Control::Freed
    }

    /// Appends what the cache has of a prompt to the part that a sequence holds, and returns how
    /// many tokens it then holds. The last one is left, for its logits.
    pub fn restore(&mut self, seq: SeqId, prompt: &[Token], salt: Salt) -> Result<usize, Error> {
        self.check_sequence(seq)?;
        let (tokens, setting) = (self.restorable(prompt)?, self.setting()?);
        if let Some(cells) = self.ask(|session| session.capacity())?.filter(|n| *n < prompt.len()) {
            let problem = format!("{} tokens do not fit a sequence of {cells}", prompt.len());
            return Err(ErrorKind::ContextFull.because(problem));
        }
        self.pay(seq)?;
        if !self.ask(|session| session.holds_start_of(seq, tokens))? {
            return Err(mismatch(seq, "is not known to hold the start of this prompt"));
        }
        self.claim(seq, salt)?;
        let start = self.ask(|session| session.len_of(seq))?;
        let entries = Entry::silent(seq, Position::of_row(start), &tokens[start..]);
        let outcome = self.keeping_outputs(|keeper| match keeper.debts.terms {
            Some(_) => keeper.restore_to_checkpoint(seq, &entries, setting),
            None => keeper.try_to(|session| session.restore_entries(&entries, setting)),
        })?;
        outcome.map_err(|Full| too_few_cells())?;
        self.ask(|session| {
            session.restored(seq, start);
            session.len_of(seq)
        })
    }

    /// Has a sequence saved as far as its rows are known, and returns how far that is.
    pub fn store(&mut self, seq: SeqId, salt: Salt) -> Result<usize, Error> {
        self.check_sequence(seq)?;
        self.pay(seq)?;
        self.claim(seq, salt)?;
        self.ask(|session| session.store(seq))
    }

    /// What [`Self::restore`] would return for an empty sequence.
    pub fn look_up(&mut self, prompt: &[Token], salt: Salt) -> Result<usize, Error> {
        let (tokens, setting) = (self.restorable(prompt)?, self.setting()?);
        self.ask(|session| session.restorable(session.prefix_of(tokens, salt, setting)))
    }

    pub fn prefetch(&mut self, prompt: &[Token], salt: Salt) -> Result<(), Error> {
        let (tokens, setting) = (self.restorable(prompt)?, self.setting()?);
        self.ask(|session| {
            let prefix = session.prefix_of(tokens, salt, setting);
            session.prefetch(Prefetch { prefix, is_restored: false });
        })
    }

    /// The caller must not hold the gate.
    pub fn flush(&mut self) -> Result<(), Error> {
        let is_done = self.ask(|session| session.flush())?;
        is_done.then_some(()).ok_or_else(|| ErrorKind::Storage.because("writing is stuck"))
    }

    /// A jump that fails may spoil the present state. The sequence then owes what it held.
    fn restore_to_checkpoint(
        &mut self,
        seq: SeqId,
        entries: &[Entry],
        setting: Setting,
    ) -> Result<Result<(), Full>, Error> {
        let held = self.ask(|session| session.text(seq, setting.adapters))?;
        let held = held.filter(|held| held.adapters == setting.adapters);
        let held = held.ok_or_else(|| mismatch(seq, "has a state that no checkpoint continues"))?;
        let mut text = held.clone();
        text.extend(entries, true);
        let outcome = self.try_to(|session| session.restore_text(seq, &text));
        if !matches!(outcome, Ok(Ok(()))) || self.ask(|s| s.len_of(seq) < held.len())? {
            self.debts.texts.insert(seq, held);
            self.fall_back(seq);
            self.pay(seq)?;
        }
        outcome
    }

    /// All but the last of a prompt's tokens, if they are valid.
    fn restorable<'a>(&self, prompt: &'a [Token]) -> Result<&'a [Token], Error> {
        self.check(prompt)?;
        Ok(&prompt[..prompt.len().saturating_sub(1)])
    }

    fn check(&self, tokens: &[Token]) -> Result<(), Error> {
        let words = 0..self.context.words();
        let Some((token, at)) = iter::zip(tokens, 0..).find(|(token, _)| !words.contains(token))
        else {
            return Ok(());
        };
        let problem = format!("token {at} is {token}, in a vocabulary of {}", words.end);
        Err(ErrorKind::UnknownToken.because(problem))
    }

    fn check_sequence(&self, seq: SeqId) -> Result<(), Error> {
        let problem = || format!("{seq} is not below {}", self.context.sequences().count());
        self.context
            .has(seq)
            .then_some(())
            .ok_or_else(|| ErrorKind::UnknownSequence.because(problem()))
    }

    fn pay(&mut self, seq: SeqId) -> Result<(), Error> {
        self.settle_aside(seq).then_some(()).ok_or_else(too_few_cells)
    }

    fn claim(&mut self, seq: SeqId, salt: Salt) -> Result<(), Error> {
        let is_ours = self.ask(|session| session.claim(seq, salt))?;
        is_ours.then_some(()).ok_or_else(|| mismatch(seq, "holds the rows of another salt"))
    }

    /// What tokens would be computed under now.
    fn setting(&mut self) -> Result<Setting, Error> {
        match self.setting_for(&Batch::default()) {
            Some(setting) if setting.causal => Ok(setting),
            Some(_) => Err(ErrorKind::Unsupported.because("attention is not causal")),
            None => Err(self.unsupported()),
        }
    }

    fn ask<T>(&mut self, step: impl FnOnce(&mut Session) -> T) -> Result<T, Error> {
        self.try_to(|session| Ok(step(session)))
    }

    fn try_to<T>(
        &mut self,
        step: impl FnOnce(&mut Session) -> Result<T, String>,
    ) -> Result<T, Error> {
        self.with_session(step).ok_or_else(|| self.unsupported())
    }

    fn unsupported(&self) -> Error {
        ErrorKind::Unsupported.because(self.reason.as_deref().unwrap_or("it is warming up"))
    }
}

fn mismatch(seq: SeqId, problem: &str) -> Error {
    ErrorKind::Mismatch.because(format!("sequence {seq} {problem}: clear it first"))
}

fn too_few_cells() -> Error {
    ErrorKind::ContextFull.because("the KV cache has too few free cells")
}
