//! Reads and writes the values of a band, 32 at a time.

use std::arch::x86_64::*;
use std::iter::zip;

use super::floats::{Float, LANES};
use super::memory::prefetch;
use super::quantize::quantize;
use crate::kernels::bands::Stream;
use crate::kernels::span::Span;
use crate::kernels::{Element, Q8_VALUES, Q8Group, Tile};

/// The registers that a group fills.
pub(super) const PARTS: usize = Q8_VALUES / LANES;

/// A group's values.
pub(super) type Wide = [__m256; PARTS];

/// Evaluates `$body` with `$group` as the [`Group`] that an `Element` names.
macro_rules! with_group {
    ($element:expr, $group:ident => $body:expr) => {
        if $element == Element::Q8_0 {
            type $group = $crate::kernels::Q8Group;
            $body
        } else {
            with_float!($element, F => {
                type $group = [F; $crate::kernels::Q8_VALUES];
                $body
            })
        }
    };
}

/// 32 values of one type.
pub(super) trait Group: Sized {
    /// # Safety
    ///
    /// It needs AVX2 and F16C, and a group at an even address.
    unsafe fn load(from: *const Self) -> Wide;
}

impl<F: Float> Group for [F; Q8_VALUES] {
    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn load(from: *const Self) -> Wide {
        // SAFETY: each part lies in the group.
        let part = |part: usize| unsafe { F::load(from.cast::<F>().add(part * LANES)) };
        [part(0), part(1), part(2), part(3)]
    }
}

impl Group for Q8Group {
    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn load(from: *const Self) -> Wide {
        // SAFETY: the caller vouches for the pointer.
        let group = unsafe { &*from };
        let scale = _mm256_cvtph_ps(_mm_set1_epi16(group.scale.to_bits().cast_signed()));
        let part = |part: usize| {
            // SAFETY: the part lies in the group.
            let codes = unsafe { _mm_loadl_epi64(group.codes.as_ptr().add(part * LANES).cast()) };
            _mm256_mul_ps(_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(codes)), scale)
        };
        [part(0), part(1), part(2), part(3)]
    }
}

/// Reads one of a stream's groups, and prefetches in step.
///
/// # Safety
///
/// The group lies in the stream's tile, which has its type.
#[inline]
#[target_feature(enable = "avx2,f16c")]
pub(super) unsafe fn read<G: Group>(stream: Stream, index: usize) -> Wide {
    prefetch((stream.ahead + index * size_of::<G>()) as *const u8, size_of::<G>());
    // SAFETY: the caller guarantees it.
    unsafe { G::load((stream.tile.address as *const G).add(index)) }
}

/// Values that are whole groups, as such.
#[inline]
pub(super) fn groups(values: &[f32]) -> &[[f32; Q8_VALUES]] {
    values.as_chunks().0
}

/// As [`groups`], to be written.
#[inline]
pub(super) fn groups_mut(values: &mut [f32]) -> &mut [[f32; Q8_VALUES]] {
    values.as_chunks_mut().0
}

/// # Safety
///
/// That of [`crate::kernels::bands::Bands::widen`], for whole groups of the type `G`.
#[target_feature(enable = "avx2,f16c")]
pub(super) unsafe fn widen<G: Group>(band: &mut [f32], from: Stream) {
    for (index, values) in groups_mut(band).iter_mut().enumerate() {
        // SAFETY: the group lies in the tile.
        *values = bytemuck::cast(unsafe { read::<G>(from, index) });
    }
}

/// # Safety
///
/// That of [`crate::kernels::bands::Bands::narrow`], for whole groups.
#[target_feature(enable = "avx2,f16c")]
pub(super) unsafe fn narrow(to: Tile, band: &[f32]) {
    if to.element == Element::Q8_0 {
        let span = Span::new(to.address as *mut u8, band.as_ptr().cast(), size_of_val(band));
        // SAFETY: the tile has room for the band.
        return unsafe { quantize::<f32>(span) };
    }
    with_float!(to.element, F => {
        for (first, &values) in zip((0..).step_by(LANES), band.as_chunks::<LANES>().0) {
            // SAFETY: the tile has room for the band.
            unsafe { F::store::<false>((to.address as *mut F).add(first), bytemuck::cast(values)) };
        }
    });
}
