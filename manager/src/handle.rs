//! The host's way into the cache, which ends when the cache turns itself off.

use std::io;
use std::mem;
use std::sync::{Arc, Weak};

use kvkeep_os::contain;
use parking_lot::{Mutex, Once};

use crate::cache::{Cache, Shared};
use crate::error::{ErrorKind, Result};
use crate::host::FORK_WATCH;
use crate::pass_log::PassLog;
use crate::{leases, writer};

/// The caches to finish at exit.
static CACHES: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

/// Dropping it ends all access to the context at once.
pub struct CacheHandle {
    shared: Option<Arc<Shared>>,
    pub log: PassLog,
}

impl CacheHandle {
    pub fn new(shared: Shared, log: PassLog) -> Self {
        Self { shared: Some(Arc::new(shared)), log }
    }

    pub fn spawn_threads(&self) -> io::Result<()> {
        let Some(shared) = &self.shared else { return Ok(()) };
        shared.lock().writer.has_thread = true;
        let threads: [(_, fn(&Shared)); 2] =
            [("kvkeep-writer", writer::run), ("kvkeep-leases", leases::run)];
        for (name, run) in threads {
            let shared = Arc::clone(shared);
            kvkeep_os::spawn(name, move || {
                contain(|| run(&shared));
                shared.lock().close();
            })?;
        }
        let mut caches = CACHES.lock();
        caches.retain(|cache| cache.strong_count() > 0);
        caches.push(Arc::downgrade(shared));
        static AT_EXIT: Once = Once::new();
        AT_EXIT.call_once(|| kvkeep_os::at_exit(finish_all));
        Ok(())
    }

    pub fn is_on(&mut self) -> bool {
        self.forget_if_forked();
        self.shared.is_some()
    }

    fn forget_if_forked(&mut self) {
        if FORK_WATCH.is_fork() && self.shared.is_some() {
            // Closing it would take its lock.
            mem::forget(self.shared.take());
            self.log.note("this process was forked from one that caches");
        }
    }

    /// Runs a step under the lock. A panic, or an error that says why the context cannot be cached,
    /// turns the cache off.
    pub fn with<T>(&mut self, step: impl FnOnce(&mut Cache<'_>) -> Result<T>) -> Result<T> {
        self.forget_if_forked();
        let Some(shared) = &self.shared else { return Err(self.log.refusal()) };
        let mut cache = shared.lock();
        let result =
            contain(|| step(&mut cache)).unwrap_or_else(|| Err("an internal error".into()));
        if let Err(error) = &result
            && error.kind == ErrorKind::Unsupported
        {
            // The writer must not see what the step has left behind.
            cache.close();
            drop(cache);
            self.log.note(&error.detail);
            self.turn_off();
        }
        result
    }

    /// The same, for a step that cannot fail. `None` if the cache is off, or has just turned off.
    pub fn ask<T>(&mut self, step: impl FnOnce(&mut Cache<'_>) -> T) -> Option<T> {
        self.is_on().then(|| self.with(|cache| Ok(step(cache))).ok())?
    }

    /// Saves what is left, and turns off. The caller must not hold the host lock.
    pub fn finish(&mut self) {
        self.forget_if_forked();
        if let Some(shared) = &self.shared {
            finish(shared);
        }
        self.turn_off();
    }

    pub fn turn_off(&mut self) {
        self.forget_if_forked();
        if let Some(shared) = self.shared.take() {
            shared.lock().close();
            // Not left to the writer: the host may go on to load another model, or to exit.
            shared.store.leave_gpus();
        }
    }
}

impl Drop for CacheHandle {
    fn drop(&mut self) {
        self.turn_off();
    }
}

fn finish(shared: &Shared) {
    contain(|| writer::finish(shared));
    leases::finish(shared);
}

/// Not every program frees its contexts.
extern "C" fn finish_all() {
    if !FORK_WATCH.is_fork() {
        let caches = CACHES.try_lock().map(|caches| caches.clone()).unwrap_or_default();
        for shared in caches.iter().filter_map(Weak::upgrade) {
            finish(&shared);
        }
    }
}
