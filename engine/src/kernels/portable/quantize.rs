//! Rounds f32 values to a row's type, in loops that a compiler can vectorize.

use std::iter::zip;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::kernels::{Element, Q8_VALUES, Q8Group};

/// Fills `bytes`, which lie at an even address, from `values`.
pub(super) fn encode(bytes: &mut [u8], values: &[f32], element: Element) {
    match element {
        Element::F16 => cast_slice_mut::<u8, f16>(bytes).convert_from_f32_slice(values),
        Element::Bf16 => zip(cast_slice_mut::<u8, u16>(bytes), values)
            .for_each(|(bits, &value)| *bits = bf16_bits(value)),
        Element::F32 => bytes.copy_from_slice(cast_slice(values)),
        Element::Q8_0 => zip(cast_slice_mut(bytes), values.as_chunks().0)
            .for_each(|(group, values)| quantize(group, values)),
        Element::Opaque => unreachable!("an opaque plane is refused before it is converted"),
    }
}

/// Rounds to the nearest, ties to even. A NaN is cut off, lest it carry into the sign. That leaves
/// a NaN, as it is either quiet or came from a bf16.
fn bf16_bits(value: f32) -> u16 {
    let bits = value.to_bits();
    let bias = if value.is_nan() { 0 } else { 0x7fff + (bits >> 16 & 1) };
    // The signed shift tells the compiler that a saturating pack will do.
    ((bits + bias).cast_signed() >> 16) as u16
}

fn quantize(group: &mut Q8Group, values: &[f32; Q8_VALUES]) {
    // Magnitudes are ordered like their bits, with infinity and NaN last.
    let bits = values.iter().fold(0, |most, value| value.abs().to_bits().cast_signed().max(most));
    let largest = f32::from_bits(bits.cast_unsigned());
    let scale = largest / 127.0;
    let inverse = 1.0 / scale;
    group.scale = if largest.is_finite() { f16::from_f32(scale) } else { f16::NAN };
    if largest.is_finite() && inverse.is_finite() {
        zip(&mut group.codes, values).for_each(|(code, value)| *code = round(value * inverse));
    } else {
        group.codes = [0; Q8_VALUES];
    }
}

/// Rounds a value below 127.5 to the nearest, ties away from zero.
///
/// A tie's last bit is clear, so setting it moves ties outwards, and nothing else past one. Adding
/// 1.5 * 2^23 then rounds to an integer, and leaves it in the lowest bits.
fn round(value: f32) -> i8 {
    (f32::from_bits(value.to_bits() | 1) + 12_582_912.0).to_bits() as i8
}
