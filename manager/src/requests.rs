//! What a program asks of a context that it has attached through the API.

use std::sync::Arc;

use kvkeep_engine::eviction::PinError;
use kvkeep_engine::{Cursor, Prefix, Role, Token};

use crate::batch::{DecodeMode, Entry, Position, SeqId};
use crate::cache::{Cache, Prefetch};
use crate::checkpoint_queue::PendingWrite;
use crate::checkpoints::catch_up::{catch_up_aside, defer_instead};
use crate::checkpoints::resume::{self, Found};
use crate::error::{Error, ErrorKind, Result};
use crate::manager::CacheManager;
use crate::plan::Plan;
use crate::sequence::{PROMPT_TAIL, RowMetadata, Salt, Sequence};
use crate::{arrivals, defrag, reservation, tracking, writer};

/// The most prefetches that wait. Beyond it the oldest is dropped.
const MAX_PREFETCHES: usize = 64;

/// The requests to a manager that caches on request.
pub struct Requests<'a>(pub &'a mut CacheManager);

impl Requests<'_> {
    /// Appends what the cache has of a prompt to the part that a sequence holds, and returns how
    /// many tokens it then holds. The last one is left, for its logits.
    pub fn restore(&mut self, seq: SeqId, prompt: &[Token], salt: Salt) -> Result<usize> {
        self.check_sequence(seq)?;
        let tokens = self.all_but_last(prompt)?;
        let mode = self.mode()?;
        let cells = self.0.layout.streams.cells;
        if self.0.layout.has_rows() && cells < prompt.len() {
            let problem = format!("{} tokens do not fit a sequence of {cells}", prompt.len());
            return Err(ErrorKind::ContextFull.because(problem));
        }
        self.catch_up(seq)?;
        let start = self.ask(|cache| held_start_of(cache, seq, tokens))?;
        let start =
            start.ok_or_else(|| mismatch(seq, "is not known to hold the start of this prompt"))?;
        self.bind_salt(seq, salt)?;
        let entries = Entry::consecutive(seq, Position::of_row(start), &tokens[start..]);
        self.0.keeping_outputs(|manager| match manager.layout.state {
            Some(_) => restore_to_checkpoint(manager, seq, &entries, mode),
            None => manager.cache.with(|cache| restore_rows(cache, entries, mode)),
        })?;
        self.ask(|cache| {
            let sequence = cache.sequence(seq);
            if sequence.len() > start {
                // They came from the cache, and so are no secret.
                sequence.unreleased.rows = 0;
                let prefix = sequence.prefix().clone();
                queue_prefetch(cache, Prefetch { prefix, is_restored: true });
            }
            cache.sequence(seq).len()
        })
    }

    /// Has a sequence saved as far as its rows are known, and returns how far that is.
    pub fn store(&mut self, seq: SeqId, salt: Salt) -> Result<usize> {
        self.check_sequence(seq)?;
        self.catch_up(seq)?;
        self.bind_salt(seq, salt)?;
        self.ask(|cache| release(cache, seq))
    }

    /// What [`Self::restore`] would return for an empty sequence.
    pub fn look_up(&mut self, prompt: &[Token], salt: Salt) -> Result<usize> {
        let prefix = Arc::new(self.prefix_of(self.all_but_last(prompt)?, salt)?);
        self.ask(|cache| {
            let known = Plan::find(cache, SeqId(0), &prefix, 0).rows.end;
            match cache.layout.state {
                Some(_) => Found::latest(cache, &prefix, 1..=known).map_or(0, |it| it.position()),
                None => known,
            }
        })
    }

    /// Has a prompt's rows brought closer in the background.
    pub fn prefetch(&mut self, prompt: &[Token], salt: Salt) -> Result<()> {
        let prefix = self.prefix_of(self.all_but_last(prompt)?, salt)?;
        self.ask(|cache| queue_prefetch(cache, Prefetch { prefix, is_restored: false }))
    }

    /// Keeps the rows of these tokens from being dropped.
    pub fn pin(&mut self, tokens: &[Token], salt: Salt) -> Result<()> {
        let prefix = self.prefix_of(self.checked(tokens)?, salt)?;
        self.ask(|cache| cache.store.pin(&prefix, &cache.layout.rows))?.map_err(|error| match error
        {
            PinError::Io(_) => ErrorKind::Storage.because(error.to_string()),
            _ => ErrorKind::OverBudget.because(error.to_string()),
        })
    }

    /// Undoes the pin of exactly these tokens, if there is one.
    pub fn unpin(&mut self, tokens: &[Token], salt: Salt) -> Result<()> {
        let prefix = self.prefix_of(self.checked(tokens)?, salt)?;
        let problem = |error| ErrorKind::Storage.because(format!("cannot remove the pin: {error}"));
        self.ask(|cache| cache.store.unpin(&prefix))?.map(drop).map_err(problem)
    }

    /// Compacts the pools, and moves cells down until attention runs over as few as it can. Returns
    /// how many cells were moved.
    pub fn defragment(&mut self) -> Result<usize> {
        self.ask(|cache| {
            let store = cache.store;
            cache.unlocked(|| store.compact())
        })?;
        Ok(std::iter::repeat_with(|| defrag::step(self.0, 0.0, &[]))
            .take_while(|moved| *moved > 0)
            .sum())
    }

    /// Waits for all that goes on in the background. The caller must not hold the host lock.
    pub fn flush(&mut self) -> Result<()> {
        self.ask(writer::flush)?
            .then_some(())
            .ok_or_else(|| ErrorKind::Storage.because("writing is stuck"))
    }

    /// The keys that a prompt has under a salt.
    pub(crate) fn prefix_of(&self, tokens: &[Token], salt: Salt) -> Result<Prefix> {
        let mut prefix = salt.on(self.0.options.root);
        // Text at consecutive positions has no mark but at its start.
        let first = Entry::consecutive(SeqId(0), Position::FIRST, &tokens[..tokens.len().min(1)]);
        prefix.extend_marked(
            tokens,
            &RowMetadata::default().marks(&first, self.mode()?).unwrap_or_default(),
        );
        Ok(prefix)
    }

    fn all_but_last<'a>(&self, prompt: &'a [Token]) -> Result<&'a [Token]> {
        Ok(&self.checked(prompt)?[..prompt.len().saturating_sub(1)])
    }

    fn checked<'a>(&self, tokens: &'a [Token]) -> Result<&'a [Token]> {
        let words = 0..self.0.host.limits().words;
        let Some(at) = tokens.iter().position(|token| !words.contains(token)) else {
            return Ok(tokens);
        };
        let problem = format!("token {at} is {}, in a vocabulary of {}", tokens[at], words.end);
        Err(ErrorKind::UnknownToken.because(problem))
    }

    pub(crate) fn check_sequence(&self, seq: SeqId) -> Result<()> {
        let problem = || format!("{seq} is not below {}", self.0.host.limits().sequences);
        self.0
            .host
            .has(seq)
            .then_some(())
            .ok_or_else(|| ErrorKind::UnknownSequence.because(problem()))
    }

    pub(crate) fn catch_up(&mut self, seq: SeqId) -> Result<()> {
        catch_up_aside(self.0, seq).then_some(()).ok_or_else(Error::full)
    }

    pub(crate) fn bind_salt(&mut self, seq: SeqId, salt: Salt) -> Result<()> {
        let is_ours = self.ask(|cache| {
            let start = salt.on(cache.options.root);
            cache.sequence(seq).bind_salt(start)
        })?;
        is_ours.then_some(()).ok_or_else(|| mismatch(seq, "holds the rows of another salt"))
    }

    /// What tokens would be computed under now.
    pub(crate) fn mode(&self) -> Result<DecodeMode> {
        let mode = self.0.host.mode().ok_or_else(|| self.0.cache.log.refusal())?;
        if mode.causal { Ok(mode) } else { Err("attention is not causal".into()) }
    }

    pub(crate) fn ask<T>(&mut self, step: impl FnOnce(&mut Cache<'_>) -> T) -> Result<T> {
        self.0.cache.with(|cache| Ok(step(cache)))
    }
}

