//! The back end for x86-64 processors with AVX2.

mod paged_copy;

use super::{Cell, KernelError, Kernels, Plane, portable};
use crate::Shape;

/// The AVX2 back end, for host memory. Having one proves that the processor can run it.
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    /// The back end, if this processor has AVX2.
    pub fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx2").then_some(Self(()))
    }
}

impl Kernels for Avx2 {
    fn name(&self) -> &'static str {
        "avx2"
    }

    unsafe fn gather(
        &self,
        planes: &[Plane],
        cells: &[Cell],
        payload: &mut [u8],
        shape: Shape,
    ) -> Result<(), KernelError> {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { portable::paged_copy::gather(*self, planes, cells, payload, shape) };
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
        unsafe { portable::paged_copy::scatter(*self, planes, cells, payload, shape, first_row) };
        Ok(())
    }
}
