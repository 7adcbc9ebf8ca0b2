//! What a store's user can say about eviction: pins, guards and expiry.

use std::io;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::Store;
use super::tier_view::TierView;
use crate::eviction::{EvictionGuards, PinError};
use crate::pool::Pool;
use crate::tier::Tier;
use crate::{KvCache, Prefix};

/// Expired blocks are looked for four times in a block's life, and at least this often.
const MAX_SWEEP_PERIOD: Duration = Duration::from_secs(3600);

impl Store {
    /// Keeps a prefix's blocks and checkpoints from being dropped or expiring, in all tiers and for
    /// all processes on the folder, until [`Self::unpin`]. They may be saved before or after.
    ///
    /// Pinning it again changes nothing. All pins' rows must fit half of the largest budget.
    pub fn pin(&self, prefix: &Prefix, cache: &KvCache) -> Result<(), PinError> {
        self.add_pin(prefix, cache, false)
    }

    /// Undoes the pin of exactly this prefix. False if there was none.
    pub fn unpin(&self, prefix: &Prefix) -> io::Result<bool> {
        let key = prefix.key(prefix.len());
        self.call_or_fail(move |store| store.folder().unpin(key))?
    }

    /// The means to keep this process from dropping a prefix for a while.
    pub fn eviction_guards(&self) -> EvictionGuards {
        EvictionGuards(self.common.retention.clone())
    }

    /// Marks a prefix's blocks as used, which makes them the last to go in other processes too.
    pub fn touch(&self, prefix: &Prefix) {
        self.touch_first(prefix, prefix.len());
    }

    /// The same for its first rows.
    pub(super) fn touch_first(&self, prefix: &Prefix, len: usize) {
        for pool in self.current_pools() {
            pool.touch_prefix(prefix, len);
        }
        if let Some(folder) = self.folder_view() {
            let prefix = prefix.clone();
            self.try_call(move |_| _ = folder.touch_prefix(&prefix, len));
        }
    }

    /// Catches up with the folder's pins, and adds one for a prefix that is saved if `--pin` says so.
    pub(super) fn pin_if_asked(&self, prefix: &Prefix, cache: &KvCache) {
        let tokens = self.common.config.pin;
        if tokens == 0 {
            return drop(self.folder().read_pins());
        }
        let mut prefix = prefix.clone();
        prefix.truncate(tokens);
        if let Err(error) = self.add_pin(&prefix, cache, true)
            && !self.common.has_refused_pin.swap(true, Ordering::Relaxed)
        {
            log::warn!("--pin leaves prompts unpinned from now on: {error}; see `kvkeep unpin`");
        }
    }

    /// Deletes what has expired if that is due, and goes on with a victim scan or a shrink of the
    /// folder. Returns when to call it again.
    pub(super) fn sweep_and_shrink(&self, now: Instant) -> Option<Instant> {
        let period = self.common.retention.expiry.map(|expiry| MAX_SWEEP_PERIOD.min(expiry / 4));
        let mut swept = self.common.swept.lock();
        let is_due = period.is_some_and(|period| swept.is_none_or(|swept| swept + period <= now));
        if is_due {
            *swept = Some(now);
            self.each_pool(Pool::sweep);
        }
        let next_sweep = swept.zip(period).map(|(swept, period)| swept + period);
        drop(swept);
        let pause = self.report(self.folder().maintain(is_due && self.folder().budget() > 0));
        pause.flatten().map(|pause| Instant::now() + pause).or(next_sweep)
    }

    fn add_pin(&self, prefix: &Prefix, cache: &KvCache, absorbs: bool) -> Result<(), PinError> {
        let budget_of = |view: &TierView| view.shards.iter().map(|shard| shard.tier.budget()).sum();
        let budget = self.views().iter().map(budget_of).max().unwrap_or(0);
        let token_bytes = cache.token_bytes() as u64;
        let prefix = prefix.clone();
        self.call_or_fail(move |store| store.folder().pin(&prefix, token_bytes, budget, absorbs))?
    }
}
