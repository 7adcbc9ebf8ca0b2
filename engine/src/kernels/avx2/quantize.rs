//! Quantizes to q8_0, eight groups at a time: their scales and inverses then share a register, and
//! two divisions serve them all.

use std::arch::x86_64::*;

use half::f16;

use super::floats::{Float, LANES};
use super::prefetch;
use crate::kernels::span::Span;
use crate::kernels::{Q8_VALUES, Q8Group};

/// # Safety
///
/// That of [`crate::kernels::arithmetic::Arithmetic::quantize`].
#[target_feature(enable = "avx2,f16c")]
pub(super) unsafe fn quantize<F: Float>(span: Span) {
    let group_bytes = Q8_VALUES * size_of::<F>();
    for batch in span.chunks(LANES * group_bytes, LANES * size_of::<Q8Group>()) {
        let (to, from) = (batch.to.cast::<Q8Group>(), batch.from.cast::<[F; Q8_VALUES]>());
        let groups = batch.bytes / group_bytes;
        // SAFETY: these groups lie in the span. A short batch looks at its last one several times.
        unsafe {
            let largest = if groups == LANES {
                largest_of_each::<F>(|group| from.add(group))
            } else {
                largest_of_each::<F>(|group| from.add(group.min(groups - 1)))
            };
            let Scales { scales, inverses } = Scales::new(largest);
            for group in 0..groups {
                prefetch(batch.ahead.wrapping_add(group * group_bytes), group_bytes);
                let to = to.add(group);
                (&raw mut (*to).scale).write(scales[group]);
                let codes = codes(from.add(group), inverses[group]);
                _mm256_storeu_si256((&raw mut (*to).codes).cast(), codes);
            }
        }
    }
}

struct Scales {
    scales: [f16; LANES],
    /// Zero where all codes are.
    inverses: [f32; LANES],
}

impl Scales {
    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    fn new(largest: __m256) -> Self {
        let is_finite = |lanes| _mm256_cmp_ps::<_CMP_LT_OQ>(lanes, _mm256_set1_ps(f32::INFINITY));
        let scales = _mm256_div_ps(largest, _mm256_set1_ps(127.0));
        let nan = _mm256_set1_ps(f16::NAN.to_f32_const());
        let scales = _mm256_blendv_ps(nan, scales, is_finite(largest));
        let inverses = _mm256_div_ps(_mm256_set1_ps(1.0), scales);
        Self {
            scales: bytemuck::cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(scales)),
            inverses: bytemuck::cast(_mm256_and_ps(inverses, is_finite(inverses))),
        }
    }
}

/// The largest magnitude in each of eight groups. Magnitudes are ordered like their bits, with
/// infinity and NaN last, so they are compared as integers and before they are widened.
///
/// # Safety
///
/// Each of the groups can be read.
#[inline]
#[target_feature(enable = "avx2,f16c")]
unsafe fn largest_of_each<F: Float>(group: impl Fn(usize) -> *const [F; Q8_VALUES]) -> __m256 {
    let is_half = size_of::<F>() == 2;
    let max = |a, b| if is_half { _mm256_max_epu16(a, b) } else { _mm256_max_epu32(a, b) };
    let magnitude = _mm256_set1_epi32(if is_half { 0x7fff_7fff } else { 0x7fff_ffff });

    // Each step halves the lanes that a group has, and so doubles the groups in a register.
    let one = |index: usize| {
        let mut most = _mm256_setzero_si256();
        for part in 0..size_of::<[F; Q8_VALUES]>() / size_of::<__m256i>() {
            // SAFETY: the part lies in the group.
            let bits = unsafe { _mm256_loadu_si256(group(index).cast::<__m256i>().add(part)) };
            most = max(most, _mm256_and_si256(bits, magnitude));
        }
        most
    };
    let two = |a, b| max(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    let four = |a, b| max(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
    let low = four(two(one(0), one(1)), two(one(2), one(3)));
    let high = four(two(one(4), one(5)), two(one(6), one(7)));
    let eight =
        max(_mm256_blend_epi32::<0xf0>(low, high), _mm256_permute2x128_si256::<0x21>(low, high));
    let on_top = if is_half { max(eight, _mm256_slli_epi32::<16>(eight)) } else { eight };
    // SAFETY: this function has the features.
    unsafe { F::from_top(on_top) }
}

/// A group's codes, rounded to the nearest with ties away from zero. A tie's last bit is clear, so
/// setting it moves ties outwards, and nothing else past one.
///
/// # Safety
///
/// The group can be read.
#[inline]
#[target_feature(enable = "avx2,f16c")]
unsafe fn codes<F: Float>(group: *const [F; Q8_VALUES], inverse: f32) -> __m256i {
    if inverse.to_bits() == 0 {
        return _mm256_setzero_si256();
    }
    let (inverse, last_bit) = (_mm256_set1_ps(inverse), _mm256_set1_ps(f32::from_bits(1)));
    let rounded = |part: usize| {
        // SAFETY: the part lies in the group.
        let values = unsafe { F::load(group.cast::<F>().add(part * LANES)) };
        _mm256_cvtps_epi32(_mm256_or_ps(_mm256_mul_ps(values, inverse), last_bit))
    };
    let (low, high) =
        (_mm256_packs_epi32(rounded(0), rounded(1)), _mm256_packs_epi32(rounded(2), rounded(3)));
    // Packing works within each half of a register, which leaves the codes in fours out of order.
    let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order)
}
