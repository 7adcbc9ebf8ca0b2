//! A workload's buffers, filled with known values.

use kvkeep_engine::kernels::Plane;

use crate::case::Work;
use crate::memory::{Memory, Span};
use crate::values::Values;
use crate::workload::Workload;

/// One run of a workload, by kvkeep or by a peer. A failure is a panic.
pub type Run<'a> = Box<dyn FnMut() + 'a>;

pub struct Setup<'a> {
    pub workload: &'a Workload,
    pub memory: &'a Memory,
    pub cache: Span,
    pub payloads: Span,
    /// What the cache holds at first. It differs from the payloads, so an unwritten row shows.
    pub cache_values: Values,
    pub payload_values: Values,
}

impl<'a> Setup<'a> {
    pub fn new(workload: &'a Workload, memory: &'a Memory) -> Self {
        let cache_values = Values::new(workload.case.element, 1);
        let payload_values = Values::new(workload.case.stored_element(), 2);
        let cache = memory.filled(workload.cache_need(), &cache_values);
        let payloads = memory.filled(workload.payload_need(), &payload_values);
        Self { workload, memory, cache, payloads, cache_values, payload_values }
    }

    /// The buffer that a run writes.
    pub fn target(&self) -> Span {
        if self.workload.case.work == Work::Gather { self.payloads } else { self.cache }
    }

    /// The planes at their real addresses.
    pub fn planes(&self) -> Vec<Plane> {
        let place = |p: &Plane| Plane { address: self.cache.address + p.address, ..p.clone() };
        self.workload.planes.iter().map(place).collect()
    }
}