pub fn mismatch(seq: SeqId, problem: &str) -> Error {
    ErrorKind::Mismatch.because(format!("sequence {seq} {problem}: clear it first"))
}

/// How many rows a sequence holds, if all of them are known and exact, and are the start of these tokens.
fn held_start_of(cache: &mut Cache<'_>, seq: SeqId, tokens: &[Token]) -> Option<usize> {
    let host = cache.host;
    let Sequence { transcript, .. } = cache.sequence(seq);
    let is_start = tokens.starts_with(transcript.prefix.tokens())
        && transcript.text_len().min(transcript.metadata.exact_len()) == transcript.len()
        && host.ends_at(seq, transcript.end());
    is_start.then(|| transcript.len())
}

/// Appends what the cache has of these entries, on a model without checkpoints.
fn restore_rows(cache: &mut Cache<'_>, entries: Vec<Entry>, mode: DecodeMode) -> Result<()> {
    let Some(mut run) = tracking::run_of(cache, entries, mode) else { return Ok(()) };
    run.restorable = run.entries.len();
    let prefix = cache.sequence(run.seq).prefix_with(&run);
    let plan = resume::look_up(cache, run.seq, prefix, run.start);
    plan.start_reading(cache.store);
    reservation::restore(cache, run, &plan).map(drop)
}

