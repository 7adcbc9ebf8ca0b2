//! What all contexts of a process share: the settings and the store.

use std::env;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use kvkeep_cuda::CudaDriver;
use kvkeep_engine::config::{Config, GpuBudget, parse_address};
use kvkeep_engine::tier::Tier;
use kvkeep_engine::{KvCache, Store};
use kvkeep_manager::{FORK_WATCH, MemoryLayout, StateLayout};
use kvkeep_metrics::{FolderBudget, Presence};
use once_cell::sync::Lazy;
use parking_lot::Mutex;

use crate::defrag;
use crate::logging::contain;

static MAY_HAVE_TENANTS: AtomicBool = AtomicBool::new(false);

/// The program has named a salt, or has failed to open the cache to which it would have.
pub fn expect_tenants() {
    MAY_HAVE_TENANTS.store(true, Ordering::Relaxed);
}

/// If so, a context that caches by itself would show one tenant's prompts to the others.
pub fn may_have_tenants() -> bool {
    MAY_HAVE_TENANTS.load(Ordering::Relaxed)
}

/// The caches that the program has opened through the API.
static OPENED: Mutex<Vec<Weak<Process>>> = Mutex::new(Vec::new());

/// A process's cache: the one that the variables describe, or one that the program has opened.
pub struct Process {
    pub config: Config,
    pub store: Store,
    _presence: Presence,
}

impl Process {
    fn open(config: Config) -> Result<Self, String> {
        config.metrics.into_iter().for_each(kvkeep_metrics::export);
        if (config.disk, config.ram, config.gpu) == (Some(0), Some(0), GpuBudget::OFF)
            && config.remote.is_none()
        {
            return Err("the budgets of --disk, --ram and --gpu are all 0".into());
        }
        // A fork inherits neither our threads nor the pools.
        FORK_WATCH.start();
        let store = Store::open(&config).map_err(|error| {
            format!("cannot use the cache folder {}: {error}", config.dir.display())
        })?;
        let _presence = Presence::new(FolderBudget {
            dir: config.dir.clone(),
            budget: store.folder().budget(),
        });
        Ok(Self { config, store, _presence })
    }

    /// Opens one for the API.
    pub fn open_another(config: Config) -> Result<Arc<Self>, String> {
        let process = Arc::new(Self::open(config)?);
        let mut opened = OPENED.lock();
        opened.retain(|known| known.strong_count() > 0);
        opened.push(Arc::downgrade(&process));
        Ok(process)
    }

    /// The tiers for a context with this memory, unless there are none.
    pub(crate) fn store_for(&self, layout: &MemoryLayout) -> Result<Store, String> {
        let cache = &layout.rows;
        let state = layout.state.as_ref();
        if self.config.gpu != GpuBudget::OFF && cache.gpu().is_none() {
            log::warn!("--gpu has no effect, as CUDA does not move this KV cache's rows");
        }
        let store = self.view(cache, state);
        let checkpoint_bytes = state.map(|state| state.bytes);
        if store.tiers().is_empty() {
            return Err("--disk is 0, and there is no pool".into());
        }
        match checkpoint_bytes.filter(|&bytes| !store.can_keep_checkpoint(bytes)) {
            Some(bytes) => {
                Err(format!("neither --disk nor --ram holds a checkpoint of {bytes} bytes"))
            }
            None => Ok(store),
        }
    }

    /// The same without the GPU tier, for a draft head's few rows or for a check.
    pub(crate) fn host_store_for(&self, rows: &KvCache, state: Option<&StateLayout>) -> Store {
        let store = self.view(rows, state);
        store.leave_gpus();
        store
    }

    fn view(&self, rows: &KvCache, state: Option<&StateLayout>) -> Store {
        let store = self.store.for_cache(rows, &CudaDriver);
        let store = store.with_checkpoints_of(state.map_or(0, |state| state.bytes));
        store.with_state_format(state.map(|state| state.format.clone()))
    }
}

/// The process's cache, which is opened on first use. If there is none, the log says why, once.
pub fn get() -> Option<&'static Process> {
    static PROCESS: Lazy<Option<Process>> = Lazy::new(|| {
        let opened = Config::from_env().map_err(|error| error.to_string()).and_then(|config| {
            let defrag_thold = defrag::threshold_of_program().unwrap_or(config.defrag_thold);
            Process::open(Config { defrag_thold, ..config })
        });
        opened.inspect_err(|problem| log::warn!("{problem}; running uncached")).ok()
    });
    PROCESS.as_ref()
}

/// Serves the address in `KVKEEP_METRICS`, which must answer before any cache is opened.
pub fn export_metrics() {
    let address = env::var("KVKEEP_METRICS").ok().and_then(|text| parse_address(&text).ok());
    address.map(|address| contain(|| kvkeep_metrics::export(address)));
}

/// Runs work that needs any cache's folder. A program that has its own is not given another.
pub fn with_any<T>(work: impl FnOnce(&Process) -> T) -> Option<T> {
    let opened = OPENED.lock().iter().find_map(Weak::upgrade);
    opened.as_deref().or_else(|| get()).map(work)
}
