//! A decode on a model with checkpoints.
//!
//! Each sequence's first tokens may leave the batch: they are deferred, or restored, or computed
//! ahead so as to stop for a checkpoint. What is left is then decoded as on any other model.

use super::catch_up::{self, CatchUp};
use super::resume;
use super::stops::{self, CheckpointHints, Messages};
use crate::batch::{Batch, DecodeMode, Entry, SeqId, count_before_output};
use crate::error::{Error, Result};
use crate::manager::CacheManager;
use crate::pending::Pending;
use crate::plan::Plan;
use crate::reservation::{self, Plans};
use crate::sequence::{PROMPT_TAIL, Shape, Transcript};
use crate::sharing::{self, BranchPoint, Prompt};

/// One sequence's entries in a batch, where they continue its transcript.
struct Continuation {
    /// How many rows the host takes the sequence to hold before them.
    start: usize,
    mode: DecodeMode,
    tokens: usize,
    /// How many of the first ones may leave the batch.
    removable: usize,
    role: Part,
    has_deferred: bool,
}

/// What the entries are to their request.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    /// More of the prompt is to come, and no output has to be computed now.
    PromptGoesOn,
    PromptEnds,
    /// A step of generation, or anything else that cannot wait.
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    /// They stay in the batch, behind a checkpoint if one is due.
    Decode,
    /// They are deferred if the cache has all their rows. If not, the sequence catches up.
    Defer,
    CatchUp,
}

impl Continuation {
    fn describe(manager: &mut CacheManager, batch: &Batch, entries: &[Entry]) -> Option<Self> {
        let seq = entries[0].seq;
        let mode = batch.mode.filter(|_| !batch.private.contains(&seq))?;
        let has_window = manager.layout.has_window();
        let start = with_transcript(manager, seq, |before| {
            before.is_continued_by(entries, mode, has_window).then(|| before.len())
        })??;

        let shape = Shape::of(entries);
        let activity = manager.cache.ask(|cache| cache.sequence(seq).activity.clone());
        let is_draft_step = activity.as_ref().is_some_and(|it| it.is_draft_step(shape));
        let removable = if is_draft_step { 0 } else { count_before_output(entries) };
        let can_wait = removable == entries.len() || is_output_in_vain(manager, entries, start);
        let role = if can_wait && !manager.options.on_request {
            Part::PromptGoesOn
        } else if activity.is_some_and(|it| it.ends_prompt(shape))
            || shape.outputs > 0 && catch_up::is_behind(manager, seq)
        {
            Part::PromptEnds
        } else {
            Part::Other
        };
        Some(Self {
            start,
            mode,
            tokens: entries.len(),
            removable,
            role,
            has_deferred: manager.deferred.has(seq),
        })
    }

    fn choose(&self) -> Action {
        match self.role {
            Part::PromptGoesOn => Action::Defer,
            Part::Other if self.removable == 0 && !self.has_deferred => Action::Decode,
            Part::PromptEnds | Part::Other => Action::CatchUp,
        }
    }

    fn hints(&self) -> CheckpointHints {
        let end = self.start + self.removable;
        CheckpointHints {
            // A stop at the batch's end is left to the next batch, which spares this one a split.
            last: end.min(self.start + self.tokens - 1),
            prompt: (self.role == Part::PromptEnds).then(|| (end + 1).saturating_sub(PROMPT_TAIL)),
            ..CheckpointHints::default()
        }
    }
}

/// Shows `look` what the host takes a sequence to hold, if that is known.
fn with_transcript<T>(
    manager: &mut CacheManager,
    seq: SeqId,
    look: impl FnOnce(&Transcript) -> T,
) -> Option<T> {
    match manager.deferred.get(seq) {
        Some(transcript) => Some(look(transcript)),
        None => {
            manager.cache.ask(|it| it.is_exact(seq).then(|| look(&it.sequence(seq).transcript)))?
        }
    }
}

/// After a failure the host is going to retry from where it was. Our work is not lost then, as each
/// stop has left a checkpoint.
pub fn decode(
    manager: &mut CacheManager,
    pending: &mut Pending<'_>,
    prompts: &[Prompt],
) -> Result<()> {
    // A prompt leads those behind it through the cold rows that they share.
    let rank = |seq| prompts.iter().position(|prompt| prompt.seq == seq);
    let mut parts = Vec::from_iter(pending.batch.by_sequence());
    parts.sort_by_key(|(seq, _)| rank(*seq));
    let mut deferred = Vec::new();
    let prepared = parts.iter().try_for_each(|(seq, entries)| {
        let points = |rank: usize| {
            manager.cache.ask(|it| prompts[rank].branch_points(it, &prompts[rank + 1..]))
        };
        let points = rank(*seq).and_then(points).unwrap_or_default();
        let plan = rank(*seq).and_then(|rank| prompts[rank].plan.as_ref());
        let whole = prepare(manager, pending, entries, plan, &points)?;
        deferred.extend(whole.map(|whole| (*seq, whole)));
        Ok(())
    });
    let result = prepared.and_then(|()| reservation::decode(manager, pending, Plans::new()));
    for (seq, _) in parts {
        match result {
            Ok(()) => manager.deferred.reset(seq),
            Err(_) => catch_up::fall_back(manager, seq),
        }
    }
    for (seq, transcript) in deferred.into_iter().filter(|_| result.is_ok()) {
        manager.deferred.insert(seq, transcript);
    }
    result
}

