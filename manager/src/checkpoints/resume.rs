//! Moves a sequence to a checkpoint: forward along a transcript, or back to where it agrees with one.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Instant;

use kvkeep_engine::counters::Reason;
use kvkeep_engine::tier::REMOTE;
use kvkeep_engine::{Checkpoint, CheckpointChain, OpenCheckpoint, Prefix};

use super::stops::CheckpointHints;
use crate::batch::{EMBEDDED, Position, SeqId};
use crate::cache::Cache;
use crate::checkpoint_queue::PendingWrite;
use crate::error::Result;
use crate::plan::{Plan, Step};
use crate::sequence::{PROMPT_TAIL, Run, StateSync, Transcript};
use crate::{draft, reservation, tracking};

/// Where a checkpoint was found.
pub enum Found {
    Queue(Arc<Checkpoint>),
    Tier(OpenCheckpoint),
}

impl Found {
    /// The latest checkpoint of a prefix among some positions.
    pub fn latest(
        cache: &mut Cache<'_>,
        prefix: &Prefix,
        positions: RangeInclusive<usize>,
    ) -> Option<Self> {
        let store = cache.store;
        // The queue is asked first, since a checkpoint leaves it once the tiers have it.
        let queued = cache.checkpoints.find(prefix, &positions);
        let from = queued.as_ref().map_or(*positions.start(), |it| it.prefix().len() + 1);
        let stored = cache.unlocked(|| store.find_checkpoint(prefix, from..=*positions.end()));
        stored.map(Self::Tier).or(queued.map(Self::Queue))
    }

    pub fn position(&self) -> usize {
        match self {
            Self::Queue(checkpoint) => checkpoint.prefix().len(),
            Self::Tier(found) => found.position,
        }
    }

    fn name(&self) -> &'static str {
        if let Self::Tier(found) = self { found.tier } else { "slot" }
    }

    /// Gives `work` its state and its chain, unless it is damaged.
    fn read<T>(
        &self,
        cache: &mut Cache<'_>,
        transcript: &Transcript,
        work: impl FnOnce(&mut Cache<'_>, &[u8], CheckpointChain) -> T,
    ) -> Option<T> {
        let Cache { store, layout, .. } = *cache;
        let found = match self {
            Self::Queue(checkpoint) => {
                let split = CheckpointChain::split_off(checkpoint.payload());
                let (state, chain) = split.filter(|_| cache.is_finite(checkpoint))?;
                return Some(work(cache, state, chain));
            }
            Self::Tier(found) => found,
        };
        // A pool may lend its own memory. Any other tier reads into the buffer.
        let mut buffer = cache.checkpoints.buffer();
        let payload = cache.unlocked(|| found.read(&mut buffer));
        if payload.is_none() && found.tier != REMOTE {
            cache.unlocked(|| store.drop_damaged_blocks(&transcript.prefix, &layout.rows));
        }
        let bytes = payload.map_or(0, <[u8]>::len);
        let result = payload
            .and_then(CheckpointChain::split_off)
            .map(|(state, chain)| work(cache, state, chain));
        if found.is_slow && result.is_some() {
            buffer.truncate(bytes);
            let checkpoint = Checkpoint::from_payload(transcript.prefix_to(found.position), buffer);
            cache.checkpoints.push(PendingWrite::urgent(checkpoint.into()));
            cache.wake_writer();
        } else {
            cache.checkpoints.recycle(buffer);
        }
        result
    }
}

