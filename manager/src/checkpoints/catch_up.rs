//! Gives the host's memory the rows of deferred tokens: from a checkpoint, and else by computing.

use std::ops::Range;
use std::sync::Arc;

use super::resume;
use super::stops::{self, CheckpointHints};
use crate::batch::{DecodeMode, Edit, Position, Positions, SeqId};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::manager::CacheManager;
use crate::sequence::{GROUP_ROWS, Piece, Transcript};
use crate::{reservation, tracking};

/// A sequence on its way along a transcript.
pub struct CatchUp<'a> {
    pub manager: &'a mut CacheManager,
    pub seq: SeqId,
    pub transcript: &'a Transcript,
}

impl CatchUp<'_> {
    /// Goes to the latest checkpoint, and then on as [`Self::compute_to`] does.
    pub fn advance_to(&mut self, least: usize, mut hints: CheckpointHints) -> Result<usize> {
        let Self { seq, transcript, .. } = *self;
        let _mode = self.enter_mode().inspect_err(|_| {
            log::warn!("a prompt cannot be computed, as the context's settings changed within it");
        })?;
        self.bind_salt();
        match self.manager.cache.with(|cache| resume::resume(cache, seq, transcript, &mut hints)) {
            Err(error) if error.is_full() => return Err(error),
            // Only the cache knew how much of what the sequence holds is right.
            Err(_) => self.manager.host.remove_from(seq, Position::FIRST),
            Ok(()) => {}
        }
        self.compute_to(least, hints)
    }

    /// Computes past each place where a checkpoint is due, and at least to row `least`. Returns how
    /// far that is.
    pub fn compute_to(&mut self, least: usize, hints: CheckpointHints) -> Result<usize> {
        let Self { seq, transcript, .. } = *self;
        let mut here =
            rows_held(self.manager, seq, |_| Some(transcript)).ok_or_else(Error::fatal)?;
        loop {
            let stop = self
                .manager
                .cache
                .ask(|cache| stops::next(cache, seq, Some(transcript), hints))
                .flatten();
            let end = stop.map_or(least.max(here), |(at, _)| at);
            self.compute(here..end)?;
            let Some((_, role)) = stop else { return Ok(end) };
            self.manager.cache.ask(|cache| cache.checkpoint(seq, role));
            here = end;
        }
    }

    fn compute(&mut self, rows: Range<usize>) -> Result<()> {
        let micro_batch = self.manager.host.limits().micro_batch;
        let adapters = self.transcript.metadata.adapters_at(0);
        for Piece { entries, causal } in self.transcript.pieces(self.seq, rows) {
            // In a batch of several micro-batches, a window may lose rows. But a media chunk has to
            // come out with the same marks.
            let size = match (causal, entries[0].is_embedding()) {
                (false, _) => entries.len(),
                (true, true) => micro_batch.next_multiple_of(GROUP_ROWS),
                (true, false) => micro_batch,
            };
            let mode = DecodeMode { adapters, causal };
            let _mode = ModeGuard::enter(&self.manager.host, mode)?;
            for entries in entries.chunks(size) {
                reservation::decode_own(self.manager, entries, mode)?;
            }
        }
        Ok(())
    }

    /// Puts the host into the mode that the transcript was sent under.
    fn enter_mode(&self) -> Result<Option<ModeGuard>> {
        self.transcript.mode().map(|mode| ModeGuard::enter(&self.manager.host, mode)).transpose()
    }

    /// The sequence may have lost its salt with its last row, although the host never saw it empty.
    fn bind_salt(&mut self) {
        let Self { seq, transcript, .. } = *self;
        if self.manager.options.on_request && transcript.prefix.root() == self.manager.options.root
        {
            self.manager.cache.ask(|cache| cache.sequence(seq).bind_salt(transcript.prefix_to(0)));
        }
    }
}

/// Dropping it puts the host back into the mode that it was in.
struct ModeGuard(Arc<dyn Host>, DecodeMode);

impl ModeGuard {
    fn enter(host: &Arc<dyn Host>, mode: DecodeMode) -> Result<Self> {
        let before = host.mode().filter(|_| host.switch_mode(mode)).ok_or_else(Error::fatal)?;
        Ok(Self(Arc::clone(host), before))
    }
}