/// Takes as many of one sequence's entries out of the batch as can be seen to now. If they are all
/// to be deferred, this returns the transcript that ends with them. `plan` is from their latest
/// lookup.
fn prepare(
    manager: &mut CacheManager,
    pending: &mut Pending<'_>,
    entries: &[Entry],
    plan: Option<&Plan<'_>>,
    points: &[BranchPoint],
) -> Result<Option<Transcript>> {
    let seq = entries[0].seq;
    if manager.deferred.is_lost(seq) {
        return Err(Error::fatal());
    }
    let Some(part) = Continuation::describe(manager, &pending.batch, entries) else {
        return catch_up::catch_up(manager, seq).map(|()| None);
    };
    let start = part.start;
    let action = part.choose();
    if action == Action::Decode {
        manager.cache.ask(|cache| stops::checkpoint_here(cache, seq, part.hints()));
        return Ok(None);
    }
    let Some(mut transcript) = with_transcript(manager, seq, Transcript::clone) else {
        return Ok(None);
    };
    // From here on, the host's memory may differ from what the host takes it to hold.
    if !part.has_deferred {
        manager.deferred.insert(seq, transcript.clone());
    }
    let may_defer = action == Action::Defer;
    transcript.extend(if may_defer { entries } else { &entries[..part.removable] }, part.mode);
    let batch_start = note_message(manager, seq, &part, &transcript);
    if may_defer && can_defer(manager, seq, &transcript, start, plan) {
        pending.take_first(seq, entries.len());
        return Ok(Some(transcript));
    }
    transcript.truncate(start + part.removable);
    let transcript = &transcript;
    let messages = manager.cache.ask(|cache| {
        stops::checkpoint_neighbour(cache, seq, transcript);
        Messages::of(cache, seq, transcript, batch_start)
    });
    let hints = CheckpointHints { messages: messages.unwrap_or_default(), ..part.hints() };
    let reached = advance(CatchUp { manager, seq, transcript }, start, hints, points)?;
    pending.take_first(seq, reached - start);
    Ok(None)
}

/// Notes whether the host has cut its prompt at a user's message to begin this part of it. Returns
/// the latest such place.
fn note_message(
    manager: &mut CacheManager,
    seq: SeqId,
    part: &Continuation,
    transcript: &Transcript,
) -> Option<usize> {
    let start = part.start;
    let is_cut = start > 0
        && manager.cache.ask(|cache| stops::begins_message(cache.host, transcript, start))
            == Some(true);
    let messages = &mut manager.arrivals.messages;
    // One that lies ahead is that of a prompt which was abandoned.
    let earlier = messages.remove(&seq).filter(|row| *row < start);
    let latest = is_cut.then_some(start).or(earlier);
    messages.extend(latest.filter(|_| part.role == Part::PromptGoesOn).map(|row| (seq, row)));
    latest
}

/// Goes at least to row `start`, and on through each point where another prompt branches off, so
/// that this finds a checkpoint there. Returns how far that is.
fn advance(
    mut catch_up: CatchUp<'_>,
    start: usize,
    hints: CheckpointHints,
    points: &[BranchPoint],
) -> Result<usize> {
    let up_to = |point: &BranchPoint| CheckpointHints {
        last: hints.last.min(point.row),
        branch: point.is_certain.then_some(point.row),
        ..hints
    };
    let Some(first) = points.first() else { return catch_up.advance_to(start, hints) };
    catch_up.advance_to(start, up_to(first))?;
    let end = catch_up.transcript.len();
    for point in points.iter().filter(|point| point.row <= end) {
        catch_up.compute_to(point.row, up_to(point))?;
    }
    catch_up.compute_to(start, hints)
}

/// Whether all of a transcript from a row on has been computed before, so that a checkpoint may lie
/// at its end or behind it. Its blocks then count as used, and are the last to be dropped.
fn can_defer(
    manager: &mut CacheManager,
    seq: SeqId,
    transcript: &Transcript,
    from: usize,
    plan: Option<&Plan<'_>>,
) -> bool {
    let touched = manager.cache.ask(|cache| {
        let store = cache.store;
        // The host counts on this decode to carry out a pending copy or shift.
        cache.sequences.values().all(|sequence| !sequence.is_moving).then_some(())?;
        let rows = from..transcript.len();
        let is_known = plan.filter(|it| it.rows == rows).map(|it| it.adopt(cache, seq)).is_some()
            || resume::look_up(cache, seq, transcript.prefix.clone(), from).rows == rows;
        is_known.then(|| {
            cache.sequence(seq).state.has_grown = false;
            cache.unlocked(|| store.touch(&transcript.prefix));
        })
    });
    touched.flatten().is_some()
}

/// Many programs ask for the last output of each batch of a prompt, and read only that of the last,
/// which is seldom full. So a full one's may wait until it is read, if it cannot fail then.
fn is_output_in_vain(manager: &CacheManager, entries: &[Entry], start: usize) -> bool {
    let limits = manager.host.limits();
    entries.len() == limits.batch
        && entries.len() > PROMPT_TAIL
        && count_before_output(entries) == entries.len() - 1
        && limits.sequences == 1
        && start + entries.len() <= limits.cells
}

/// The prompts in a batch, with their deferred tokens, once no other process is worth waiting for.
pub fn wait_for_peers(manager: &mut CacheManager, batch: &Batch) -> Vec<Prompt> {
    sharing::wait_for_peers(manager, batch, |manager, entries, _| {
        (manager.cache.is_on() && !entries[0].output && !entries[0].is_embedding()).then_some(())?;
        let part =
            Continuation::describe(manager, batch, &entries).filter(|part| part.removable > 0)?;
        let seq = entries[0].seq;
        let mut transcript = with_transcript(manager, seq, Transcript::clone)?;
        transcript.extend(&entries[..part.removable], part.mode);
        Some(Prompt {
            seq,
            start: part.start,
            prefix: transcript.prefix.into(),
            is_open: Shape::of(&entries).outputs == 0,
            plan: None,
        })
    })
}
