//! The reference back end: plain code that defines what every other one must compute.

mod paged_copy;

use super::{Cell, KernelError, Kernels, Plane};
use crate::Shape;

/// The reference back end, for host memory on any processor.
#[derive(Clone, Copy, Debug)]
pub struct Scalar;

impl Kernels for Scalar {
    fn name(&self) -> &'static str {
        "scalar"
    }

    unsafe fn gather(
        &self,
        planes: &[Plane],
        cells: &[Cell],
        payload: &mut [u8],
        shape: Shape,
    ) -> Result<(), KernelError> {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { paged_copy::gather(planes, cells, payload, shape) };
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
        unsafe { paged_copy::scatter(planes, cells, payload, shape, first_row) };
        Ok(())
    }
}
