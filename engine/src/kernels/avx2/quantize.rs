//! Quantizes to q8_0. The scales of eight groups share a register, so two divisions serve them all.

use std::arch::x86_64::*;
use std::iter::zip;

use half::f16;

use super::floats::{Float, LANES};
use super::memory::prefetch;
use crate::kernels::lookahead::AHEAD_BYTES;
use crate::kernels::span::Span;
use crate::kernels::{Q8_VALUES, Q8Group};

/// How many groups get their scales before any gets its codes, so that the divisions overlap.
const BATCH_GROUPS: usize = 4 * LANES;

/// # Safety
///
/// That of [`crate::kernels::arithmetic::Arithmetic::quantize`].
#[target_feature(enable = "avx2,f16c")]
pub(super) unsafe fn quantize<F: Float>(span: Span) {
    let group_bytes = Q8_VALUES * size_of::<F>();
    let mut scales = [[f16::ZERO; LANES]; BATCH_GROUPS / LANES];
    let mut inverses = [[0.0; LANES]; BATCH_GROUPS / LANES];
    for batch in span.chunks(BATCH_GROUPS * group_bytes, BATCH_GROUPS * size_of::<Q8Group>()) {
        let to = batch.to.cast::<Q8Group>();
        let from = batch.from.cast::<[F; Q8_VALUES]>();
        let groups = batch.bytes / group_bytes;
        for first in (0..groups).step_by(LANES) {
            // SAFETY: these groups lie in the span. Fewer than eight have their last one repeated.
            let largest = unsafe {
                if groups - first >= LANES {
                    largest_of_each::<F>(|group| from.add(first + group))
                } else {
                    largest_of_each::<F>(|group| from.add((first + group).min(groups - 1)))
                }
            };
            (scales[first / LANES], inverses[first / LANES]) = scales_and_inverses(largest);
        }
        let factors = zip(scales.as_flattened(), inverses.as_flattened());
        for (group, (&scale, &inverse)) in factors.enumerate().take(groups) {
            prefetch(batch.ahead.wrapping_add(group * group_bytes), group_bytes);
            prefetch(to.wrapping_add(group).wrapping_byte_add(AHEAD_BYTES).cast(), 1);
            // SAFETY: the group lies in the span, at an even address.
            unsafe {
                let codes = bytemuck::cast(codes(from.add(group), inverse));
                to.add(group).write(Q8Group { scale, codes });
            }
        }
    }
}

/// An inverse is zero where all codes are.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn scales_and_inverses(largest: __m256) -> ([f16; LANES], [f32; LANES]) {
    let is_finite = |lanes| _mm256_cmp_ps::<_CMP_LT_OQ>(lanes, _mm256_set1_ps(f32::INFINITY));
    let scales = _mm256_div_ps(largest, _mm256_set1_ps(127.0));
    let nan = _mm256_set1_ps(f16::NAN.to_f32_const());
    let scales = _mm256_blendv_ps(nan, scales, is_finite(largest));
    let inverses = _mm256_div_ps(_mm256_set1_ps(1.0), scales);
    (
        bytemuck::cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(scales)),
        bytemuck::cast(_mm256_and_ps(inverses, is_finite(inverses))),
    )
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
    let inverse = _mm256_set1_ps(inverse);
    let last_bit = _mm256_set1_ps(f32::from_bits(1));
    let rounded = |part: usize| {
        // SAFETY: the part lies in the group.
        let values = unsafe { F::load(group.cast::<F>().add(part * LANES)) };
        _mm256_cvtps_epi32(_mm256_or_ps(_mm256_mul_ps(values, inverse), last_bit))
    };
    let low = _mm256_packs_epi32(rounded(0), rounded(1));
    let high = _mm256_packs_epi32(rounded(2), rounded(3));
    // Packing works within each half of a register, which leaves the codes in fours out of order.
    let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order)
}
