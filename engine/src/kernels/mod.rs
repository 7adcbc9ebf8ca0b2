//! The kernel trait, and its implementations for the CPU.

mod arithmetic;
#[cfg(target_arch = "x86_64")]
mod avx2;
mod bands;
mod cell;
mod element;
mod lookahead;
mod matrix;
mod move_plan;
mod moves;
mod part;
mod plane;
mod portable;
mod rope;
mod rotator;
mod runs;
mod scalar;
mod schedule;
mod scratch;
mod span;
mod threads;
mod tile;
mod value_type;
mod writer;

use std::sync::Arc;

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
pub use cell::Cell;
pub use element::{Element, Q8_VALUES, Q8Group};
pub use move_plan::{MAX_MOVES, Move, MovePlan};
pub use part::{Part, Place};
pub use plane::{Codec, Layout, Plane};
pub use portable::Portable;
pub use rope::{MAX_HEAD, Pairing, Rope, Rotation, Sections, Spectrum, Yarn};
pub use scalar::Scalar;
pub use tile::{Blend, Comparison, Factors, MAX_TILE_VALUES, ROW_SUMS, TakeSums, Tile, max_terms};
pub use value_type::{ValueType, Values};

/// A kernel was refused, or its back end could not run it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct KernelError(pub String);

/// Moves rows within a KV cache, and between it and payloads, and computes on payloads.
///
/// An implementation returns only when its work is complete, may be called from several threads at
/// once, and writes no byte but those of the given planes and cells: other cells are in use by
/// other threads, and other planes' parts of a payload belong to other back ends.
///
/// It computes the same bits as [`Scalar`], except that a computed NaN may be any NaN. A shift of
/// 0 rotates nothing, and neither does any shift in a plane without RoPE.
///
/// # Safety
///
/// [`crate::KvCache`] and [`crate::segments::Segments`] check what can be checked of this. The caller
/// guarantees that
/// - each plane passes [`Plane::check`] and, with a shift, [`Plane::check_shift`];
/// - each plane describes live memory of the kind that this back end works on, and none overlap;
/// - each cell is below every plane's `cells`;
/// - each part's payload is live, has its shape, and lies in host memory or with the planes;
/// - each part has `first_row + cells.len() <= shape.rows`;
/// - the planes' stored rows lie within `shape.token_bytes`, and none overlap;
/// - if any plane is converted or rotated, all addresses, offsets and sizes are even;
/// - each tile is live, and lies in the memory that this back end works on: host memory, unless it
///   has its own `distance` and `blend`;
/// - a tile's rows are whole units within [`MAX_TILE_VALUES`], and a blend has at most
///   [`max_terms`] terms, each with all its factors;
/// - nothing is written twice, and nobody else uses it, or writes what is read, meanwhile.
pub trait Kernels: Send + Sync {
    /// The back end's name in logs.
    fn name(&self) -> &'static str;

    /// Whether it has failed for good, and has said so in the log. Every call then fails at once.
    fn is_off(&self) -> bool {
        false
    }

    /// Copies each part's cells to its rows, and quantizes them if the plane's codec says so.
    /// Returns what [`ValueType::scan`] says of the rows that it has written.
    ///
    /// # Safety
    ///
    /// See the trait.
    unsafe fn gather(&self, planes: &[Plane], parts: &[Part]) -> Result<Values, KernelError>;

    /// Copies each part's rows to its cells. In the same pass it dequantizes them if the plane's
    /// codec says so, and rotates keys to lie `shift` positions later.
    ///
    /// # Safety
    ///
    /// See the trait.
    unsafe fn scatter(
        &self,
        planes: &[Plane],
        parts: &[Part],
        shift: i32,
    ) -> Result<(), KernelError>;

    /// Rotates the keys in these cells to lie `shift` positions later.
    ///
    /// # Safety
    ///
    /// See the trait.
    unsafe fn rope(&self, planes: &[Plane], cells: &[Cell], shift: i32) -> Result<(), KernelError>;

    /// Makes a plan's moves in every plane.
    ///
    /// # Safety
    ///
    /// See the trait.
    unsafe fn defrag(&self, planes: &[Plane], plan: &MovePlan) -> Result<(), KernelError>;

    /// Gives `take` the [sums](Comparison::sums) of each comparison in order, for one anchor after
    /// another: the differences' magnitudes in each row, and their squares in each column.
    ///
    /// # Safety
    ///
    /// See the trait.
    unsafe fn distance(
        &self,
        comparisons: &[Comparison],
        take: TakeSums,
    ) -> Result<(), KernelError> {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { portable::distance::distance(Portable, comparisons, take) };
        Ok(())
    }

    /// Writes each blend's target.
    ///
    /// # Safety
    ///
    /// See the trait.
    unsafe fn blend(&self, blends: &[Blend]) -> Result<(), KernelError> {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { portable::blend::blend(Portable, blends) };
        Ok(())
    }
}

/// The fastest back end for host memory that this processor runs.
pub fn for_host() -> Arc<dyn Kernels> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = Avx2::detect() {
        return Arc::new(avx2);
    }
    Arc::new(Portable)
}
