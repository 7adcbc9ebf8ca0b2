//! The requests for a context that a program has attached through the API.

use kvkeep_engine::eviction::PinError;
use kvkeep_engine::{Prefix, Token};

use super::Keeper;
use crate::api::{Batch, Entry, Position, SeqId};
use crate::error::{Error, ErrorKind};
use crate::session::{Full, Prefetch, Salt, Session, Setting, Skipped};

impl Keeper {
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
        let prefix = self.prefix_of(self.restorable(prompt)?, salt)?;
        self.ask(|session| session.restorable(prefix))
    }

    pub fn prefetch(&mut self, prompt: &[Token], salt: Salt) -> Result<(), Error> {
        let prefix = self.prefix_of(self.restorable(prompt)?, salt)?;
        self.ask(|session| session.prefetch(Prefetch { prefix, is_restored: false }))
    }

    pub fn pin(&mut self, tokens: &[Token], salt: Salt) -> Result<(), Error> {
        let prefix = self.prefix_of(self.checked(tokens)?, salt)?;
        self.ask(|session| session.pin(&prefix))?.map_err(|error| match error {
            PinError::Io(_) => ErrorKind::Storage.because(error.to_string()),
            _ => ErrorKind::OverBudget.because(error.to_string()),
        })
    }

    pub fn unpin(&mut self, tokens: &[Token], salt: Salt) -> Result<(), Error> {
        let prefix = self.prefix_of(self.checked(tokens)?, salt)?;
        let problem = |error| ErrorKind::Storage.because(format!("cannot remove the pin: {error}"));
        self.ask(|session| session.tiers().unpin(&prefix))?.map(drop).map_err(problem)
    }

    pub fn compact_pools(&mut self) -> Result<(), Error> {
        self.ask(|session| _ = session.tiers().compact())
    }

    /// The caller must not hold the gate.
    pub fn flush(&mut self) -> Result<(), Error> {
        let is_done = self.ask(|session| session.flush())?;
        is_done.then_some(()).ok_or_else(|| ErrorKind::Storage.because("writing is stuck"))
    }

    /// A request may decode before the host has read this batch's outputs, and has to keep them.
    pub(super) fn decode_as_it_is(
        &mut self,
        batch: Batch,
        setting: Option<Setting>,
        real: impl FnOnce() -> i32,
    ) -> i32 {
        let wanted = batch.output_indices();
        let status = self.run(batch, setting, real);
        if status == 0 {
            self.outputs.replace(Skipped::default(), wanted);
        }
        status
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

    fn prefix_of(&mut self, tokens: &[Token], salt: Salt) -> Result<Prefix, Error> {
        let setting = self.setting()?;
        self.ask(|session| session.prefix_of(tokens, salt, setting))
    }

    /// All but the last of a prompt's tokens, if they are valid.
    fn restorable<'a>(&self, prompt: &'a [Token]) -> Result<&'a [Token], Error> {
        Ok(&self.checked(prompt)?[..prompt.len().saturating_sub(1)])
    }

    fn checked<'a>(&self, tokens: &'a [Token]) -> Result<&'a [Token], Error> {
        let words = 0..self.context.words();
        let Some(at) = tokens.iter().position(|token| !words.contains(token)) else {
            return Ok(tokens);
        };
        let problem = format!("token {at} is {}, in a vocabulary of {}", tokens[at], words.end);
        Err(ErrorKind::UnknownToken.because(problem))
    }

    pub(super) fn check_sequence(&self, seq: SeqId) -> Result<(), Error> {
        let problem = || format!("{seq} is not below {}", self.context.sequences().count());
        self.context
            .has(seq)
            .then_some(())
            .ok_or_else(|| ErrorKind::UnknownSequence.because(problem()))
    }

    pub(super) fn pay(&mut self, seq: SeqId) -> Result<(), Error> {
        self.settle_aside(seq).then_some(()).ok_or_else(too_few_cells)
    }

    pub(super) fn claim(&mut self, seq: SeqId, salt: Salt) -> Result<(), Error> {
        let is_ours = self.ask(|session| session.claim(seq, salt))?;
        is_ours.then_some(()).ok_or_else(|| mismatch(seq, "holds the rows of another salt"))
    }

    /// What tokens would be computed under now.
    pub(super) fn setting(&mut self) -> Result<Setting, Error> {
        match self.setting_for(&Batch::default()) {
            Some(setting) if setting.causal => Ok(setting),
            Some(_) => Err(ErrorKind::Unsupported.because("attention is not causal")),
            None => Err(self.unsupported()),
        }
    }

    pub(super) fn ask<T>(&mut self, step: impl FnOnce(&mut Session) -> T) -> Result<T, Error> {
        self.try_to(|session| Ok(step(session)))
    }

    pub(super) fn try_to<T>(
        &mut self,
        step: impl FnOnce(&mut Session) -> Result<T, String>,
    ) -> Result<T, Error> {
        self.with_session(step).ok_or_else(|| self.unsupported())
    }

    fn unsupported(&self) -> Error {
        ErrorKind::Unsupported.because(self.reason.as_deref().unwrap_or("it is warming up"))
    }
}

pub(super) fn mismatch(seq: SeqId, problem: &str) -> Error {
    ErrorKind::Mismatch.because(format!("sequence {seq} {problem}: clear it first"))
}

pub(super) fn too_few_cells() -> Error {
    ErrorKind::ContextFull.because("the KV cache has too few free cells")
}
