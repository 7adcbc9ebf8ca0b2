//! Quantizes 16 groups that each lie in one lane, so that only their codes have to be transposed.

use std::arch::x86_64::*;
use std::iter::zip;

use bytemuck::{Zeroable, cast};
use half::f16;

use super::{Codes, Columns, LANES, transpose};
use crate::kernels::Q8Group;
use crate::kernels::matrix::Matrix;

/// Those of 16 groups. They take two divisions, so they are best made well before their use.
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Scales {
    rounded: [f16; LANES],
    /// Not finite where all codes are zero.
    inverses: __m512,
}

impl Scales {
    /// Magnitudes are ordered like their bits, with infinity and NaN last.
    #[inline]
    #[target_feature(enable = "avx512f")]
    pub fn of(columns: &Columns) -> Self {
        let mut most = [_mm512_setzero_si512(); 4];
        for four in columns.as_chunks::<4>().0 {
            for (most, &values) in zip(&mut most, four) {
                *most = _mm512_max_epu32(*most, cast(_mm512_abs_ps(values)));
            }
        }
        let [a, b, c, d] = most;
        let largest = cast(_mm512_max_epu32(_mm512_max_epu32(a, b), _mm512_max_epu32(c, d)));
        let nan = _mm512_set1_ps(f16::NAN.to_f32_const());
        let scales = _mm512_mask_div_ps(nan, is_finite(largest), largest, _mm512_set1_ps(127.0));
        Self {
            rounded: cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(scales)),
            inverses: _mm512_div_ps(_mm512_set1_ps(1.0), scales),
        }
    }
}

/// Writes each lane's group to the start of a row. It rounds as the code for AVX2 does.
///
/// # Safety
///
/// The target has [`LANES`] rows at even addresses, each with room for a group.
#[inline(never)]
#[target_feature(enable = "avx512bw")]
pub(super) unsafe fn quantize(to: Matrix, columns: &Columns, scales: &Scales) {
    let has_codes = is_finite(scales.inverses);
    let last_bit = _mm512_set1_epi32(1);
    let round = |values| {
        let scaled = _mm512_or_si512(cast(_mm512_mul_ps(values, scales.inverses)), last_bit);
        _mm512_maskz_cvtps_epi32(has_codes, cast(scaled))
    };
    // Packing leaves the codes of four lanes sorted by value, and not by lane.
    let by_lane = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    let mut codes = Codes::zeroed();
    for (codes, &[a, b, c, d]) in zip(&mut codes, columns.as_chunks().0) {
        let low = _mm512_packs_epi32(round(a), round(b));
        let high = _mm512_packs_epi32(round(c), round(d));
        *codes =
            _mm512_shuffle_epi8(_mm512_packs_epi16(low, high), _mm512_broadcast_i32x4(by_lane));
    }
    for (first, pair) in transpose(codes).into_iter().enumerate() {
        for (row, codes) in zip([first, first + LANES / 2], cast::<_, [__m256i; 2]>(pair)) {
            let group = Q8Group { scale: scales.rounded[row], codes: cast(codes) };
            // SAFETY: the caller vouches for the row.
            unsafe { to.at(row, 0).start.cast::<Q8Group>().write(group) };
        }
    }
}

/// For lanes that are not negative.
#[inline]
#[target_feature(enable = "avx512f")]
fn is_finite(lanes: __m512) -> __mmask16 {
    _mm512_cmp_ps_mask::<_CMP_LT_OQ>(lanes, _mm512_set1_ps(f32::INFINITY))
}
