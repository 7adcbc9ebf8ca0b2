//! How far turned keys may be from recomputed ones, as a relative error.
//!
//! llama.cpp works out its angles in f32, so its own keys drift from the exact ones as the position
//! grows: by up to 1.4e-4 at 7,000 and 1.8e-2 at a million. No turn can agree more closely.

use kvkeep_engine::kernels::Element;

/// The largest relative error of one f32 operation.
const ROUNDOFF: f64 = f32::EPSILON as f64 / 2.0;

/// For a layer of a cache of `element`, whose keys may have been stored as q8_0 on their way.
/// `reach` is the highest position involved.
pub fn of_layer(layer: usize, element: Element, via_q8_0: bool, reach: f64) -> f64 {
    // Keys are rounded three times: at the old position, once turned, and at the new position.
    let rounding = match element {
        Element::F32 => 1e-6,
        Element::F16 => 5e-4,
        Element::Bf16 => 4e-3,
        Element::Q8_0 => 1.2e-2,
        Element::Opaque => panic!("opaque keys cannot turn"),
    };
    let first = rounding + reach * ROUNDOFF / 2.0;
    // Later layers inherit the earlier ones' noise, and that of ggml's f16 table for GELU.
    let computed = if layer == 0 { first } else { 2.0 * first + 2e-4 };
    computed.hypot(if via_q8_0 { 7e-3 } else { 0.0 })
}

/// For one pair of the first layer in f32, whose largest angle is `angle`. ggml gets a pair's angle
/// from the one before it with a rounded factor, so each pair adds two roundings.
pub fn of_pair(pair: usize, angle: f64) -> f64 {
    let others = 8.0;
    (others + (2.0 * pair as f64 + others) * angle) * ROUNDOFF
}
