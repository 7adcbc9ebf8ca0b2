//! Compares a band with an anchor's q8_0, a few rows at a time, so that they share the columns' sums.

use std::arch::x86_64::*;
use std::iter::zip;
use std::slice;

use bytemuck::{Zeroable, cast};

use super::{Wide, codes, scale};
use crate::kernels::Q8Group;
use crate::kernels::avx2::distance::total;
use crate::kernels::avx2::groups::{groups, groups_mut};
use crate::kernels::avx2::memory::prefetch;
use crate::kernels::bands::Stream;

/// # Safety
///
/// That of [`crate::kernels::bands::Bands::compare`], for an anchor of q8_0.
#[target_feature(enable = "avx512f")]
pub(in crate::kernels::avx2) unsafe fn compare(
    band: &[f32],
    anchor: Stream,
    rows: &mut [f32],
    columns: &mut [f32],
) {
    // SAFETY: the tile has as many groups as the band.
    let others = unsafe { slice::from_raw_parts(anchor.tile.address as _, groups(band).len()) };
    let (fours, rest) = rows.as_chunks_mut::<4>();
    for (first, distances) in zip((0..).step_by(4), &mut *fours) {
        *distances = compare_rows(band, others, first, columns, anchor.ahead);
    }
    for (row, distance) in zip(4 * fours.len().., rest) {
        [*distance] = compare_rows(band, others, row, columns, anchor.ahead);
    }
}

/// Returns the distances of the rows from `first` on, and adds to those of the columns.
#[inline]
#[target_feature(enable = "avx512f")]
fn compare_rows<const ROWS: usize>(
    band: &[f32],
    anchor: &[Q8Group],
    first: usize,
    columns: &mut [f32],
    ahead: usize,
) -> [f32; ROWS] {
    let columns = groups_mut(columns);
    let width = columns.len();
    let mut rows = [(&[][..], &[][..]); ROWS];
    for (start, row) in zip((first * width..).step_by(width), &mut rows) {
        *row = (&groups(band)[start..][..width], &anchor[start..][..width]);
    }
    let mut sums = [Wide::zeroed(); ROWS];
    for column in 0..width {
        let done = (first * width + column * ROWS) * size_of::<Q8Group>();
        prefetch((ahead + done) as *const u8, ROWS * size_of::<Q8Group>());
        let mut squares: Wide = cast(columns[column]);
        for ((own, other), sums) in zip(rows, &mut sums) {
            let own: Wide = cast(own[column]);
            for (part, codes) in codes(&other[column]).into_iter().enumerate() {
                let difference = _mm512_fnmadd_ps(codes, scale(&other[column]), own[part]);
                sums[part] = _mm512_add_ps(sums[part], _mm512_abs_ps(difference));
                squares[part] = _mm512_add_ps(squares[part], _mm512_mul_ps(difference, difference));
            }
        }
        columns[column] = cast(squares);
    }
    let mut totals = [0.0; ROWS];
    for (distance, sums) in zip(&mut totals, sums) {
        *distance = total(cast(sums));
    }
    totals
}
