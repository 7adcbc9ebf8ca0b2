//! Puts a plane's rows in their final place, and converts them on the way.

use super::arithmetic::Arithmetic;
use super::moves::{self, Moves};
use super::scratch::ScratchRow;
use super::span::{LINE, Span, Stores};
use super::turning::Turning;
use super::{Element, Plane};

/// What happens to rows on their way.
#[derive(Clone, Copy)]
pub(super) enum Conversion<'a> {
    None,
    /// From floats of this type.
    Quantize(Element),
    /// To floats of this type.
    Dequantize(Element),
    Turn(&'a Turning<'a>),
}

/// One thread's writes for one plane. They are complete when it is dropped.
pub(super) struct Writer<'a, P: Moves> {
    pub processor: P,
    conversion: Conversion<'a>,
    stores: Stores,
    row: ScratchRow,
}

impl<'a, P: Moves + Arithmetic> Writer<'a, P> {
    pub fn new(processor: P, plane: &Plane, conversion: Conversion<'a>, stores: Stores) -> Self {
        let values = if matches!(conversion, Conversion::Turn(_)) { plane.values() } else { 0 };
        Self { processor, conversion, stores, row: ScratchRow::new(values) }
    }

    /// # Safety
    ///
    /// The span is as the conversion's method of [`Arithmetic`] asks, and nobody touches its target
    /// while the writer lives.
    #[inline]
    pub unsafe fn write(&mut self, span: Span) {
        let Self { processor, stores, .. } = *self;
        // SAFETY: the caller's guarantees are passed on, and `drop` has the fence.
        unsafe {
            match self.conversion {
                Conversion::None => self.copy(span),
                Conversion::Quantize(from) => processor.quantize(span, from),
                Conversion::Dequantize(to) => processor.dequantize(span, to, stores),
                Conversion::Turn(how) => processor.turn(span, how, self.row.values(), stores),
            }
        }
    }

    /// Writes bytes that need no conversion, or have had it.
    ///
    /// # Safety
    ///
    /// The span is valid, and nobody touches its target while the writer lives.
    #[inline]
    pub unsafe fn copy(&self, span: Span) {
        // SAFETY: the caller's guarantees are passed on, and `drop` has the fence.
        unsafe {
            if self.stores == Stores::Streaming && span.bytes >= LINE {
                self.processor.stream(span);
            } else {
                moves::copy(span.to, span.from, span.bytes);
            }
        }
    }
}

impl<P: Moves> Drop for Writer<'_, P> {
    fn drop(&mut self) {
        self.processor.fence();
    }
}