/// Looks up a transcript's rows from one on.
pub fn look_up(cache: &mut Cache<'_>, seq: SeqId, prefix: Prefix, from: usize) -> Plan<'static> {
    let plan = Plan::find(cache, seq, &Arc::new(prefix), from);
    plan.adopt(cache, seq);
    plan
}

/// Brings a sequence to the latest checkpoint of a transcript, unless it is further already, and
/// notes in the hints where the transcript branches.
pub fn resume(
    cache: &mut Cache<'_>,
    seq: SeqId,
    transcript: &Transcript,
    hints: &mut CheckpointHints,
) -> Result<()> {
    fall_back(cache, seq, transcript);
    let start = cache.sequence(seq).len();
    let was_cut = cache.sequence(seq).state.was_cut;
    let plan = look_up(cache, seq, transcript.prefix.clone(), start);
    let known = plan.rows.end;
    if plan.is_declined {
        cache.stats.fall_short(seq, known, Some(Reason::ComputingFaster));
    }
    hints.branch = (known < transcript.len() && (known > start || was_cut)).then_some(known);

    jump_to_latest(cache, seq, transcript, plan)?;
    if hints.prompt.is_some() {
        confirm_chain(cache, seq, transcript);
    }
    if let Some(branch) = hints.branch {
        step_back_from(cache, seq, branch);
    }
    Ok(())
}

/// Brings a sequence to the latest checkpoint of a transcript that a plan for its next rows reaches.
pub fn jump_to_latest(
    cache: &mut Cache<'_>,
    seq: SeqId,
    transcript: &Transcript,
    plan: Plan<'static>,
) -> Result<()> {
    let mut reach = plan.rows.end;
    let mut plan = Some(plan);
    cache.store.take_declined_checkpoint();
    let mut shortfall = (reach < transcript.len()).then_some((reach, None));
    loop {
        let first = cache.sequence(seq).len() + 1;
        let Some(found) = Found::latest(cache, &transcript.prefix, first..=reach) else { break };
        let reached = jump(cache, seq, transcript, &found, plan.take());
        fall_back(cache, seq, transcript);
        reach = reached?;
        if reach == found.position() {
            break;
        }
        shortfall = Some((reach, Some(Reason::RestoreFailed)));
    }
    if cache.store.take_declined_checkpoint() {
        shortfall = Some((cache.sequence(seq).len(), Some(Reason::ComputingFaster)));
    }
    if let Some((row, reason)) = shortfall {
        cache.stats.fall_short(seq, row, reason);
    }
    Ok(())
}

/// Restores the rows up to a checkpoint, and then the checkpoint. Returns its position, or else the
/// row behind which no checkpoint can be reached. Without a plan, those rows are looked up.
fn jump(
    cache: &mut Cache<'_>,
    seq: SeqId,
    transcript: &Transcript,
    found: &Found,
    planned: Option<Plan<'static>>,
) -> Result<usize> {
    let Cache { host, layout, .. } = *cache;
    let began = Instant::now();
    let rows = cache.sequence(seq).len()..found.position();
    let mut plan = Plan::default();
    if layout.has_rows() {
        plan = planned
            .unwrap_or_else(|| look_up(cache, seq, transcript.prefix_to(rows.end), rows.start));
        plan.truncate(rows.end);
        plan.start_reading(cache.store);
    } else if cache.may_load_state() {
        // Only a reservation has the host do what is pending, and without rows there is none.
        plan.rows = rows.clone();
    }
    if plan.rows.end < rows.end {
        return Ok(plan.rows.end);
    }
    // The checkpoint is verified first, since reserving cells spoils the present state.
    let landed = found.read(cache, transcript, |cache, state, chain| {
        if !cache.is_exact(seq) {
            return Err("a sequence is not as it was tracked".into());
        }
        let sequence = cache.sequence(seq);
        // The end does not move while the rest of an M-RoPE image is reserved.
        let old_end = (!sequence.transcript.ends_in_embeddings()).then(|| sequence.end());
        let run = Run::along(transcript, seq, rows.clone());
        let lowest = run.first_position();
        let mut plan: Plan<'_> = plan;
        plan.steps.push(Step::Checkpoint { state, from: found.name() });
        plan.time = began.elapsed();
        let reached = reservation::restore(cache, run, &plan).map(|count| rows.start + count);
        if reached.as_ref().is_ok_and(|row| *row == rows.end) {
            cache.sequence(seq).state.take_from(chain, layout.has_window());
            return reached;
        }
        // A refusal may have come before the first cell, and then nothing is spoiled.
        if reached.is_ok() || !old_end.is_some_and(|end| host.ends_at(seq, end)) {
            cache.sequence(seq).state.lower(StateSync::Unknown);
        }
        tracking::abandon(cache, seq, lowest);
        reached
    });
    landed.unwrap_or(Ok(rows.end - 1))
}

/// Makes a sequence hold exactly a prefix of a transcript, and as long a one as needs no decode.
pub fn fall_back(cache: &mut Cache<'_>, seq: SeqId, transcript: &Transcript) {
    let Cache { host, layout, .. } = *cache;
    let sequence = cache.sequence(seq);
    let shared = sequence.prefix().shared_len(&transcript.prefix);
    if shared > 0 && shared == sequence.len() && cache.is_exact(seq) {
        return;
    }
    // The host does not feed its draft head again with what we compute again.
    draft::rows::spill(cache, seq);
    cache.cut_to(seq, shared);
    let may_load = cache.may_load_state() && !cache.sequence(seq).is_private;
    let reach = if may_load { cache.sequence(seq).len() } else { 0 };
    let loaded = Found::latest(cache, &transcript.prefix, 1..=reach).and_then(|found| {
        let load =
            |_: &mut Cache<'_>, state: &[u8], chain| host.load_state(seq, state).map(|()| chain);
        Some((found.position(), found.read(cache, transcript, load)??))
    });
    let (len, chain) = loaded.unwrap_or_default();
    cache.cut_to(seq, len);
    let sequence = cache.sequence(seq);
    host.remove_from(seq, sequence.end());
    sequence.state.take_from(chain, layout.has_window());
}

/// A prompt must not count on a checkpoint that has been dropped. If it is there, it is in use.
fn confirm_chain(cache: &mut Cache<'_>, seq: SeqId, transcript: &Transcript) {
    let last = cache.sequence(seq).state.chain.last();
    if let Some((at, _)) = last.filter(|(at, _)| at + 2 * PROMPT_TAIL >= transcript.len())
        && Found::latest(cache, &transcript.prefix, at..=at).is_none()
    {
        cache.sequence(seq).state.chain.truncate(at - 1);
    }
}

/// The host rolls a window back to the very token at which prompts branch. That branch's checkpoint
/// belongs a little earlier.
fn step_back_from(cache: &mut Cache<'_>, seq: SeqId, branch: usize) {
    let layout = cache.layout;
    let sequence = cache.sequence(seq);
    if let Some(state) = layout.state.as_ref().filter(|state| !state.is_recurrent)
        && let Some((at, _)) = state.spacing.for_branch(&sequence.state.chain, branch)
        && (state.spacing.first..sequence.len()).contains(&at)
        && sequence.prefix().tokens()[at - 1] != EMBEDDED
        && sequence.shared_rows.is_none()
        && cache.has_window_at(seq, at)
    {
        draft::rows::spill(cache, seq);
        cache.cut(seq, Position::of_row(at));
        cache.host.remove_from(seq, Position::of_row(at));
        cache.sequence(seq).state.sync = StateSync::Exact;
    }
}
