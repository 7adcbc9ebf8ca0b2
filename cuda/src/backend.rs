//! The kernel trait for one GPU.

use std::sync::Arc;

use kvkeep_engine::Shape;
use kvkeep_engine::kernels::{Cell, Kernels, Plane};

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

    unsafe fn gather(
        &self,
        planes: &[Plane],
        cells: &[Cell],
        payload: &mut [u8],
        shape: Shape,
    ) -> Result<()> {
        let current = self.context.enter()?;
        // SAFETY: the caller's guarantees are passed on.
        unsafe { self.paged_copy.gather(&current, &self.staging, planes, cells, payload, shape) }
    }

    unsafe fn scatter(
        &self,
        planes: &[Plane],
        cells: &[Cell],
        payload: &[u8],
        shape: Shape,
        first_row: usize,
    ) -> Result<()> {
        let current = self.context.enter()?;
        let Self { paged_copy, staging, .. } = self;
        // SAFETY: the caller's guarantees are passed on.
        unsafe { paged_copy.scatter(&current, staging, planes, cells, payload, shape, first_row) }
    }
}
