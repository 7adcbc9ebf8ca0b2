//! The store: a process's tiers, and the three things done with them: look up, restore and save.

mod buffer;
mod checkpoints;
mod clears;
mod cost_model;
mod disk;
mod evidence;
mod lookup;
mod moved;
mod pools;
mod prefetch;
mod remote;
mod restore;
mod retention;
mod roots;
mod save;
mod tier_view;

use std::collections::HashSet;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Instant;

use once_cell::sync::OnceCell;
use parking_lot::{Mutex, RwLock};

pub use self::buffer::Buffer;
pub use self::checkpoints::OpenCheckpoint;
use self::cost_model::PrefillCost;
use self::disk::DiskCost;
pub use self::lookup::{Cursor, Lookup, Piece};
use self::moved::Tracked;
pub use self::moved::{MovedRun, RunCursor};
use self::pools::Pools;
pub use self::remote::{decode_text, encode_text};
pub use self::roots::{Claim, Claimant};
use self::tier_view::TierView;
use crate::config::{self, Config, GpuBudget};
use crate::counters::{self, Counter, Fault};
use crate::eviction::{Clears, Retention};
use crate::folder::{Counters, Folder};
use crate::pool::{Driver, Pool};
use crate::tier::{REMOTE, Tier};
use crate::{KvCache, StateFormat};

/// A process's tiers, or one context's view of them.
pub struct Store {
    common: Arc<Common>,
    /// The GPU tier depends on where a context's layers are.
    gpu: RwLock<Option<TierView>>,
    /// What a read or a fetch is weighed against, and the sizes of a token and of a checkpoint.
    prefill: Mutex<PrefillCost>,
    token_bytes: usize,
    checkpoint_bytes: usize,
    state_format: Option<Arc<dyn StateFormat>>,
    has_declined_checkpoint: AtomicBool,
}

/// What all contexts share.
struct Common {
    config: Config,
    folder: Arc<Folder>,
    disk_cost: Mutex<DiskCost>,
    pools: Mutex<Pools>,
    remote: Option<remote::Owner>,
    retention: Arc<Retention>,
    /// All clears that were ever read from the ledger, which may have been lost since.
    clears: Mutex<Clears>,
    /// When expired blocks were last looked for.
    swept: Mutex<Option<Instant>>,
    has_refused_pin: AtomicBool,
    /// Buffers that are kept for reuse, since fresh memory costs a page fault for every 4 KiB.
    staging: Mutex<Vec<Vec<u8>>>,
    reported: Mutex<HashSet<io::ErrorKind>>,
    /// Only for shifted reuse.
    tracked: OnceCell<Tracked>,
}

impl Store {
    /// Opens the tiers that have a budget and need no GPU. Notes and counters need the folder in
    /// any case.
    pub fn open(config: &Config) -> io::Result<Self> {
        let retention = Arc::new(Retention::new(config.expire));
        let Config { dir, disk, disk_deadline, .. } = config;
        let folder = Folder::with_retention(dir, *disk, retention.clone(), *disk_deadline)?;
        let common = |common: &Weak<Common>| Common {
            config: config.clone(),
            folder: Arc::new(folder),
            disk_cost: Mutex::default(),
            remote: remote::Owner::open(config, common),
            pools: Mutex::new(Pools::new(config, retention.clone())),
            retention,
            clears: Mutex::default(),
            swept: Mutex::default(),
            has_refused_pin: AtomicBool::default(),
            staging: Mutex::default(),
            reported: Mutex::default(),
            tracked: OnceCell::new(),
        };
        Ok(Self::viewing(Arc::new_cyclic(common)))
    }

    /// A view that belongs to no context.
    fn viewing(common: Arc<Common>) -> Self {
        let prefill = PrefillCost::of(&KvCache::without_planes()).into();
        Self {
            common,
            gpu: RwLock::default(),
            prefill,
            token_bytes: 0,
            checkpoint_bytes: 0,
            state_format: None,
            has_declined_checkpoint: false.into(),
        }
    }

    /// The view for a context with this KV cache, to be used with no other. If that is on a GPU,
    /// the RAM pool is pinned from now on, and the view has a GPU tier if that has a budget.
    pub fn for_cache(&self, cache: &KvCache, driver: &dyn Driver) -> Self {
        let Common { config, pools, .. } = &*self.common;
        let gpu = cache.gpu().and_then(|gpu| {
            let mut pools = pools.lock();
            pools.pin(config.ram.unwrap_or_else(config::default_pinned_ram), gpu, driver);
            (config.gpu != GpuBudget::OFF).then(|| pools.gpu_tier(cache, config.gpu, driver))?
        });
        let gpu = RwLock::new(gpu);
        let prefill = PrefillCost::of(cache).into();
        Self {
            gpu,
            prefill,
            token_bytes: cache.token_bytes(),
            ..Self::viewing(Arc::clone(&self.common))
        }
    }

