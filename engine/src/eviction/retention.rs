//! What must stay or go whatever its rank: pins, guards, and blocks that have expired.

use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::Pins;
use crate::{BlockId, BlockKind, Prefix};

/// The rules that all tiers of a process share.
#[derive(Debug, Default)]
pub struct Retention {
    /// A block expires when it has not been used for this long.
    pub expiry: Option<Duration>,
    /// As the folder had them when this process last looked.
    pins: Mutex<Arc<Pins>>,
    guards: Mutex<Vec<Weak<Prefix>>>,
}

/// While it lasts, this process drops no block or checkpoint of a prefix to make room.
#[derive(Debug)]
pub struct EvictionGuard {
    _prefix: Arc<Prefix>,
}

/// Where guards on a store's blocks are taken. Unlike the store, it keeps no tier alive.
pub struct EvictionGuards(pub(crate) Arc<Retention>);

impl EvictionGuards {
    /// Guards a prefix, also against expiry.
    pub fn guard(&self, prefix: Prefix) -> EvictionGuard {
        let prefix = Arc::new(prefix);
        let mut guards = self.0.guards.lock();
        guards.retain(|guard| guard.strong_count() > 0);
        guards.push(Arc::downgrade(&prefix));
        EvictionGuard { _prefix: prefix }
    }
}

impl Retention {
    pub fn new(expiry: Option<Duration>) -> Self {
        Self { expiry, ..Self::default() }
    }

    pub fn pins(&self) -> Arc<Pins> {
        Arc::clone(&self.pins.lock())
    }

    pub fn set_pins(&self, pins: Arc<Pins>) {
        *self.pins.lock() = pins;
    }

    pub fn is_guarded(&self, id: BlockId) -> bool {
        let len = id.start.saturating_add(usize::from(id.kind == BlockKind::Rows));
        let covers = |it: Arc<Prefix>| len <= it.len() && it.key(len).short() == id.key.short();
        self.guards.lock().iter().filter_map(Weak::upgrade).any(covers)
    }

    /// Whether a block is pinned or guarded.
    pub fn protects(&self, id: BlockId) -> bool {
        self.pins().cover(id) || self.is_guarded(id)
    }

    /// Whether a block that was last used at this time has expired. A time that far ahead means
    /// that the clock was set back, and the block could be of any age.
    pub fn has_expired(&self, id: BlockId, used: SystemTime) -> bool {
        let distance = || used.elapsed().unwrap_or_else(|ahead| ahead.duration());
        self.expiry.is_some_and(|expiry| distance() > expiry) && !self.protects(id)
    }
}