/// The same on a model with checkpoints. An attempt that fails may spoil the present state, and the
/// sequence then has to catch up with what it held.
fn restore_to_checkpoint(
    manager: &mut CacheManager,
    seq: SeqId,
    entries: &[Entry],
    mode: DecodeMode,
) -> Result<()> {
    let held = manager.cache.with(|it| Ok(it.exact_transcript(seq)))?;
    let held = held.filter(|held| held.mode().is_none_or(|own| own == mode));
    let held = held.ok_or_else(|| mismatch(seq, "has a state that no checkpoint continues"))?;
    let mut transcript = held.clone();
    transcript.extend(entries, mode);
    let reached = manager.cache.with(|cache| {
        let plan = resume::look_up(cache, seq, transcript.prefix.clone(), held.len());
        resume::jump_to_latest(cache, seq, &transcript, plan).map(|()| cache.sequence(seq).len())
    });
    if !reached.as_ref().is_ok_and(|len| *len >= held.len()) {
        defer_instead(manager, seq, held);
        Requests(manager).catch_up(seq)?;
    }
    reached.map(drop)
}

fn queue_prefetch(cache: &mut Cache<'_>, prefetch: Prefetch) {
    let prefetches = &mut cache.prefetches;
    prefetches.drain(..(prefetches.len() + 1).saturating_sub(MAX_PREFETCHES));
    prefetches.push_back(prefetch);
    cache.wake_writer();
}

/// Has the writer keep a sequence's exact rows and its checkpoints, with one at its end. Returns the
/// number of those rows.
fn release(cache: &mut Cache<'_>, seq: SeqId) -> usize {
    let Cache { store, layout, .. } = *cache;
    arrivals::renew(cache, seq);
    let Sequence { transcript, .. } = cache.sequence(seq);
    let prefix = transcript.prefix_to(transcript.metadata.exact_len());
    let may_stop = !transcript.ends_in_embeddings();
    let in_tiers =
        cache.unlocked(|| store.look_up(&prefix, 0, &mut Cursor::default())).positions.end;
    release_checkpoints(cache, seq);
    // The chain also lists checkpoints that were never stored, or have been dropped.
    let tail = prefix.len().saturating_sub(PROMPT_TAIL).max(1)..=prefix.len();
    let is_long = layout.state.as_ref().is_some_and(|state| prefix.len() >= state.spacing.first);
    let needs_checkpoint = is_long && may_stop && Found::latest(cache, &prefix, tail).is_none();
    cache.synchronize();
    if needs_checkpoint {
        cache.checkpoint(seq, Role::Lasting);
        release_checkpoints(cache, seq);
    }
    cache.sequence(seq).release(in_tiers);
    cache.wake_writer();
    prefix.len()
}

/// The program has asked for them, so none waits for a pause, and none supersedes a stored one.
fn release_checkpoints(cache: &mut Cache<'_>, seq: SeqId) {
    let Sequence { transcript, unreleased, .. } = cache.sequence(seq);
    for checkpoint in unreleased.release_checkpoints(&transcript.prefix) {
        cache.checkpoints.push(PendingWrite::urgent(checkpoint.into()));
    }
}
