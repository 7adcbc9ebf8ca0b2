//! The launcher of `kernels/paged_copy.cu`.

mod chunk;

use kvkeep_engine::Shape;
use kvkeep_engine::kernels::{Cell, Plane};

use crate::driver::{Current, Fatbin, Function, Module, Result};
use crate::staging::{SLOT_BYTES, Slot, Staging};
use chunk::{Chunk, THREADS};

static FATBIN: &Fatbin = &Fatbin(*include_bytes!("../../kernels/paged_copy.fatbin"));

pub(crate) struct PagedCopy {
    gather: Function,
    scatter: Function,
}

impl PagedCopy {
    pub fn load(current: &Current) -> Result<Self> {
        let module = Module::load(current, FATBIN)?;
        Ok(Self {
            gather: module.function(current, c"paged_gather")?,
            scatter: module.function(current, c"paged_scatter")?,
        })
    }

    /// # Safety
    ///
    /// That of [`kvkeep_engine::kernels::Kernels::gather`], on the current GPU's memory.
    pub unsafe fn gather(
        &self,
        current: &Current,
        staging: &Staging,
        planes: &[Plane],
        cells: &[Cell],
        payload: &mut [u8],
        shape: Shape,
    ) -> Result<()> {
        let start = |chunk: &Chunk, Slot { stream, host, device }: &mut Slot| {
            let (device, rows) = (device.address(), chunk.rows_in_slot());
            chunk.write_tables(host, device);
            // SAFETY: the chunk fits the slot, which the pipeline leaves alone until the stream is
            // idle. The caller answers for the planes and cells.
            unsafe {
                stream.upload(current, device, &host[..rows.start])?;
                stream.launch(current, &self.gather, chunk.grid(), THREADS, chunk.at(device))?;
                stream.download(current, &mut host[rows.clone()], device + rows.start as u64)
            }
        };
        let finish = |chunk: &Chunk, slot: &Slot| {
            chunk.for_each_piece(shape, |in_slot, in_payload| {
                payload[in_payload].copy_from_slice(&slot.host[in_slot]);
            });
        };
        staging.pipeline(current, &chunk::split(planes, cells, 0, SLOT_BYTES)?, start, finish)
    }

    /// # Safety
    ///
    /// That of [`kvkeep_engine::kernels::Kernels::scatter`], on the current GPU's memory.
    #[expect(clippy::too_many_arguments, reason = "the trait's, and where to run")]
    pub unsafe fn scatter(
        &self,
        current: &Current,
        staging: &Staging,
        planes: &[Plane],
        cells: &[Cell],
        payload: &[u8],
        shape: Shape,
        first_row: usize,
    ) -> Result<()> {
        let start = |chunk: &Chunk, Slot { stream, host, device }: &mut Slot| {
            let device = device.address();
            chunk.write_tables(host, device);
            chunk.for_each_piece(shape, |in_slot, in_payload| {
                host[in_slot].copy_from_slice(&payload[in_payload]);
            });
            // SAFETY: as in `gather`.
            unsafe {
                stream.upload(current, device, &host[..chunk.rows_in_slot().end])?;
                stream.launch(current, &self.scatter, chunk.grid(), THREADS, chunk.at(device))
            }
        };
        let chunks = chunk::split(planes, cells, first_row, SLOT_BYTES)?;
        staging.pipeline(current, &chunks, start, |_, _| {})
    }
}
