//! RoPE offset correction of q8_0 that has a Hadamard transform, on 16 heads at a time.
//!
//! Each head has one lane, and each of its values one register. So only codes are shuffled, on their
//! way in and out, and all else is the reference's arithmetic on whole registers.

use std::arch::x86_64::*;
use std::hint::black_box;
use std::iter::zip;

use bytemuck::{Zeroable, cast, zeroed_vec};
use half::f16;

use super::quantize::{Scales, quantize};
use super::{Codes, Columns, LANES, transpose};
use crate::kernels::avx2::memory::prefetch;
use crate::kernels::matrix::Matrix;
use crate::kernels::rotator::Rotator;
use crate::kernels::span::Span;
use crate::kernels::{Element, Pairing, Q8_VALUES, Q8Group};

const GROUP_BYTES: usize = size_of::<Q8Group>();

/// Rotates as many heads as fill all lanes, and returns the rest of the span.
///
/// # Safety
///
/// That of [`crate::kernels::arithmetic::Arithmetic::rotate`], from q8_0 to q8_0, for a plane
/// whose transform has this size.
#[target_feature(enable = "avx512bw,avx512vnni")]
pub(in crate::kernels::avx2) unsafe fn rotate(span: Span, rotator: &Rotator, size: usize) -> Span {
    let stride = Element::Q8_0.bytes(rotator.rope.head);
    let (whole, rest) = span.split(LANES * stride);
    if whole.bytes == 0 {
        return rest;
    }
    let mut groups = zeroed_vec::<Columns>(rotator.rope.head / Q8_VALUES);
    let mut scales = zeroed_vec::<Scales>(groups.len());
    for heads in whole.chunks(LANES * stride, LANES * stride) {
        let from = Matrix { start: heads.from.cast_mut(), stride };
        let to = Matrix { start: heads.to, stride };
        for (index, columns) in groups.iter_mut().enumerate() {
            let share = LANES * GROUP_BYTES;
            prefetch(heads.ahead.wrapping_add(index * share), share);
            prefetch(heads.to.wrapping_add(index * share), share);
            // SAFETY: each of the heads has this group.
            unsafe { read_transformed(columns, from.at(0, index * GROUP_BYTES)) };
        }
        let values = groups.as_flattened_mut();
        hadamard(values, Q8_VALUES, size, rotator.factors.hadamard_scale);
        rotate_pairs(values, rotator);
        hadamard(values, 1, size, rotator.factors.hadamard_scale);
        for (scales, columns) in zip(&mut scales, &groups) {
            *scales = Scales::of(columns);
        }
        for (index, (columns, scales)) in zip(&groups, &scales).enumerate() {
            // SAFETY: as above, and all of their source has been read.
            unsafe { quantize(to.at(0, index * GROUP_BYTES), columns, scales) };
        }
    }
    rest
}

/// Reads the group at the start of each row, and applies the five stages that stay within it.
///
/// A sum of 32 codes times a scale fits an f32, so the reference rounds nothing in these stages, and
/// they can be made on the codes. That may change a zero's sign, or an infinity into NaN, but q8_0
/// tells neither apart.
///
/// # Safety
///
/// The source has [`LANES`] rows at even addresses, each with a group.
#[inline(never)]
#[target_feature(enable = "avx512bw,avx512vnni")]
unsafe fn read_transformed(columns: &mut Columns, from: Matrix) {
    /// The first two stages, as a matrix.
    const SIGNS: [[i8; 4]; 4] = [[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]];

    // SAFETY: the caller vouches for the rows.
    let group = |row: usize| unsafe { &*from.at(row, 0).start.cast::<Q8Group>() };
    let mut scales = [f16::ZERO; LANES];
    for (row, scale) in scales.iter_mut().enumerate() {
        *scale = group(row).scale;
    }
    let scales = _mm512_cvtph_ps(cast(scales));
    // A dot product wants one side unsigned, so each code gets 128 more.
    let mut codes = Codes::zeroed();
    for (row, codes) in codes.iter_mut().enumerate() {
        let low = _mm512_castsi256_si512(cast(group(row).codes));
        let both = _mm512_inserti64x4::<1>(low, cast(group(row + LANES / 2).codes));
        *codes = _mm512_xor_si512(both, _mm512_set1_epi8(i8::MIN));
    }
    let codes = transpose(codes);
    for (first, signs) in SIGNS.into_iter().enumerate() {
        let excess = _mm512_set1_epi32(if first == 0 { -4 * 128 } else { 0 });
        let mut sums = codes;
        for sum in &mut sums {
            *sum = _mm512_dpbusd_epi32(excess, *sum, _mm512_set1_epi32(cast(signs)));
        }
        butterflies(&mut sums, |x, y| (_mm512_add_epi32(x, y), _mm512_sub_epi32(x, y)));
        for (index, sum) in sums.into_iter().enumerate() {
            columns[first + 4 * index] = _mm512_mul_ps(_mm512_cvtepi32_ps(sum), scales);
        }
    }
}

