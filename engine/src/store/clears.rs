//! Follows `kvkeep clear`: the pools drop what it covers, and no tier takes that again.
//!
//! Whatever waits to be written has its [`Prefix`], which knows when a client last sent it. So one
//! test serves rows in cells, spills, checkpoints and the remote writer's jobs alike.

use std::time::{Duration, Instant};

use super::Store;
use crate::Prefix;
use crate::eviction::Clears;
use crate::pool::Pool;

/// How often an idle process whose pools hold something looks for a clear.
const WATCH: Duration = Duration::from_millis(500);

impl Store {
    /// Whether the cache has been cleared of a prefix since it was last [sent](Prefix::renew).
    /// Nothing of it is saved then.
    pub fn is_cleared(&self, prefix: &Prefix) -> bool {
        self.cleared()(prefix)
    }

    /// The same test for any number of prefixes, at the cost of one.
    pub fn cleared(&self) -> impl Fn(&Prefix) -> bool + use<> {
        let clears = self.follow_clears();
        move |prefix| clears.cover(prefix.root(), prefix.sent())
    }

    /// Catches up with the folder's clears, unless that is too slow, and has the pools do so.
    pub(super) fn follow_clears(&self) -> Clears {
        self.call(|store| {
            let read = store.folder().clears();
            let known = *store.common.clears.lock();
            let mut merged = known;
            merged.merge(&read);
            if merged != known {
                // The pools spare what is pinned, and the clear may have undone pins.
                store.folder().read_pins();
                store.common.clears.lock().merge(&read);
            }
        });
        let clears = *self.common.clears.lock();
        self.each_pool(|pool| pool.follow(&clears));
        clears
    }

    /// As [`Self::follow_clears`], for an idle process. Returns when to do it again.
    pub(super) fn watch_clears(&self, now: Instant) -> Option<Instant> {
        self.follow_clears();
        self.each_pool(Pool::is_empty).contains(&false).then(|| now + WATCH)
    }
}
