//! A program attaches a context through the API, or lets go of it.

use super::{Keeper, Phase};
use crate::api::Position;
use crate::error::{Error, ErrorKind};
use crate::process::{Process, contain};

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
        // As with a saved state, nobody is going to know what a restored window lacks.
        self.prepare_to_save_all();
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
        if has_window && !self.context.sequences().all(is_empty) {
            self.tell_session(|session| _ = session.flush());
        } else {
            self.finish();
        }
    }

    /// The host is about to free the context. The caller must not hold the gate.
    pub fn free(&mut self) {
        self.finish();
        self.control = Control::Freed;
    }

    pub fn is_freed(&self) -> bool {
        self.control == Control::Freed
    }
}
