//! A tile plus a weighted sum of others.

use std::slice;

use super::quantize::encode;
use super::read_tile;
use crate::kernels::{Blend, Factors};

/// Each product and each sum is rounded to f32, and only the result to the target's type.
///
/// # Safety
///
/// The target can be written, and the other tiles read.
pub(super) unsafe fn blend(blend: &Blend) {
    let &Blend { rows, values, base, ref terms, target } = blend;
    // SAFETY: the caller vouches for the tiles.
    let read = |tile| unsafe { read_tile(tile, rows * values) };
    let mut sums = read(base);
    for &(tile, factors) in terms {
        for (index, value) in read(tile).into_iter().enumerate() {
            sums[index] += match factors {
                Factors::ByRow(factors) => value * factors[index / values],
                Factors::ByColumn(factors) => value * factors[index % values],
            };
        }
    }
    let bytes = encode(&sums, target.element);
    // SAFETY: as above.
    unsafe { slice::from_raw_parts_mut(target.address as *mut u8, bytes.len()) }
        .copy_from_slice(&bytes);
}
