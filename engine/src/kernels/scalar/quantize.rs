//! Rounds f32 values to a row's type.

use bytemuck::cast_slice;
use half::{bf16, f16};

use crate::kernels::{Element, Q8_VALUES, Q8Group};

/// Floats round to the nearest, ties to even, and overflow to infinity.
pub(super) fn encode(values: &[f32], element: Element) -> Vec<u8> {
    let each = values.iter().copied();
    match element {
        Element::F16 => cast_slice(&Vec::from_iter(each.map(f16::from_f32))).to_vec(),
        Element::Bf16 => cast_slice(&Vec::from_iter(each.map(bf16::from_f32))).to_vec(),
        Element::F32 => cast_slice(values).to_vec(),
        Element::Q8_0 => {
            cast_slice(&Vec::from_iter(values.as_chunks().0.iter().map(quantize))).to_vec()
        }
        Element::Opaque => unreachable!("an opaque plane is refused before it is converted"),
    }
}

/// The bits of ggml's `quantize_row_q8_0_ref`, wherever C defines them.
///
/// A group with a NaN or an infinity gets [`f16::NAN`] as its scale, so that it cannot pass for
/// good numbers later. Its codes are 0, as are those of a group so small that the scale has no
/// finite inverse.
pub(super) fn quantize(values: &[f32; Q8_VALUES]) -> Q8Group {
    if !values.iter().all(|value| value.is_finite()) {
        return Q8Group { scale: f16::NAN, codes: [0; Q8_VALUES] };
    }
    let scale = values.iter().fold(0.0, |most, value| value.abs().max(most)) / 127.0;
    let inverse = Some(1.0 / scale).filter(|inverse| inverse.is_finite()).unwrap_or(0.0);
    let codes = values.map(|value| (value * inverse).round() as i8);
    Q8Group { scale: f16::from_f32(scale), codes }
}
