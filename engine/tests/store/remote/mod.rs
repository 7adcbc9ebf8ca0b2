//! The remote tier, on a real Valkey and a real Mooncake. Each host is a store with a folder of its own.

mod access;
mod bands;
mod cluster;
mod faults;
mod mooncake;
mod resharding;
mod sharing;
mod shifted;
mod values;

use std::io;
use std::ops::Deref;
use std::time::Duration;

use kvkeep_engine::config::{Config, GpuBudget, RemoteConfig, parse_remote};
use kvkeep_engine::pool::{Backing, Driver};
use kvkeep_engine::{Checkpoint, CheckpointChain, Cursor, Lookup, Prefix, Store};
use kvkeep_tests::{Mooncake, Valkey, wait_until};
use tempfile::TempDir;

use crate::support::{self, empty_cache, restore_plan, save};

/// A deadline that no healthy store misses, and whose slack makes every fetch worth while.
const PATIENT: Duration = Duration::from_secs(600);

/// The host gives Mooncake no memory, so what it has shared outlives it.
pub fn settings(url: &str) -> RemoteConfig {
    Mooncake::put_on_path();
    let remote = RemoteConfig::new(parse_remote(url).unwrap());
    RemoteConfig { deadline: PATIENT, mooncake_memory: 0, ..remote }
}

/// Runs a test with the URL of each kind of store.
pub fn on_both_stores(test: impl Fn(&str)) {
    test(&Valkey::start("").url());
    test(&Mooncake::start().url());
}

/// The driver of a host whose rows are all in its own memory.
struct NoGpu;

impl Driver for NoGpu {
    fn pinned(&self, _: usize, _: usize) -> io::Result<Box<dyn Backing>> {
        unreachable!("no row is on a GPU")
    }

    fn on_gpu(&self, _: usize, _: GpuBudget) -> io::Result<Box<dyn Backing>> {
        unreachable!("no row is on a GPU")
    }
}

struct Host {
    store: Store,
    dir: TempDir,
}

impl Host {
    fn on(url: &str) -> Self {
        Self::with(settings(url), |_| ())
    }

    fn hasty(url: &str, deadline: Duration) -> Self {
        Self::with(RemoteConfig { deadline, ..settings(url) }, |_| ())
    }

    fn with(remote: RemoteConfig, change: impl FnOnce(&mut Config)) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let store = support::store(dir.path(), |config| {
            config.remote = Some(remote);
            change(config);
        });
        Self { store: store.for_cache(&empty_cache(), &NoGpu), dir }
    }

    /// Saves a prefix, and waits until the store has it.
    #[track_caller]
    fn share(&self, prefix: &Prefix) {
        save(self, prefix);
        assert!(self.flush_remote());
    }

    fn find(&self, prefix: &Prefix, from: usize) -> Lookup {
        self.look_up_remote(prefix, from, &mut Cursor::default())
    }

    /// Restores from the store, checks the rows, and returns where they end.
    fn fetch(&self, prefix: &Prefix) -> usize {
        restore_plan(self, prefix, &self.find(prefix, 0))
    }

    fn wait_to_fetch(&self, prefix: &Prefix) {
        wait_until("supply a prefix", || self.fetch(prefix) == prefix.len());
    }

    /// The position and the tier of the latest checkpoint, whose content is checked.
    fn latest(&self, prefix: &Prefix) -> Option<(usize, &'static str)> {
        let found = self.find_checkpoint(prefix, 1..=prefix.len())?;
        let mut staging = Vec::new();
        let payload = found.read(&mut staging)?;
        assert!(payload == checkpoint(prefix, found.position, payload.len()).payload());
        Some((found.position, found.tier))
    }
}

impl Deref for Host {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.store
    }
}

/// One whose payload has this size.
fn checkpoint(prompt: &Prefix, position: usize, bytes: usize) -> Checkpoint {
    let mut prefix = prompt.clone();
    let mut state = vec![0; bytes - 4];
    prefix.truncate(position);
    fastrand::Rng::with_seed(position as u64).fill(&mut state);
    Checkpoint::new(prefix, state, &CheckpointChain::default())
}
