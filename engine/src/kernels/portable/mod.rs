//! The back end for processors that have no tuned one. The tuned ones share its loops.

pub(super) mod paged_copy;

use super::moves::Moves;
use super::{Cell, Codec, KernelError, Kernels, MovePlan, Part, Plane, Scalar};

/// The back end for host memory on any processor.
#[derive(Clone, Copy, Debug)]
pub struct Portable;

impl Moves for Portable {}

impl Kernels for Portable {
    fn name(&self) -> &'static str {
        "portable"
    }

    unsafe fn gather(&self, planes: &[Plane], parts: &[Part]) -> Result<(), KernelError> {
        // SAFETY: the caller's guarantees are passed on.
        unsafe {
            if planes.iter().any(|plane| plane.codec != Codec::Native) {
                return Scalar.gather(planes, parts);
            }
            parts.iter().for_each(|part| paged_copy::gather(*self, planes, part));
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
            parts.iter().for_each(|part| paged_copy::scatter(*self, planes, part));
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
