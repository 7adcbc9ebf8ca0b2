//! Finds and fetches the remote tier's checkpoints.

use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Remote;
use super::queue::Sample;
use crate::store::Store;
use crate::store::cost_model::ComputeCost;
use crate::tier::Deadline;
use crate::{BlockId, Prefix, StateFormat, Token, finite};

/// How many positions each round trip of a search asks for, from the latest down. Most checkpoints
/// that are wanted lie just before a prompt's end.
const ROUNDS: [usize; 3] = [64, 2048, usize::MAX];

/// A checkpoint that the remote tier had when it was asked.
pub struct RemoteCheckpoint {
    remote: Arc<Remote>,
    sample: Sample,
    token: Token,
    /// Its expected size, and what computing in its place would take.
    worth: (usize, ComputeCost),
}

impl RemoteCheckpoint {
    pub fn position(&self) -> usize {
        self.sample.id.start
    }

    /// Its payload, verified.
    pub fn read<'a>(
        &self,
        format: Option<&dyn StateFormat>,
        staging: &'a mut Vec<u8>,
    ) -> Option<&'a [u8]> {
        let Self { ref remote, sample, token, worth: (bytes, compute_cost) } = *self;
        let deadline = remote.for_fetch(bytes, compute_cost);
        let bytes = remote.read_checkpoint(sample, token, format, staging, &deadline);
        remote.record_fetch(&deadline, bytes.is_none().then_some(sample));
        staging.get(..bytes?)
    }
}

impl Store {
    /// The latest remote checkpoint of a prefix at one of the positions, if fetching it is faster
    /// than computing up to it from the position before those.
    pub(in crate::store) fn find_remote_checkpoint(
        &self,
        prefix: &Prefix,
        positions: RangeInclusive<usize>,
    ) -> Option<RemoteCheckpoint> {
        let remote = self.remote().filter(|it| !positions.is_empty() && it.tier.is_available())?;
        let gain = |position: usize| self.compute_cost(position + 1 - positions.start());
        let last = self.sample(prefix.checkpoint_at(*positions.end()));
        remote.is_worth(last, 0, gain(*positions.end())).then_some(())?;
        let found = remote.latest_checkpoint(prefix, positions.clone(), &remote.for_lookup());
        let id = found.inspect_err(|_| remote.mark_suspect(last)).ok()??;
        let sample = self.sample(id);
        let token = prefix.tokens()[id.start - 1];
        let worth = (self.checkpoint_bytes, gain(id.start));
        let found = RemoteCheckpoint { remote: Arc::clone(remote), sample, token, worth };
        let is_worth = remote.is_worth(sample, worth.0, worth.1);
        self.has_declined_checkpoint.fetch_or(!is_worth, Ordering::Relaxed);
        is_worth.then_some(found)
    }
}

impl Remote {
    pub(super) fn latest_checkpoint(
        &self,
        prefix: &Prefix,
        positions: RangeInclusive<usize>,
        deadline: &Deadline,
    ) -> io::Result<Option<BlockId>> {
        if !self.admits(prefix.root(), deadline)? {
            return Ok(None);
        }
        let mut positions = positions.rev().filter(|&position| position > 0);
        for count in ROUNDS {
            let ids = positions.by_ref().take(count).map(|position| prefix.checkpoint_at(position));
            let ids = Vec::from_iter(ids);
            for (id, tokens) in ids.iter().zip(self.tier.tokens_of_all(&ids, deadline)?) {
                if tokens.as_deref() == Some(&prefix.tokens()[id.start - 1..id.start]) {
                    return Ok(Some(*id));
                }
            }
        }
        Ok(None)
    }

    /// Brings a checkpoint's payload to the start of `staging`, and returns its size.
    pub(super) fn read_checkpoint(
        &self,
        Sample { id, most_bytes }: Sample,
        token: Token,
        format: Option<&dyn StateFormat>,
        staging: &mut Vec<u8>,
        deadline: &Deadline,
    ) -> Option<usize> {
        let block = self.tier.stream(id, None, deadline)?;
        (block.tokens() == [token] && block.shape().bytes() <= most_bytes).then_some(())?;
        finite::read_checkpoint(&*block, format, staging).map(<[u8]>::len)
    }
}
