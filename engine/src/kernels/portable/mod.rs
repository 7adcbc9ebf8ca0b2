//! The back end for processors that have no tuned one. The tuned ones share its loops.

pub(super) mod paged_copy;

use super::moves::Moves;
use super::{Cell, KernelError, Kernels, Plane};
use crate::Shape;

/// The back end for host memory on any processor.
#[derive(Clone, Copy, Debug)]
pub struct Portable;

impl Moves for Portable {}

impl Kernels for Portable {
    fn name(&self) -> &'static str {
        "portable"
    }

    unsafe fn gather(
        &self,
        planes: &[Plane],
        cells: &[Cell],
        payload: &mut [u8],
        shape: Shape,
    ) -> Result<(), KernelError> {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { paged_copy::gather(*self, planes, cells, payload, shape) };
        Ok(())
    }

    unsafe fn scatter(
        &self,
        planes: &[Plane],
        cells: &[Cell],
        payload: &[u8],
        shape: Shape,
        first_row: usize,
    ) -> Result<(), KernelError> {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { paged_copy::scatter(*self, planes, cells, payload, shape, first_row) };
        Ok(())
    }
}