#[target_feature(enable = "avx512f")]
fn rotate_pairs(values: &mut [__m512], Rotator { rope, factors, .. }: &Rotator) {
    let rotate = |x: &mut __m512, y: &mut __m512, cos: f32, sin: f32| {
        let times = |values, factor| _mm512_mul_ps(values, _mm512_set1_ps(factor));
        (*x, *y) = (
            _mm512_add_ps(times(*x, cos), times(*y, sin)),
            _mm512_sub_ps(times(*y, cos), times(*x, sin)),
        );
    };
    let values = &mut values[rope.offset..][..factors.cos.len()];
    match rope.pairing {
        Pairing::Adjacent => {
            let factors = zip(factors.cos.as_chunks().0, factors.sin.as_chunks().0);
            for ([x, y], (&[cos, _], &[sin, _])) in zip(values.as_chunks_mut().0, factors) {
                rotate(x, y, cos, sin);
            }
        }
        Pairing::NeoX => {
            let (firsts, seconds) = values.split_at_mut(values.len() / 2);
            for ((x, y), (&cos, &sin)) in zip(zip(firsts, seconds), zip(&factors.cos, &factors.sin))
            {
                rotate(x, y, cos, sin);
            }
        }
    }
}

/// A transform's stages from a distance on, and its scale.
#[target_feature(enable = "avx512f")]
fn hadamard(values: &mut [__m512], mut distance: usize, size: usize, scale: f32) {
    while size / distance > 8 {
        stages::<16>(values, distance, |values| values);
        distance *= 16;
    }
    let scaled = |values| _mm512_mul_ps(values, _mm512_set1_ps(scale));
    match size / distance {
        1 => stages::<1>(values, distance, scaled),
        2 => stages::<2>(values, distance, scaled),
        4 => stages::<4>(values, distance, scaled),
        _ => stages::<8>(values, distance, scaled),
    }
}

/// The stages among each `N` values that lie `distance` apart.
#[inline(never)]
#[target_feature(enable = "avx512f")]
fn stages<const N: usize>(values: &mut [__m512], distance: usize, then: impl Fn(__m512) -> __m512) {
    // The multipliers would be idle, so they take the differences. The compiler must not undo that.
    let one = _mm512_set1_ps(black_box(1.0));
    for block in values.chunks_exact_mut(N * distance) {
        for first in 0..distance {
            let mut set = [_mm512_setzero_ps(); N];
            for (index, values) in set.iter_mut().enumerate() {
                // SAFETY: the block has `N` times `distance` values.
                *values = unsafe { *block.get_unchecked(first + index * distance) };
            }
            butterflies(&mut set, |x, y| (_mm512_add_ps(x, y), _mm512_fnmadd_ps(y, one, x)));
            for (index, values) in set.into_iter().enumerate() {
                // SAFETY: as above.
                unsafe { *block.get_unchecked_mut(first + index * distance) = then(values) };
            }
        }
    }
}

/// All stages among some registers, nearest neighbours first.
#[inline]
#[target_feature(enable = "avx512f")]
fn butterflies<T: Copy, const N: usize>(set: &mut [T; N], butterfly: impl Fn(T, T) -> (T, T)) {
    for stage in 0..N.ilog2() {
        for low in 0..N {
            let high = low | 1 << stage;
            if low != high {
                (set[low], set[high]) = butterfly(set[low], set[high]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::kernels::{Avx2, Cell, Kernels, Layout, Plane, Rope, Scalar};

    /// Three heads in each, so that the last whole register ends within a row.
    const ROWS: usize = 12;

    /// Groups of any size, and three whose scales are zero, infinite and NaN.
    fn groups(count: usize) -> Vec<Q8Group> {
        let mut random = fastrand::Rng::with_seed(count as u64);
        let mut groups = zeroed_vec::<Q8Group>(count);
        for group in &mut groups {
            group.scale = f16::from_bits(random.u16(..0x7c00) | random.u16(..) & 0x8000);
            group.codes.fill_with(|| random.i8(..));
        }
        groups[0].codes.fill(i8::MIN);
        for (index, scale) in zip(1.., [f16::ZERO, f16::INFINITY, f16::NAN]) {
            groups[index * count / 5].scale = scale;
        }
        groups
    }

    fn rotated(kernels: &dyn Kernels, rope: &Rope) -> Vec<u8> {
        let row_bytes = Element::Q8_0.bytes(3 * rope.head);
        let mut groups = groups(ROWS * row_bytes / GROUP_BYTES);
        let plane = Plane {
            element: Element::Q8_0,
            rope: Some(Arc::new(rope.clone())),
            ..Plane::opaque(groups.as_mut_ptr() as usize, ROWS, row_bytes, 0, Layout::Rows)
        };
        let cells = Vec::from_iter((0..ROWS as u32).map(Cell));
        // SAFETY: the plane is the vector, and has these cells.
        unsafe { kernels.rope(&[plane], &cells, 77) }.unwrap();
        bytemuck::cast_slice(&groups).to_vec()
    }

    #[test]
    fn every_size_of_transform_gives_the_references_bits() {
        let Some(avx2) = Avx2::detect() else { return };
        for size in (5..=11).map(|stages| 1 << stages) {
            for (pairing, head, offset, pairs) in [
                (Pairing::NeoX, size, 0, size / 2),
                (Pairing::Adjacent, (2 * size).min(2048), 3, 11),
            ] {
                let frequencies = Vec::from_iter((1..=pairs).map(|pair| 1.0 / pair as f64));
                let rope = Rope { head, offset, pairing, frequencies, hadamard: Some(size) };
                assert!(rotated(&avx2, &rope) == rotated(&Scalar, &rope), "{size} {pairing:?}");
            }
        }
    }
}
