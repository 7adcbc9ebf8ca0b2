//! Widens values to f32, in loops that a compiler can vectorize.

use std::iter::zip;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::kernels::{Element, Q8_VALUES, Q8Group};

/// Fills `values` from `bytes`, which lie at an even address and are on their way to `target`.
pub(super) fn decode(values: &mut [f32], bytes: &[u8], element: Element, target: Element) {
    match element {
        Element::F16 => cast_slice::<u8, f16>(bytes).convert_to_f32_slice(values),
        Element::Bf16 => zip(values, cast_slice::<u8, u16>(bytes))
            .for_each(|(value, &bits)| *value = f32::from_bits(u32::from(bits) << 16)),
        Element::F32 => cast_slice_mut(values).copy_from_slice(bytes),
        Element::Q8_0 => zip(values.as_chunks_mut().0, cast_slice(bytes))
            .for_each(|(values, group)| dequantize(values, group, target)),
        Element::Opaque => unreachable!("an opaque plane is refused before it is converted"),
    }
}

fn dequantize(values: &mut [f32; Q8_VALUES], group: &Q8Group, target: Element) {
    let scale = group.scale.to_f32();
    zip(&mut *values, &group.codes).for_each(|(value, &code)| *value = f32::from(code) * scale);
    if target == Element::F16 && may_overflow_f16(group.scale) {
        let limit = f16::MAX.to_f32();
        values.iter_mut().for_each(|value| *value = value.clamp(-limit, limit));
    }
}

/// Whether a scale is finite and yet so large, 512 or more, that a value may need to saturate.
#[inline]
pub(in crate::kernels) fn may_overflow_f16(scale: f16) -> bool {
    const LEAST: u16 = f16::from_f32_const(512.0).to_bits();
    (LEAST..f16::INFINITY.to_bits()).contains(&(scale.to_bits() & 0x7fff))
}
