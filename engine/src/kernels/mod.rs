//! The kernel trait, and its implementations for the CPU.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod moves;
mod plane;
mod portable;
mod runs;
mod scalar;
mod threads;

use std::sync::Arc;

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
pub use plane::{Cell, Layout, Plane};
pub use portable::Portable;
pub use scalar::Scalar;

use crate::Shape;

/// A back end could not run a kernel.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct KernelError(pub String);

/// Moves rows between a KV cache and blocks in host memory.
///
/// An implementation returns only when the copy is complete, may be called from several threads at
/// once, and writes no byte but those of the given planes and cells: other cells are in use by
/// other threads, and other planes' parts of a payload belong to other back ends.
///
/// # Safety
///
/// For both methods the caller guarantees that
/// - each plane describes live memory of the kind that this back end works on;
/// - each plane has `offset + row_bytes <= shape.token_bytes`, and no two overlap;
/// - each cell is below every plane's `cells`, and nobody else writes those cells meanwhile;
/// - `payload.len() == shape.bytes()`.
pub trait Kernels: Send + Sync {
    /// The back end's name in logs.
    fn name(&self) -> &'static str;

    /// Copies `cells[i]` of every plane to row `i` of `payload`.
    ///
    /// # Safety
    ///
    /// See the trait. Also, `cells.len() == shape.rows`.
    unsafe fn gather(
        &self,
        planes: &[Plane],
        cells: &[Cell],
        payload: &mut [u8],
        shape: Shape,
    ) -> Result<(), KernelError>;

    /// Copies row `first_row + i` of `payload` to `cells[i]` of every plane.
    ///
    /// # Safety
    ///
    /// See the trait. Also, `first_row + cells.len() <= shape.rows`, the cells are distinct, and
    /// nobody else reads them meanwhile.
    unsafe fn scatter(
        &self,
        planes: &[Plane],
        cells: &[Cell],
        payload: &[u8],
        shape: Shape,
        first_row: usize,
    ) -> Result<(), KernelError>;
}

/// The fastest back end for host memory that this processor runs.
pub fn for_host() -> Arc<dyn Kernels> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = Avx2::detect() {
        return Arc::new(avx2);
    }
    Arc::new(Portable)
}