    /// Gives up the GPU tier. Its memory goes back to the driver, unless another context uses it.
    pub fn leave_gpus(&self) {
        *self.gpu.write() = None;
    }

    /// The names of the tiers, the fastest first.
    pub fn tiers(&self) -> Vec<&'static str> {
        let remote = self.remote().map(|_| REMOTE);
        self.views().iter().map(TierView::name).chain(remote).collect()
    }

    /// Calls [`Pool::maintain`] on each pool, deletes what has expired, goes on with shrinking the
    /// folder, and returns when that is due again.
    pub fn maintain(&self, now: Instant) -> Option<Instant> {
        let upkeep = self.sweep_and_shrink(now).into_iter().chain(self.scan_texts(false));
        let upkeep = upkeep.chain(self.watch_clears(now));
        self.each_pool(|pool| pool.maintain(now)).into_iter().flatten().chain(upkeep).min()
    }

    /// Calls [`Pool::compact`] on each pool, and returns how many bytes they gave back.
    pub fn compact(&self) -> usize {
        self.each_pool(Pool::compact).into_iter().sum()
    }

    /// The folder.
    pub fn folder(&self) -> &Folder {
        &self.common.folder
    }

    /// Blocks end where positions reach a multiple of this, if not sooner.
    pub fn block_size(&self) -> usize {
        self.common.config.block_size
    }

    /// Has [`Self::maintain`] bring the folder within its budget, which may have been larger before. A
    /// budget that holds no block of this cache is probably a mistake, so it drops nothing.
    pub fn fit_budget(&self, cache: &KvCache) {
        if self.folder().budget() > 0 && self.check_room(self.block_size(), cache) {
            self.report(self.folder().start_shrinking());
        }
    }

    /// Whether the folder's budget holds a conversation of this many tokens. The first time that it
    /// does not, the log says so.
    fn check_room(&self, tokens: usize, cache: &KvCache) -> bool {
        self.folder().check_room(cache.shape(tokens), self.block_size(), self.checkpoint_bytes)
    }

    /// Adds to the folder's counters.
    pub fn count(&self, counters: Counters) {
        self.report(self.folder().count(counters));
    }

    /// Runs `work` with a buffer that others have used before.
    pub fn with_staging<T>(&self, work: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let mut buffer = self.common.staging.lock().pop().unwrap_or_default();
        let result = work(&mut buffer);
        self.common.staging.lock().push(buffer);
        result
    }

    fn each_pool<T>(&self, work: impl Fn(&Pool) -> T) -> Vec<T> {
        // With the lock held, no call to the driver comes after `leave_gpus` has returned.
        let gpu = self.gpu.read();
        let ram = self.common.pools.lock().ram.clone();
        gpu.iter().flat_map(TierView::pools).chain(ram.as_deref()).map(work).collect()
    }

    /// The local tiers, the fastest first. The pools have followed the folder's clears.
    fn views(&self) -> Vec<TierView> {
        self.current_pools().into_iter().chain(self.folder_view()).collect()
    }

    /// Those that are not on a GPU. Each is whole.
    fn host_views(&self) -> impl Iterator<Item = TierView> {
        self.current_ram().into_iter().chain(self.folder_view())
    }

    /// The pools, once they have followed the folder's clears.
    fn current_pools(&self) -> Vec<TierView> {
        let pools = self.pool_views();
        if !pools.is_empty() {
            self.follow_clears();
        }
        pools
    }

    /// The same for the RAM pool.
    fn current_ram(&self) -> Option<TierView> {
        self.ram_view().inspect(|_| _ = self.follow_clears())
    }

    fn pool_views(&self) -> Vec<TierView> {
        let gpu = self.gpu.read().clone();
        gpu.into_iter().chain(self.ram_view()).collect()
    }

    fn ram_view(&self) -> Option<TierView> {
        self.common.pools.lock().ram.clone().map(TierView::of_pool)
    }

    /// Its calls block, so they are not for the host's threads.
    fn folder_view(&self) -> Option<TierView> {
        let folder = &self.common.folder;
        (folder.budget() > 0).then(|| TierView::whole(folder.clone()))
    }

    /// Logs the first failed write of each kind; a full disk would fill the log too.
    fn report<T>(&self, result: io::Result<T>) -> Option<T> {
        let log = |error: &io::Error| {
            counters::add(Counter::Errors(Fault::Write), 1);
            if self.common.reported.lock().insert(error.kind()) {
                log::warn!("cannot write to the cache, so prompts may not be kept: {error}");
            }
        };
        result.inspect_err(log).ok()
    }
}
