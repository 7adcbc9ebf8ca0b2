//! The store: a process's tiers, and the three things done with them: plan, restore and save.

mod plan;
mod restore;
mod save;

use std::collections::HashSet;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

pub use self::plan::{Cursor, Piece, Plan};
use crate::config::Config;
use crate::folder::{Counters, Folder};
use crate::ram::RamPool;
use crate::tier::Tier;
use crate::{BlockId, KvCache, Prefix};

/// A process's tiers. All its contexts share them.
pub struct Store {
    /// The fastest first.
    tiers: Vec<Arc<dyn Tier>>,
    folder: Arc<Folder>,
    block_size: usize,
    /// Buffers that are kept for reuse, since fresh memory costs a page fault for every 4 KiB.
    staging: Mutex<Vec<Vec<u8>>>,
    reported: Mutex<HashSet<io::ErrorKind>>,
}

impl Store {
    /// Opens the tiers that have a budget. Notes and counters need the folder in any case.
    pub fn open(config: &Config) -> io::Result<Self> {
        let folder = Arc::new(Folder::open(&config.dir, config.disk)?);
        let mut tiers: Vec<Arc<dyn Tier>> =
            vec![Arc::new(RamPool::new(config.ram)), folder.clone()];
        tiers.retain(|tier| tier.budget() > 0);
        let block_size = config.block_size;
        Ok(Self {
            tiers,
            folder,
            block_size,
            staging: Mutex::default(),
            reported: Mutex::default(),
        })
    }

    /// The folder.
    pub fn folder(&self) -> &Folder {
        &self.folder
    }

    /// Blocks end where positions reach a multiple of this, if not sooner.
    pub fn block_size(&self) -> usize {
        self.block_size
    }

    /// Brings the folder within its budget, which may have been larger before. A budget that holds
    /// no block of this cache is more likely a missing unit than a wish to empty the folder.
    pub fn fit_budget(&self, cache: &KvCache) {
        let (budget, block) = (self.folder.budget(), cache.shape(self.block_size).bytes() as u64);
        if budget == 0 {
            return;
        }
        if self.folder.room() < block {
            log::warn!("--disk is {budget} bytes, which is too little for one block of {block}");
        } else if let Some(freed @ 1..) = self.report(self.folder.trim()) {
            log::info!("dropped {freed} bytes from the folder to fit --disk, which is {budget}");
        }
    }

    /// Adds to the folder's counters.
    pub fn count(&self, counters: Counters) {
        self.report(self.folder.count(counters));
    }

    /// Runs `work` with a buffer that others have used before.
    pub fn with_staging<T>(&self, work: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let mut buffer = self.staging.lock().pop().unwrap_or_default();
        let result = work(&mut buffer);
        self.staging.lock().push(buffer);
        result
    }

    /// Logs the first failed write of each kind; a full disk would fill the log too.
    fn report<T>(&self, result: io::Result<T>) -> Option<T> {
        let log = |error: &io::Error| {
            if self.reported.lock().insert(error.kind()) {
                log::warn!("cannot write to the cache, so prompts may not be kept: {error}");
            }
        };
        result.inspect_err(log).ok()
    }
}

/// The blocks of a tier along a prefix, from the one at `start` on, each with the positions for
/// which it matches. Tokens are compared, so a match never rests on a key alone.
fn walk<'a>(
    tier: &'a dyn Tier,
    prefix: &'a Prefix,
    positions: Range<usize>,
) -> impl Iterator<Item = (BlockId, Range<usize>)> + 'a {
    let Range { mut start, end } = positions;
    std::iter::from_fn(move || {
        let id = (start < end).then(|| prefix.block_at(start))?;
        start = end.min(start + prefix.matching(start, tier.open(id)?.tokens()));
        (start > id.start).then_some((id, id.start..start))
    })
}
