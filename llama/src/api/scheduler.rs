//! ggml's scheduler, which spreads a graph over devices.
//!
//! As it allocates a graph, it replaces each source on another device by a copy, which is empty
//! until the graph runs and knows nothing of its original. So we note the originals meanwhile.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;

use super::graph::{Graph, Originals, Tensor};
use crate::sys::bindings::{ggml_backend_sched_t, ggml_cgraph};

/// The address of the graph that each scheduler has allocated last, and that graph's originals.
static ALLOCATED: Mutex<BTreeMap<Scheduler, (usize, Arc<Originals>)>> = Mutex::new(BTreeMap::new());

/// A scheduler, by its address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scheduler(usize);

impl Scheduler {
    /// The one at this address.
    pub fn at(scheduler: ggml_backend_sched_t) -> Self {
        Self(scheduler.expose_provenance())
    }

    pub(super) fn raw(self) -> ggml_backend_sched_t {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    /// Runs the call that allocates a graph.
    ///
    /// # Safety
    ///
    /// The graph is null or live, and the call changes only its tensors' records and their order.
    pub unsafe fn allocate(self, graph: *mut ggml_cgraph, real: impl FnOnce() -> bool) -> bool {
        let Some(graph) = NonNull::new(graph) else { return real() };
        let none = Originals::new();
        let mut sources = Vec::new();
        // SAFETY: no view of the graph is kept during the call.
        for node in unsafe { Graph::new(graph, &none) }.nodes() {
            let own = node.indexed_sources();
            sources.extend(own.map(|(index, source)| ((node.id(), index), source.id())));
        }
        let is_allocated = real();
        sources.retain(|&((node, index), source)| {
            // SAFETY: the node is still in the graph.
            let node = unsafe { Tensor::from_raw(std::ptr::with_exposed_provenance(node.0)) };
            node.and_then(|node| node.source(index)).map(Tensor::id) != Some(source)
        });
        let originals = Arc::new(sources.into_iter().collect());
        ALLOCATED.lock().insert(self, (graph.addr().get(), originals));
        is_allocated
    }

    /// Shows a graph that is about to run, unless we have not seen it being allocated.
    ///
    /// # Safety
    ///
    /// The graph is null or live, and its inputs are set.
    pub unsafe fn show<T>(
        self,
        graph: *mut ggml_cgraph,
        see: impl FnOnce(Self, Graph) -> T,
    ) -> Option<T> {
        let (allocated, originals) = ALLOCATED.lock().get(&self).cloned()?;
        let graph = NonNull::new(graph).filter(|graph| graph.addr().get() == allocated)?;
        // SAFETY: these are the graph's originals, and it does not run before we return.
        Some(see(self, unsafe { Graph::new(graph, &originals) }))
    }

    /// To be called when it is freed.
    pub fn forget(self) {
        ALLOCATED.lock().remove(&self);
    }
}
