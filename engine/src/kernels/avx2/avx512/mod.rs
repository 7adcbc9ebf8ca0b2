//! The kernels on q8_0 that arithmetic limits in AVX2, in registers of twice the size.
//!
//! A product is fused with a sum only where it is exact, so that the bits stay the same.

pub(super) mod blend;
pub(super) mod distance;
mod quantize;
pub(super) mod rope;

use std::arch::x86_64::*;

use crate::kernels::{Q8_VALUES, Q8Group};

/// The values in a register.
const LANES: usize = 16;

/// A group's values.
type Wide = [__m512; Q8_VALUES / LANES];

/// The values of 16 groups, with a lane for each group.
type Columns = [__m512; Q8_VALUES];

/// The codes of 16 groups, four in a lane.
type Codes = [__m512i; Q8_VALUES / 4];

/// Asking for VBMI rules out the first processors with AVX-512, which slow their clock down for it.
pub(super) fn is_detected() -> bool {
    is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vbmi")
        && is_x86_feature_detected!("avx512vnni")
}

/// A group's scale in all lanes.
#[inline]
#[target_feature(enable = "avx512f")]
fn scale(group: &Q8Group) -> __m512 {
    _mm512_cvtph_ps(_mm256_set1_epi16(group.scale.to_bits().cast_signed()))
}

/// A group's codes. Their products with its scale are exact.
#[inline]
#[target_feature(enable = "avx512f")]
fn codes(group: &Q8Group) -> Wide {
    let [low, high]: [__m128i; 2] = bytemuck::cast(group.codes);
    let widen = |codes| _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(codes));
    [widen(low), widen(high)]
}

/// Turns a lane for each group into half a register for each, or back. Register `i` then has the
/// groups `i` and `i + 8`.
#[inline]
#[target_feature(enable = "avx512f")]
fn transpose(rows: Codes) -> Codes {
    let mut twos = rows;
    for row in [0, 2, 4, 6] {
        twos[row] = _mm512_unpacklo_epi32(rows[row], rows[row + 1]);
        twos[row + 1] = _mm512_unpackhi_epi32(rows[row], rows[row + 1]);
    }
    let mut fours = rows;
    for (row, first) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
        fours[row] = _mm512_unpacklo_epi64(twos[first], twos[first + 2]);
        fours[row + 1] = _mm512_unpackhi_epi64(twos[first], twos[first + 2]);
    }
    let low = _mm512_setr_epi64(0, 1, 8, 9, 4, 5, 12, 13);
    let high = _mm512_setr_epi64(2, 3, 10, 11, 6, 7, 14, 15);
    let mut eights = rows;
    for row in 0..4 {
        eights[row] = _mm512_permutex2var_epi64(fours[row], low, fours[row + 4]);
        eights[row + 4] = _mm512_permutex2var_epi64(fours[row], high, fours[row + 4]);
    }
    eights
}
