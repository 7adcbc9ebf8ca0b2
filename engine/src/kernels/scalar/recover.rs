//! Finds the q8_0 that a row was dequantized from.
//!
//! Quantizing the row again gives each group its old scale: its largest value has only been rounded
//! towards 127 times that. But codes are worked out before a scale is rounded to f16, which makes
//! a difference where that is denormal. So they are taken from the rounded scale here.

use bytemuck::cast_slice;

use super::dequantize::{decode, dequantize};
use super::quantize::{encode, quantize};
use crate::kernels::{Element, Q8_VALUES, Q8Group};

/// q8_0 that dequantizes to exactly this row. A group that has none is quantized.
pub(super) fn recover(row: &[u8], element: Element) -> Vec<u8> {
    let values = decode(row, element, element);
    let group = |(values, bytes): (&[f32; Q8_VALUES], &[u8])| {
        let quantized = quantize(values);
        let step = quantized.scale.to_f32();
        let codes = values.map(|value| (value / step).round() as i8);
        let recovered = Q8Group { codes, ..quantized };
        let is_exact =
            codes == quantized.codes || encode(&dequantize(recovered, element), element) == bytes;
        if is_exact { recovered } else { quantized }
    };
    let groups = values.as_chunks().0.iter().zip(row.chunks(element.bytes(Q8_VALUES)));
    cast_slice(&Vec::from_iter(groups.map(group))).to_vec()
}
