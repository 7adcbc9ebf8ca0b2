//! The back end for x86-64 processors with AVX2 and F16C. A few kernels use AVX-512 where it is there.

#[macro_use]
mod floats;
#[macro_use]
mod groups;

mod avx512;
mod blend;
mod defrag;
mod dequantize;
mod distance;
mod hadamard;
mod memory;
mod paged_copy;
mod quantize;
mod rope;

use std::arch::x86_64::_mm_sfence;

use super::arithmetic::Arithmetic;
use super::bands::{Bands, Stream};
use super::matrix::{Extent, Matrix};
use super::moves::Moves;
use super::rotator::Rotator;
use super::span::{Span, Stores};
use super::{
    Blend, Cell, Comparison, Element, Factors, KernelError, Kernels, MovePlan, Part, Plane,
    Portable, Q8_VALUES, TakeSums, Tile, Values, portable,
};

/// The AVX2 back end, for host memory. Having one proves that the processor can run it.
#[derive(Clone, Copy, Debug)]
pub struct Avx2 {
    has_avx512: bool,
}

impl Avx2 {
    /// The back end, if this processor has AVX2 and F16C.
    pub fn detect() -> Option<Self> {
        let has_avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c");
        has_avx2.then(|| Self { has_avx512: avx512::is_detected() })
    }

    /// The back end as a processor without AVX-512 runs it.
    pub fn without_avx512(self) -> Self {
        Self { has_avx512: false }
    }
}

impl Kernels for Avx2 {
    fn name(&self) -> &'static str {
        "avx2"
    }

    unsafe fn gather(&self, planes: &[Plane], parts: &[Part]) -> Result<Values, KernelError> {
        // SAFETY: the caller's guarantees are passed on.
        Ok(unsafe { portable::paged_copy::gather(*self, planes, parts) })
    }

    unsafe fn scatter(
        &self,
        planes: &[Plane],
        parts: &[Part],
        shift: i32,
    ) -> Result<(), KernelError> {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { portable::paged_copy::scatter(*self, planes, parts, shift) };
        Ok(())
    }

    unsafe fn rope(&self, planes: &[Plane], cells: &[Cell], shift: i32) -> Result<(), KernelError> {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { portable::rope::in_place(*self, planes, cells, shift) };
        Ok(())
    }

    unsafe fn defrag(&self, planes: &[Plane], plan: &MovePlan) -> Result<(), KernelError> {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { portable::defrag::defrag(*self, planes, plan) };
        Ok(())
    }

    unsafe fn distance(
        &self,
        comparisons: &[Comparison],
        take: TakeSums,
    ) -> Result<(), KernelError> {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { portable::distance::distance(*self, comparisons, take) };
        Ok(())
    }

    unsafe fn blend(&self, blends: &[Blend]) -> Result<(), KernelError> {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { portable::blend::blend(*self, blends) };
        Ok(())
    }
}

impl Moves for Avx2 {
    unsafe fn stream(self, span: Span) {
        // SAFETY: `self` proves the features, and the caller's guarantees are passed on.
        unsafe { paged_copy::stream(span) }
    }

    unsafe fn slide(self, span: Span, stores: Stores) {
        // SAFETY: `self` proves the features, and the caller's guarantees are passed on.
        unsafe { defrag::slide(span, stores) }
    }

    fn fence(self) {
        // SAFETY: every x86-64 processor has SSE.
        unsafe { _mm_sfence() }
    }

    #[inline]
    fn prefetch(self, start: *const u8, bytes: usize) {
        memory::prefetch(start, bytes);
    }

    unsafe fn transpose(self, to: Matrix, from: Matrix, extent: Extent) {
        // SAFETY: `self` proves the features, and the caller's guarantees are passed on.
        unsafe {
            match extent.element_bytes {
                1 => paged_copy::transpose::<16>(to, from, extent),
                2 => paged_copy::transpose::<8>(to, from, extent),
                _ => paged_copy::transpose::<4>(to, from, extent),
            }
        }
    }
}

impl Arithmetic for Avx2 {
    unsafe fn quantize(self, span: Span, from: Element) {
        // SAFETY: `self` proves the features, and the caller's guarantees are passed on.
        with_float!(from, F => unsafe { quantize::quantize::<F>(span) })
    }

    unsafe fn dequantize(self, span: Span, to: Element, stores: Stores) {
        // SAFETY: `self` proves the features, and the caller's guarantees are passed on.
        with_target!(to, span, stores, F, S => unsafe { dequantize::dequantize::<F, S>(span, to) })
    }

    unsafe fn rotate(self, mut span: Span, rotator: &Rotator, mut row: &mut [f32], stores: Stores) {
        // SAFETY: `self` proves the features, and the caller's guarantees are passed on.
        unsafe {
            let is_wide = self.has_avx512 && rotator.to == Element::Q8_0;
            if let Some(size) = rotator.rope.hadamard.filter(|_| is_wide) {
                span = avx512::rope::rotate(span, rotator, size);
                // The rest may begin within a row, and each head can pass for one.
                if !span.bytes.is_multiple_of(Element::Q8_0.bytes(row.len())) {
                    row = &mut row[..rotator.rope.head];
                }
            }
            if rope::suits(rotator) {
                rope::rotate(span, rotator, row, stores);
            } else {
                Portable.rotate(span, rotator, row, stores);
            }
        }
    }
}

/// Rows that are no whole groups are rare, and left to the portable code.
impl Bands for Avx2 {
    unsafe fn widen(self, band: &mut [f32], from: Stream) {
        // SAFETY: `self` proves the features, and the caller's guarantees are passed on.
        unsafe {
            if band.len().is_multiple_of(Q8_VALUES) {
                with_group!(from.tile.element, G => groups::widen::<G>(band, from));
            } else {
                Portable.widen(band, from);
            }
        }
    }

    unsafe fn narrow(self, to: Tile, band: &[f32]) {
        // SAFETY: `self` proves the features, and the caller's guarantees are passed on.
        unsafe {
            if band.len().is_multiple_of(Q8_VALUES) {
                groups::narrow(to, band);
            } else {
                Portable.narrow(to, band);
            }
        }
    }

    unsafe fn compare(self, band: &[f32], anchor: Stream, rows: &mut [f32], columns: &mut [f32]) {
        // SAFETY: `self` proves the features, and the caller's guarantees are passed on.
        unsafe {
            if self.has_avx512 && anchor.tile.element == Element::Q8_0 {
                avx512::distance::compare(band, anchor, rows, columns);
            } else if anchor.values.is_multiple_of(Q8_VALUES) {
                let element = anchor.tile.element;
                with_group!(element, G => distance::compare::<G>(band, anchor, rows, columns));
            } else {
                Portable.compare(band, anchor, rows, columns);
            }
        }
    }

    unsafe fn add(self, band: &mut [f32], term: Stream, factors: Factors) {
        // SAFETY: `self` proves the features, and the caller's guarantees are passed on.
        unsafe {
            if self.has_avx512 && term.tile.element == Element::Q8_0 {
                avx512::blend::add(band, term, factors);
            } else if term.values.is_multiple_of(Q8_VALUES) {
                with_group!(term.tile.element, G => blend::add::<G>(band, term, factors));
            } else {
                Portable.add(band, term, factors);
            }
        }
    }
}
