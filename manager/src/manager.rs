//! The object that caches one context, and its lifetime.

use std::mem;
use std::sync::Arc;

use kvkeep_engine::Store;

use crate::arrivals::Arrivals;
use crate::batch::Position;
use crate::cache::Shared;
use crate::deferred::Deferred;
use crate::error::Result;
use crate::handle::CacheHandle;
use crate::host::Host;
use crate::layout::{MemoryLayout, Options};
use crate::outputs::{KeptLogits, Outputs};
use crate::pass_log::PassLog;
use crate::receipts::Receipts;
use crate::writer;

/// Makes every decision about one context. Its methods run inside the host's calls, which hold the
/// host lock unless a method says otherwise, and none of them lets a panic out.
pub struct CacheManager {
    pub(crate) host: Arc<dyn Host>,
    pub(crate) layout: Arc<MemoryLayout>,
    pub(crate) options: Options,
    pub(crate) cache: CacheHandle,
    pub(crate) receipts: Receipts,
    pub(crate) arrivals: Arrivals,
    // The host counts on these two, even after the cache has turned itself off.
    pub(crate) deferred: Deferred,
    pub(crate) outputs: Outputs,
}

impl CacheManager {
    /// One that saves nothing by itself until [`Self::spawn_threads`] is called. `store` is the view
    /// for this layout.
    pub fn new(
        host: Arc<dyn Host>,
        layout: MemoryLayout,
        options: Options,
        store: Store,
        log: PassLog,
    ) -> Self {
        if options.shifting.is_some() {
            store.track_texts();
        }
        let layout = Arc::new(layout);
        Self {
            deferred: Deferred::new(store.eviction_guards()),
            cache: CacheHandle::new(Shared::new(host.clone(), layout.clone(), options, store), log),
            host,
            layout,
            options,
            receipts: Receipts::default(),
            arrivals: Arrivals::default(),
            outputs: Outputs::default(),
        }
    }

    /// Starts the writer, and the thread that renews leases.
    pub fn spawn_threads(&self) -> Result<()> {
        self.cache.spawn_threads().map_err(|error| format!("cannot start a thread: {error}").into())
    }

    /// Without threads: does the writer's next job. False if it has none.
    pub fn write_next(&mut self) -> bool {
        self.cache.ask(|cache| writer::step(cache, &mut Vec::new())) == Some(true)
    }

    /// Whether rows are still restored and saved.
    pub fn is_caching(&mut self) -> bool {
        if self.layout.rows.is_off() {
            // The back end has said why.
            self.cache.turn_off();
        }
        self.cache.is_on()
    }

    /// Whether the host takes some sequence to hold more than its memory does.
    pub fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Whether the last batch's output is computed only when the host reads it.
    pub fn has_deferred_output(&self) -> bool {
        self.outputs.is_deferred
    }

    /// Stops restoring and saving at once.
    pub fn turn_off(&mut self) {
        self.cache.turn_off();
    }

    /// Saves what is left, and turns off. The caller must not hold the host lock.
    pub fn finish(&mut self) {
        self.cache.finish();
    }

    /// The same for a context that the program goes on using. A restored window lacks older rows,
    /// which only the cache can bring back, so that stays on while a sequence may have one.
    pub fn detach(&mut self) {
        let is_empty = |seq| self.host.ends_at(seq, Position::FIRST);
        if self.layout.has_window() && !self.host.sequences().all(is_empty) {
            self.cache.ask(writer::flush);
        } else {
            self.finish();
        }
    }

    /// The index in the batch that was really decoded, for one in the host's last batch.
    pub fn output_index(&self, index: i32) -> i32 {
        self.outputs.translate(index)
    }

    /// The logits of the host's last batch, if we have decoded since.
    pub fn kept_logits(&self) -> Option<KeptLogits> {
        self.outputs.kept.clone()
    }

    /// The host replaces its outputs by those of a batch that we do not see.
    pub fn forget_outputs(&mut self) {
        self.outputs = Outputs::default();
    }

    /// Runs work that decodes, although the host may not have read its own outputs yet.
    pub(crate) fn keeping_outputs<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let mut outputs = mem::take(&mut self.outputs);
        outputs.keep(&*self.host);
        let result = work(self);
        self.outputs = outputs;
        result
    }
}
