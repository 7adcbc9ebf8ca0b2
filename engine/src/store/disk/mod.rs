//! The folder as the host's threads use it. They make no file call: each method here has the
//! folder's I/O threads do that, and treats a late answer as a miss.
//!
//! - [`checkpoints`] finds and reads checkpoints;
//! - [`read_ahead`] has the system load files before they are needed.
//!
//! Rows are read by [`restore`](super::restore).

mod checkpoints;
mod read_ahead;

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) use self::checkpoints::FolderCheckpoint;
use super::cost_model::{ComputeCost, LinkCost};
use super::tier_view::TierView;
use super::{Lookup, Store};
use crate::folder::PeerLease;
use crate::tier::{Deadline, Tier};
use crate::{BlockId, Prefix};

/// A lookup has to find rows this many times as fast as they are computed, as they are yet to be read.
const LOOKUP_FACTOR: f64 = 8.0;
/// The next files may well be in the page cache. So a read's speed counts only for this many times
/// as long as it took, within these bounds.
const SPEED_LIFE_FACTOR: u32 = 10;
const SPEED_LIFE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(10)];

/// How fast the folder's last long read was, and until when that counts.
#[derive(Default)]
pub(super) struct DiskCost(Option<(LinkCost, Instant)>);

impl Store {
    /// How far each of the other processes' leases goes along a prefix.
    pub fn peer_leases(&self, prefix: &Arc<Prefix>) -> Vec<PeerLease> {
        let prefix = Arc::clone(prefix);
        self.call(move |store| store.folder().peer_leases(&prefix)).unwrap_or_default()
    }

    /// How long the folder may keep a request waiting.
    pub fn disk_deadline(&self) -> Duration {
        self.common.config.disk_deadline
    }

    /// How long a request may wait for a write to the folder that it can do without.
    pub fn disk_slack(&self) -> Duration {
        self.folder().io.slack()
    }

    /// Ends a lookup before the folder's rows, if those are faster to compute.
    pub fn decline_slow_reads(&self, lookup: Lookup) -> Lookup {
        let Some(first) = lookup.pieces.iter().find(|it| it.tier == self.folder().name()) else {
            return lookup;
        };
        let rows = lookup.positions.end - first.positions.start;
        if self.is_worth_reading(rows * self.token_bytes, self.compute_cost(rows)) {
            return lookup;
        }
        Lookup { is_declined: true, ..lookup.within(lookup.positions.start..first.positions.start) }
    }

    /// Runs work with file calls. `None` if it is late. The view that it gets has no GPU tier.
    pub(super) fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> Option<T> {
        let store = self.without_gpu();
        self.folder().io.call(move || work(&store))
    }

    /// The same for a program's own request, which has to know of a failure.
    pub(super) fn call_or_fail<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> io::Result<T> {
        self.call(work).ok_or_else(|| io::Error::new(ErrorKind::TimedOut, "the folder is too slow"))
    }

    /// The same for work that a request can do without.
    pub(super) fn try_call(&self, work: impl FnOnce(&Store) + Send + 'static) {
        let store = self.without_gpu();
        self.folder().io.try_call(move || work(&store));
    }

    /// The same for a read of so many bytes, which may lose one deadline against computing.
    pub(super) fn read<T: Send + 'static>(
        &self,
        bytes: usize,
        compute_cost: ComputeCost,
        work: impl FnOnce(&Store, &Deadline) -> T + Send + 'static,
    ) -> Option<T> {
        let store = self.without_gpu();
        self.folder().io.transfer(compute_cost.bytes_per_second(bytes), move |deadline| {
            let result = work(&store, deadline);
            store.record_read(deadline);
            result
        })
    }

    /// The folder's blocks along a prefix, as [`TierView::walk_from`] finds them. Those behind
    /// `from` are wanted.
    pub(super) fn walk_folder(
        &self,
        prefix: &Prefix,
        hint: usize,
        from: usize,
    ) -> Option<Vec<(BlockId, Range<usize>)>> {
        let folder = TierView::whole(self.common.folder.clone());
        let prefix = prefix.clone();
        // Each row counts as one byte.
        let speed = LOOKUP_FACTOR * self.compute_cost(1).bytes_per_second(1);
        self.folder().io.transfer(speed, move |deadline| {
            let mut transfer = deadline.transfer();
            let count = |(_, rows): &(BlockId, Range<usize>)| {
                transfer.advance(rows.end.saturating_sub(rows.start.max(from)) as u64);
            };
            folder.walk_from(&prefix, hint).inspect(count).collect()
        })
    }

    fn is_worth_reading(&self, bytes: usize, compute_cost: ComputeCost) -> bool {
        let DiskCost(known) = &*self.common.disk_cost.lock();
        let current = known.as_ref().filter(|(_, until)| Instant::now() < *until);
        let timeout = self.common.config.disk_deadline;
        current.is_none_or(|(link, _)| link.beats(bytes, compute_cost, timeout))
    }

    fn record_read(&self, deadline: &Deadline) {
        let time = deadline.elapsed();
        let mut link = LinkCost::default();
        link.record_fetch(deadline.moved(), time, self.common.config.disk_deadline);
        let life = (time * SPEED_LIFE_FACTOR).clamp(SPEED_LIFE[0], SPEED_LIFE[1]);
        *self.common.disk_cost.lock() = DiskCost(Some((link, Instant::now() + life)));
    }
}
