//! Widens a row to f32, which is exact.

use bytemuck::{Pod, pod_read_unaligned};
use half::{bf16, f16};

use crate::kernels::{Element, Q8_VALUES, Q8Group};

/// The values of a row that is on its way to the type `target`.
pub(super) fn decode(row: &[u8], element: Element, target: Element) -> Vec<f32> {
    match element {
        Element::F16 => units(row).map(f16::to_f32).collect(),
        Element::Bf16 => units(row).map(bf16::to_f32).collect(),
        Element::F32 => units(row).collect(),
        Element::Q8_0 => units(row).flat_map(|group| dequantize(group, target)).collect(),
        Element::Opaque => unreachable!("an opaque plane is refused before it is converted"),
    }
}

/// The values of ggml's `dequantize_row_q8_0`.
///
/// A scale is rounded, so the largest f16 would come back as infinity. On the way to f16, finite
/// values therefore stop at that largest one.
pub(super) fn dequantize(group: Q8Group, target: Element) -> [f32; Q8_VALUES] {
    let saturates = target == Element::F16 && group.scale.is_finite();
    let limit = if saturates { f16::MAX.to_f32() } else { f32::INFINITY };
    group.codes.map(|code| (f32::from(code) * group.scale.to_f32()).clamp(-limit, limit))
}

fn units<T: Pod>(row: &[u8]) -> impl Iterator<Item = T> {
    row.chunks_exact(size_of::<T>()).map(pod_read_unaligned)
}
