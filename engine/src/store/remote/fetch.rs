//! The remote tier on the inference path: lookups and fetches, each under the deadline.

use std::ops::Range;

use super::Remote;
use super::lookup::Purpose;
use super::queue::Sample;
use crate::store::cost_model::ComputeCost;
use crate::store::{Cursor, Lookup, Piece, Store};
use crate::tier::{Deadline, REMOTE_BLOCK_ROWS};
use crate::{BlockId, BlockKind, PAGE_ROWS, Prefix, Shape};

/// In bytes a second, what a large lookup has to manage beyond the deadline.
const LOOKUP_SPEED: f64 = 10e6;
/// So few rows are not asked for once their sequence has left all that the tier has. A draft model
/// would ask at each step.
const FEW_ROWS: usize = 64;
/// What a checkpoint may have beyond twice its model's size, such as its chain.
const SPARE_BYTES: usize = 16 << 20;

/// The bytes of its block's payload that a piece needs, unless that may be all of them.
pub fn bytes_of(piece: &Piece, token_bytes: usize) -> Option<Range<usize>> {
    let Range { start, end } = piece.positions;
    let pages =
        (start - piece.block.start) / PAGE_ROWS..(end - piece.block.start).div_ceil(PAGE_ROWS);
    let longest = Shape { rows: REMOTE_BLOCK_ROWS, token_bytes };
    (pages != (0..longest.pages())).then(|| longest.page_bytes(pages))
}

impl Store {
    /// Finds as many rows of `prefix` from position `from` on as the remote tier holds, unless
    /// computing them is faster. It needs none of the rows before those.
    pub fn look_up_remote(&self, prefix: &Prefix, from: usize, cursor: &mut Cursor) -> Lookup {
        let nothing = Lookup::empty_at(from);
        let wanted = prefix.len().saturating_sub(from);
        let has_left = |(at, key)| at < from && prefix.key(at + 1) == key;
        let is_pointless =
            wanted == 0 || wanted < FEW_ROWS && cursor.left_remote.is_some_and(has_left);
        let Some(remote) = self.remote().filter(|it| !is_pointless && it.tier.is_available())
        else {
            return nothing;
        };
        let first = self.sample(prefix.block_at(from - from % REMOTE_BLOCK_ROWS));
        if !remote.is_worth(first, 0, self.compute_cost(wanted)) {
            return nothing;
        }
        let Some(lookup) = remote.lookup(prefix, from, &remote.for_lookup()) else {
            remote.mark_suspect(first);
            return nothing;
        };
        let end = lookup.positions.end;
        cursor.left_remote = (end < prefix.len()).then(|| (end, prefix.key(end + 1)));
        let bytes = (end - from) * self.token_bytes;
        let compute_cost = self.compute_cost(end - from);
        match lookup.pieces.first() {
            Some(piece)
                if bytes > 0 && !remote.is_worth(self.sample(piece.block), bytes, compute_cost) =>
            {
                Lookup { is_declined: true, ..nothing }
            }
            _ => lookup,
        }
    }

    /// Runs the fetch of some pieces, which may lose one deadline against computing them. An error
    /// is the position at which the rows end early.
    pub(in crate::store) fn fetching(
        &self,
        pieces: &[Piece],
        fetch: impl FnOnce(&Remote, &Deadline) -> Result<(), usize>,
    ) -> Result<(), usize> {
        let Some(first) = pieces.first() else { return Ok(()) };
        let remote = self.remote().ok_or(first.positions.start)?;
        let rows = pieces.iter().map(|piece| piece.positions.len()).sum();
        let deadline = remote.for_fetch(rows * self.token_bytes, self.compute_cost(rows));
        let outcome = fetch(remote, &deadline);
        let end = outcome.err();
        let failed = pieces.iter().find(|piece| end.is_some_and(|end| end < piece.positions.end));
        remote.record_fetch(&deadline, failed.map(|piece| self.sample(piece.block)));
        outcome
    }

    /// A block of this context's model, with the most bytes that it can have.
    pub(super) fn sample(&self, id: BlockId) -> Sample {
        let most_bytes = match id.kind {
            BlockKind::Rows => REMOTE_BLOCK_ROWS * self.token_bytes,
            BlockKind::Checkpoint => 2 * self.checkpoint_bytes + SPARE_BYTES,
        };
        Sample { id, most_bytes }
    }
}

impl Remote {
    pub(super) fn lookup(
        &self,
        prefix: &Prefix,
        from: usize,
        deadline: &Deadline,
    ) -> Option<Lookup> {
        let mut lookup = Lookup::empty_at(from);
        for chunk in
            self.find_chunks(prefix, from..prefix.len(), Purpose::Restore, deadline).ok()?
        {
            lookup.positions.end = chunk.reach().max(from);
            let is_whole = chunk.is_whole();
            lookup.pieces.extend(chunk.pieces);
            if !is_whole {
                break;
            }
        }
        Some(lookup.within(lookup.positions.clone()))
    }

    pub(super) fn for_lookup(&self) -> Deadline {
        Deadline::new(self.timeout, LOOKUP_SPEED)
    }

    pub(super) fn for_fetch(&self, bytes: usize, compute_cost: ComputeCost) -> Deadline {
        Deadline::new(self.timeout, compute_cost.bytes_per_second(bytes))
    }

    /// Whether to fetch. If not, the remote writer times the link again, so that this does not
    /// stick.
    pub(super) fn is_worth(&self, sample: Sample, bytes: usize, compute_cost: ComputeCost) -> bool {
        let is_worth = self.link.lock().beats(bytes, compute_cost, self.timeout);
        if !is_worth {
            self.queue.ask_to_time(sample, bytes > 0);
        }
        is_worth
    }

    /// Keeps inference away until the remote writer has tried what has just failed. A store may
    /// well answer probes, and still be too slow with values.
    pub(super) fn mark_suspect(&self, sample: Sample) {
        self.link.lock().is_suspect = true;
        self.queue.ask_to_time(sample, true);
    }

    /// Learns from a fetch, and from the block at which it failed.
    pub(super) fn record_fetch(&self, deadline: &Deadline, failed: Option<Sample>) {
        let Some(failed) = failed else {
            let bytes = deadline.moved();
            let time = deadline.elapsed();
            return self.link.lock().record_fetch(bytes, time, self.timeout);
        };
        self.lookup_cache.lock().clear();
        if !self.tier.is_available() {
            self.mark_suspect(failed);
        }
    }
}
