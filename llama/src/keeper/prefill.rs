//! The requests of KVCOMM: a prompt of segments, and rows that other agents are going to read.

use std::ops::Range;
use std::time::Duration;

use kvkeep_engine::anchors::{Anchors, Method, Source, Target, Template};
use kvkeep_engine::kernels::KernelError;
use kvkeep_engine::{Payload, PayloadMut, Token};

use super::Keeper;
use super::requests::{mismatch, too_few_cells};
use crate::api::{Batch, Entry, Position, Positions, SeqId};
use crate::error::{Error, ErrorKind};
use crate::reserve::FULL;
use crate::session::{Edit, Full, Salt, Setting};

/// Where a prefill's rows came from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// From the cache.
    pub restored: usize,
    /// From bases and anchors.
    pub reused: usize,
    /// From llama.cpp.
    pub computed: usize,
    /// The time that it took to compare content with anchors.
    pub comparing: Duration,
}

/// A sequence whose rows anchors read.
struct Reading<'a> {
    keeper: &'a mut Keeper,
    seq: SeqId,
}

/// A sequence that is being given a prompt.
struct Filling<'a> {
    sequence: Reading<'a>,
    tokens: &'a [Token],
    setting: Setting,
    outcome: Outcome,
}

impl Keeper {
    /// Gives an empty sequence the rows of all of a prompt's tokens but the last, or leaves it empty.
    pub fn prefill(
        &mut self,
        anchors: &Anchors,
        seq: SeqId,
        template: &Template,
        method: Method,
        salt: Salt,
    ) -> Result<Outcome, Error> {
        self.check_sequence(seq)?;
        self.pay(seq)?;
        let context = self.context;
        if !context.ends_at(seq, Position::FIRST) {
            return Err(mismatch(seq, "is not empty"));
        }
        let filled = self.keeping_outputs(|k| k.fill(anchors, seq, template, method, salt));
        if filled.is_err() {
            self.edit(Edit::Remove(seq, Positions::ALL), || {
                context.remove_from(seq, Position::FIRST);
                true
            });
        }
        filled
    }

    /// Makes some of a sequence's rows the base of their tokens.
    pub fn share(
        &mut self,
        anchors: &Anchors,
        seq: SeqId,
        rows: Range<usize>,
        salt: Salt,
    ) -> Result<(), Error> {
        self.check_sequence(seq)?;
        self.pay(seq)?;
        let (setting, held) = (self.setting()?, self.context.next_position(seq).0 as usize);
        if rows.is_empty() || rows.end > held {
            let problem = format!("{rows:?} are not some of the {held} tokens of sequence {seq}");
            return Err(ErrorKind::InvalidArgument.because(problem));
        }
        self.claim(seq, salt)?;
        let Some(scope) = self.ask(|session| session.scope(salt, setting))? else { return Ok(()) };
        let tokens = self.ask(|session| session.tokens_at(seq, rows.clone(), setting))?;
        let problem = "is not known to hold text that was decoded under the present adapters";
        let tokens = tokens.ok_or_else(|| mismatch(seq, problem))?;
        anchors.share(&scope, &tokens, rows.start, &mut Reading { keeper: self, seq });
        Ok(())
    }

    fn fill(
        &mut self,
        anchors: &Anchors,
        seq: SeqId,
        template: &Template,
        method: Method,
        salt: Salt,
    ) -> Result<Outcome, Error> {
        let (tokens, setting) = (template.tokens(), self.setting()?);
        let scope = self.ask(|session| session.scope_on(seq, salt, setting))?;
        let scope = scope.map_err(|Full| too_few_cells())?;
        let outcome = Outcome { restored: self.restore(seq, tokens, salt)?, ..Outcome::default() };
        let sequence = Reading { keeper: self, seq };
        let mut filling = Filling { sequence, tokens, setting, outcome };
        if filling.held() < template.lead() {
            filling.compute(template.lead())?;
            filling.sequence.keeper.store(seq, salt)?;
        }
        match scope {
            Some(scope) => {
                filling.outcome.comparing =
                    anchors.prefill(&scope, template, method, &mut filling)?
            }
            None => filling.compute(template.rows())?,
        }
        Ok(filling.outcome)
    }
}

impl Source for Reading<'_> {
    fn gather(&mut self, rows: Range<usize>, payload: PayloadMut) -> Result<(), KernelError> {
        let gathered = self.keeper.ask(|session| session.gather(self.seq, rows, payload));
        gathered.map_err(|error| KernelError(error.detail))?
    }
}

impl Source for Filling<'_> {
    fn gather(&mut self, rows: Range<usize>, payload: PayloadMut) -> Result<(), KernelError> {
        self.sequence.gather(rows, payload)
    }
}

impl Target for Filling<'_> {
    type Error = Error;

    fn held(&self) -> usize {
        self.outcome.restored + self.outcome.reused + self.outcome.computed
    }

    fn compute(&mut self, end: usize) -> Result<(), Error> {
        let (context, seq) = (self.sequence.keeper.context, self.sequence.seq);
        for tokens in self.tokens[self.held().min(end)..end].chunks(context.batch_size()) {
            let entries = Entry::silent(seq, Position::of_row(self.held()), tokens);
            let batch = || Batch { entries: entries.clone(), ..Batch::default() };
            let status = self.sequence.keeper.decode(batch, || context.decode(&entries));
            match status {
                0 => self.outcome.computed += tokens.len(),
                FULL => return Err(too_few_cells()),
                status => {
                    let problem = format!("llama_decode has returned {status}");
                    return Err(ErrorKind::Decode.because(problem));
                }
            }
        }
        Ok(())
    }

    fn place(&mut self, rows: Range<usize>, payload: Payload) -> Result<(), Error> {
        let (tokens, setting) = (&self.tokens[self.held()..rows.end], self.setting);
        let Reading { keeper, seq } = &mut self.sequence;
        let placed = keeper.try_to(|s| s.place(*seq, tokens, payload, rows.start, setting))?;
        self.outcome.reused += placed.map_err(|Full| too_few_cells())?;
        Ok(())
    }
}
