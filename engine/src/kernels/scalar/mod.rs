//! The reference back end: plain code that defines what every other one must compute.

mod blend;
mod defrag;
mod dequantize;
mod distance;
mod paged_copy;
mod quantize;
mod recover;
mod rope;

use std::slice;

use self::dequantize::decode;
use self::paged_copy::{read_cell, write_cell};
use self::quantize::encode;
use super::{
    Blend, Cell, Codec, Comparison, Element, KernelError, Kernels, MovePlan, Part, Plane, TakeSums,
    Tile, Values,
};

/// The reference back end, for host memory on any processor.
#[derive(Clone, Copy, Debug)]
pub struct Scalar;

impl Scalar {
    /// The values of a row, whose type must not be opaque.
    pub fn values(row: &[u8], element: Element) -> Vec<f32> {
        decode(row, element, Element::F32)
    }

    /// A row in another type.
    pub(crate) fn convert(row: &[u8], from: Element, to: Element) -> Vec<u8> {
        encode(&decode(row, from, to), to)
    }

    /// The q8_0 that a row of floats was dequantized from.
    pub(crate) fn recover(row: &[u8], element: Element) -> Vec<u8> {
        recover::recover(row, element)
    }
}

impl Kernels for Scalar {
    fn name(&self) -> &'static str {
        "scalar"
    }

    unsafe fn gather(&self, planes: &[Plane], parts: &[Part]) -> Result<Values, KernelError> {
        let mut values = Values::Finite;
        for plane in planes {
            for (cell, address) in parts.iter().flat_map(|part| part.rows(plane)) {
                // SAFETY: the caller vouches for the plane and the cell.
                let mut row = unsafe { read_cell(plane, cell) };
                if plane.codec == Codec::Q8_0 {
                    row = Self::convert(&row, plane.element, plane.stored_element());
                }
                // SAFETY: the row lies in a live payload, where nobody else uses it.
                unsafe { slice::from_raw_parts_mut(address as *mut u8, row.len()) }
                    .copy_from_slice(&row);
                let scanned = plane.stored_value_type().map(|value_type| value_type.scan(&row));
                values = values.max(scanned.unwrap_or_default());
            }
        }
        Ok(values)
    }

    unsafe fn scatter(
        &self,
        planes: &[Plane],
        parts: &[Part],
        shift: i32,
    ) -> Result<(), KernelError> {
        for plane in planes {
            let rotation = plane.rope_for(shift).map(|rope| (rope, rope.rotations(shift)));
            for (cell, address) in parts.iter().flat_map(|part| part.rows(plane)) {
                // SAFETY: the row lies in a live payload, which nobody writes.
                let mut row =
                    unsafe { slice::from_raw_parts(address as *const u8, plane.stored_bytes()) }
                        .to_vec();
                if plane.codec == Codec::Q8_0 || rotation.is_some() {
                    let mut values = decode(&row, plane.stored_element(), plane.element);
                    if let Some((rope, rotations)) = &rotation {
                        rope::rotate(&mut values, rope, rotations);
                    }
                    row = encode(&values, plane.element);
                }
                // SAFETY: the caller vouches for the plane and the cell.
                unsafe { write_cell(plane, cell, &row) };
            }
        }
        Ok(())
    }

    unsafe fn rope(&self, planes: &[Plane], cells: &[Cell], shift: i32) -> Result<(), KernelError> {
        for plane in planes {
            let Some(rope) = plane.rope_for(shift) else { continue };
            let rotations = rope.rotations(shift);
            for &cell in cells {
                // SAFETY: the caller vouches for the plane and the cell.
                let row = unsafe { read_cell(plane, cell) };
                let mut values = decode(&row, plane.element, plane.element);
                rope::rotate(&mut values, rope, &rotations);
                // SAFETY: as above.
                unsafe { write_cell(plane, cell, &encode(&values, plane.element)) };
            }
        }
        Ok(())
    }

    unsafe fn defrag(&self, planes: &[Plane], plan: &MovePlan) -> Result<(), KernelError> {
        for plane in planes.iter() {
            // SAFETY: the caller's guarantees are passed on.
            unsafe { defrag::defrag(plane, plan.moves()) };
        }
        Ok(())
    }

    unsafe fn distance(
        &self,
        comparisons: &[Comparison],
        take: TakeSums,
    ) -> Result<(), KernelError> {
        for one in comparisons {
            // SAFETY: the caller's guarantees are passed on.
            unsafe { distance::distance(one) }.chunks(one.sums()).for_each(&mut *take);
        }
        Ok(())
    }

    unsafe fn blend(&self, blends: &[Blend]) -> Result<(), KernelError> {
        for one in blends.iter() {
            // SAFETY: the caller's guarantees are passed on.
            unsafe { blend::blend(one) };
        }
        Ok(())
    }
}

/// # Safety
///
/// The tile has this many values, which nobody writes meanwhile.
unsafe fn read_tile(Tile { address, element }: Tile, values: usize) -> Vec<f32> {
    // SAFETY: the caller guarantees it.
    let bytes = unsafe { slice::from_raw_parts(address as *const u8, element.bytes(values)) };
    decode(bytes, element, Element::F32)
}
