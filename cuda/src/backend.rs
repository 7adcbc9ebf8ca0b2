//! The kernel trait for one GPU.

use std::slice;
use std::sync::Arc;

use kvkeep_engine::kernels::{Cell, Codec, KernelError, Kernels, MovePlan, Part, Place, Plane};

use crate::driver::{Context, Result};
use crate::paged_copy::PagedCopy;
use crate::staging::Staging;

pub(crate) struct Cuda {
    context: Arc<Context>,
    staging: Staging,
    paged_copy: PagedCopy,
}

impl Cuda {
    /// Loads the kernels and allocates all that they will ever need.
    pub fn new(device: usize) -> Result<Self> {
        let context = Context::primary(device)?;
        let current = context.enter()?;
        let paged_copy = PagedCopy::load(&current)?;
        let staging = Staging::new(&current)?;
        Ok(Self { context: context.clone(), staging, paged_copy })
    }
}

impl Kernels for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    unsafe fn gather(&self, planes: &[Plane], parts: &[Part]) -> Result<()> {
        let current = self.context.enter()?;
        parts.iter().try_for_each(|part| {
            // SAFETY: the caller's guarantees are passed on.
            unsafe {
                let payload =
                    slice::from_raw_parts_mut(on_host(planes, part, 0)?, part.shape.bytes());
                self.paged_copy.gather(
                    &current,
                    &self.staging,
                    planes,
                    part.cells,
                    payload,
                    part.shape,
                )
            }
        })
    }

    unsafe fn scatter(&self, planes: &[Plane], parts: &[Part], shift: i32) -> Result<()> {
        let current = self.context.enter()?;
        let Self { paged_copy, staging, .. } = self;
        parts.iter().try_for_each(|part @ &Part { cells, shape, first_row, .. }| {
            // SAFETY: the caller's guarantees are passed on.
            unsafe {
                let payload = slice::from_raw_parts(on_host(planes, part, shift)?, shape.bytes());
                paged_copy.scatter(&current, staging, planes, cells, payload, shape, first_row)
            }
        })
    }

    unsafe fn rope(&self, _: &[Plane], _: &[Cell], _: i32) -> Result<()> {
        Err(unsupported())
    }

    unsafe fn defrag(&self, _: &[Plane], _: &MovePlan) -> Result<()> {
        Err(unsupported())
    }
}

fn on_host(planes: &[Plane], part: &Part, shift: i32) -> Result<*mut u8> {
    let is_copy = shift == 0 && planes.iter().all(|plane| plane.codec == Codec::Native);
    let is_supported = is_copy && !matches!(part.place, Place::Gpu(_));
    is_supported.then_some(part.address as *mut u8).ok_or_else(unsupported)
}

fn unsupported() -> KernelError {
    KernelError("the CUDA back end only copies to and from host memory".into())
}
