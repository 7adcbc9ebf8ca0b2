//! Compares a band with an anchor's, which is widened in registers.

use std::arch::x86_64::*;
use std::iter::zip;

use bytemuck::cast;

use super::groups::{Group, PARTS, Wide, groups, groups_mut, read};
use crate::kernels::bands::Stream;

/// # Safety
///
/// That of [`crate::kernels::bands::Bands::compare`], for rows of whole groups of the type `G`.
#[target_feature(enable = "avx2,f16c")]
pub(super) unsafe fn compare<G: Group>(
    band: &[f32],
    anchor: Stream,
    rows: &mut [f32],
    columns: &mut [f32],
) {
    let sign = _mm256_set1_ps(-0.0);
    let mut index = 0;
    for (row, distance) in zip(band.chunks(anchor.values), rows) {
        let mut sums = [_mm256_setzero_ps(); PARTS];
        for (own, columns) in zip(groups(row), groups_mut(columns)) {
            // SAFETY: the group lies in the tile.
            let other = unsafe { read::<G>(anchor, index) };
            let own: Wide = cast(*own);
            let mut squares: Wide = cast(*columns);
            for part in 0..PARTS {
                let difference = _mm256_sub_ps(own[part], other[part]);
                sums[part] = _mm256_add_ps(sums[part], _mm256_andnot_ps(sign, difference));
                squares[part] = _mm256_add_ps(squares[part], _mm256_mul_ps(difference, difference));
            }
            *columns = cast(squares);
            index += 1;
        }
        *distance = total(sums);
    }
}

#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn total([a, b, c, d]: Wide) -> f32 {
    let eight = _mm256_add_ps(_mm256_add_ps(a, c), _mm256_add_ps(b, d));
    let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
    let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
}
