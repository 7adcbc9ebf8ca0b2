//! The back end for x86-64 processors with AVX2.

mod paged_copy;

use super::{Cell, Codec, KernelError, Kernels, MovePlan, Part, Plane, Scalar, portable};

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

    unsafe fn gather(&self, planes: &[Plane], parts: &[Part]) -> Result<(), KernelError> {
        // SAFETY: the caller's guarantees are passed on.
        unsafe {
            if planes.iter().any(|plane| plane.codec != Codec::Native) {
                return Scalar.gather(planes, parts);
            }
            parts.iter().for_each(|part| portable::paged_copy::gather(*self, planes, part));
        }
        Ok(())
    }

    unsafe fn scatter(
        &self,
        planes: &[Plane],
        parts: &[Part],
        shift: i32,
    ) -> Result<(), KernelError> {
        // SAFETY: the caller's guarantees are passed on.
        unsafe {
            if shift != 0 || planes.iter().any(|plane| plane.codec != Codec::Native) {
                return Scalar.scatter(planes, parts, shift);
            }
            parts.iter().for_each(|part| portable::paged_copy::scatter(*self, planes, part));
        }
        Ok(())
    }

    unsafe fn rope(&self, planes: &[Plane], cells: &[Cell], shift: i32) -> Result<(), KernelError> {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { Scalar.rope(planes, cells, shift) }
    }

    unsafe fn defrag(&self, planes: &[Plane], plan: &MovePlan) -> Result<(), KernelError> {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { Scalar.defrag(planes, plan) }
    }
}
