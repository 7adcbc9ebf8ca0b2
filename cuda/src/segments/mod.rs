//! The launchers of the kernels that compute on payloads in a GPU's memory.

pub(crate) mod blend;
pub(crate) mod distance;

use bytemuck::{Pod, Zeroable};
use kvkeep_engine::kernels::{Element, Tile};

use crate::staging::SLOT_BYTES;
use crate::tables::ALIGNMENT;

/// `Rows` in `octets.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct KernelRows {
    start: u64,
    element: u32,
    row_bytes: u32,
}

impl KernelRows {
    fn of(Tile { address, element }: Tile, values: usize) -> Self {
        let row_bytes = element.bytes(values) as u32;
        Self { start: address as u64, element: element as u32, row_bytes }
    }

    /// Whether the kernels can read each octet at once. Groups of q8_0 are read in halves of words.
    fn has_octets(self) -> bool {
        self.element == Element::Q8_0 as u32
            || (self.start | u64::from(self.row_bytes)).is_multiple_of(ALIGNMENT as u64)
    }
}

/// Cuts jobs into as few launches as fit a slot each. No job alone needs more `room` than that.
fn launches<Job>(mut jobs: &[Job], room: impl Fn(&Job) -> usize) -> Vec<&[Job]> {
    let mut launches = Vec::new();
    while !jobs.is_empty() {
        let mut taken = 2 * ALIGNMENT;
        let fitting = jobs.iter().take_while(|job| {
            taken += room(job);
            taken <= SLOT_BYTES
        });
        launches.extend(jobs.split_off(..fitting.count().max(1)));
    }
    launches
}
