//! What a process has at present: contexts, pools and a remote tier.

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{TIERS, os, publisher};

/// It gives `None` once its pool is gone.
type PoolGauge = Box<dyn Fn() -> Option<Fill> + Send>;

static POOLS: Mutex<Vec<PoolGauge>> = Mutex::new(Vec::new());
static CONTEXTS: Mutex<Vec<Weak<Context>>> = Mutex::new(Vec::new());
/// 0 without a remote tier, 1 if it is down, 2 if it is up.
static REMOTE: AtomicU8 = AtomicU8::new(0);

/// How full a tier is, in bytes. For `slot`, these are cells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fill {
    /// One of [`TIERS`].
    pub tier: &'static str,
    /// What is in use.
    pub used: u64,
    /// That and the holes in it.
    pub span: u64,
    /// The most that may be used.
    pub budget: u64,
}

impl Fill {
    /// The sum of those that belong to a tier.
    pub fn of<'a>(tier: &'static str, fills: impl IntoIterator<Item = &'a Self>) -> Self {
        let add = |sum: Self, fill: &Self| Self {
            tier,
            used: sum.used.saturating_add(fill.used),
            span: sum.span.saturating_add(fill.span),
            budget: sum.budget.saturating_add(fill.budget),
        };
        fills.into_iter().filter(|it| it.tier == tier).fold(Self { tier, ..Self::default() }, add)
    }

    /// Holes / span.
    pub fn fragmentation(self) -> f64 {
        self.span.saturating_sub(self.used) as f64 / self.span.max(1) as f64
    }
}

/// A context of llama.cpp, which is published for as long as this lives.
pub struct Context {
    /// Its model's name for people.
    pub model: String,
    cells: Mutex<Fill>,
}

impl Context {
    /// One whose KV cache is empty.
    pub fn new(model: String) -> Arc<Self> {
        let context = Arc::new(Self { model, cells: Mutex::default() });
        if !os::is_fork() {
            let mut all = CONTEXTS.lock();
            all.retain(|known| known.strong_count() > 0);
            all.push(Arc::downgrade(&context));
        }
        publisher::note_change();
        context
    }

    /// Says how many cells are in use, and how many lie up to the highest of them.
    pub fn set_cells(&self, used: u64, span: u64) {
        if !os::is_fork() {
            *self.cells.lock() = Fill { tier: "slot", used, span, budget: 0 };
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        publisher::note_change();
    }
}

/// Has a pool's fill published.
pub(crate) fn watch_pool(gauge: impl Fn() -> Option<Fill> + Send + 'static) {
    if !os::is_fork() {
        let mut pools = POOLS.lock();
        pools.retain(|gauge| gauge().is_some());
        pools.push(Box::new(gauge));
    }
    publisher::note_change();
}

/// Says that this process has a remote tier, and whether that is in use or being left alone.
pub fn set_remote_up(is_up: bool) {
    let state = 1 + u8::from(is_up);
    if REMOTE.swap(state, Ordering::Relaxed) != state {
        publisher::note_change();
    }
}

pub(super) fn remote_is_up() -> Option<bool> {
    REMOTE.load(Ordering::Relaxed).checked_sub(1).map(|state| state == 1)
}

/// Each context's model.
pub(super) fn models() -> Vec<String> {
    contexts().iter().map(|context| context.model.clone()).collect()
}

/// One for each tier that the process has in its own memory.
pub(super) fn fills() -> Vec<Fill> {
    let mut all = Vec::from_iter(POOLS.lock().iter().filter_map(|gauge| gauge()));
    all.extend(contexts().iter().map(|context| *context.cells.lock()));
    let sums = TIERS.into_iter().map(|tier| Fill::of(tier, &all));
    sums.filter(|sum| sum.span > 0 || sum.budget > 0).collect()
}

fn contexts() -> Vec<Arc<Context>> {
    CONTEXTS.lock().iter().filter_map(Weak::upgrade).collect()
}