impl Drop for ModeGuard {
    fn drop(&mut self) {
        self.0.switch_mode(self.1);
    }
}

/// Whether the host takes a sequence to hold more than its memory does.
pub fn is_behind(manager: &mut CacheManager, seq: SeqId) -> bool {
    let Some(len) = manager.deferred.get(seq).map(Transcript::len) else { return false };
    !manager.cache.is_on() || rows_held(manager, seq, |it| it.deferred.get(seq)) != Some(len)
}

/// How many rows the host's memory holds of a transcript that a sequence is on its way along.
fn rows_held<'a>(
    manager: &'a mut CacheManager,
    seq: SeqId,
    transcript: impl FnOnce(&'a CacheManager) -> Option<&'a Transcript>,
) -> Option<usize> {
    let tracked = manager.cache.ask(|cache| cache.sequence(seq).len());
    let manager = &*manager;
    let transcript = transcript(manager)?;
    let end = manager.host.has(seq).then(|| manager.host.next_position(seq));
    let rows = transcript.rows_before(end.filter(|end| *end <= transcript.end())?);
    // Positions do not tell how much of an M-RoPE image there is.
    if transcript.shares_position_at(rows) {
        tracked.filter(|len| *len <= rows)
    } else {
        Some(rows)
    }
}

/// Has a sequence catch up, because something other than more of its prompt is about to happen to
/// it. After a failure its tokens are still deferred.
pub fn catch_up(manager: &mut CacheManager, seq: SeqId) -> Result<()> {
    if is_behind(manager, seq)
        && let Some(transcript) = manager.deferred.get(seq).cloned()
    {
        // Whatever is about to happen is likely to happen here again.
        let end = transcript.len();
        let hints = CheckpointHints::to_prompt_end(end);
        let reached = CatchUp { manager, seq, transcript: &transcript }.advance_to(end, hints);
        reached.inspect_err(|_| fall_back(manager, seq))?;
    }
    manager.deferred.remove(seq);
    Ok(())
}

/// The same inside a call of the host's that is not a decode. False if it fails.
pub fn catch_up_aside(manager: &mut CacheManager, seq: SeqId) -> bool {
    let result = match is_behind(manager, seq) {
        true => manager.keeping_outputs(|manager| catch_up(manager, seq)),
        false => catch_up(manager, seq),
    };
    result.is_ok() && !manager.deferred.is_lost(seq)
}

/// The same, and gives the sequence all the rows that it would have without us. A checkpoint has only
/// a window's last ones, so a sequence that was restored from one is computed again.
pub fn make_whole(manager: &mut CacheManager, seq: SeqId) -> bool {
    if !catch_up_aside(manager, seq) {
        return false;
    }
    let partial = manager.cache.ask(|cache| {
        let lacks_rows = cache.sequence(seq).state.has_partial_window
            && cache.host.first_position(seq) > Position::FIRST;
        lacks_rows.then(|| cache.exact_transcript(seq))?
    });
    let Some(transcript) = partial.flatten() else { return true };
    let computed = manager.keeping_outputs(|manager| {
        let mut catch_up = CatchUp { manager, seq, transcript: &transcript };
        let Ok(_mode) = catch_up.enter_mode() else { return Ok(0) };
        catch_up
            .manager
            .cache
            .ask(|cache| tracking::follow_edit(cache, Edit::Remove(seq, Positions::ALL)));
        catch_up.manager.host.remove_from(seq, Position::FIRST);
        catch_up.bind_salt();
        catch_up.compute_to(transcript.len(), CheckpointHints::default())
    });
    computed.inspect_err(|_| manager.deferred.insert(seq, transcript)).is_ok()
}

/// Takes a sequence with deferred tokens back to no more than the host takes it to hold.
pub fn fall_back(manager: &mut CacheManager, seq: SeqId) {
    if let Some(transcript) = manager.deferred.get(seq)
        && manager.cache.ask(|cache| resume::fall_back(cache, seq, transcript)).is_none()
    {
        manager.host.remove_from(seq, Position::FIRST);
    }
}

/// Defers all of a transcript, in the place of whatever the sequence holds beyond it.
pub fn defer_instead(manager: &mut CacheManager, seq: SeqId, transcript: Transcript) {
    manager.deferred.reset(seq);
    manager.deferred.insert(seq, transcript);
    fall_back(manager, seq);
}
