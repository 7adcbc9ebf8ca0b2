//! Seeded groups of values on which quantizers are likely to disagree.

use std::array;

use fastrand::Rng;
use half::{bf16, f16};
use kvkeep_engine::kernels::Q8_VALUES;

pub type Group = [f32; Q8_VALUES];

/// Groups from all over f32's range. Some are not finite, or will not be in a narrower type.
pub fn awkward() -> Vec<Group> {
    let random = &mut Rng::with_seed(8);
    let mut groups = vec![[0.0; Q8_VALUES], [-0.0; Q8_VALUES], [f32::MAX; Q8_VALUES]];
    for bits in 0..=u16::MAX {
        for most in [f16::from_bits(bits).to_f32(), bf16::from_bits(bits).to_f32()] {
            groups.push(under(random, most, |random| most * (2.0 * random.f32() - 1.0)));
        }
    }
    for _ in 0..8000 {
        let step = 2f32.powi(random.i32(-24..10));
        groups.push(under(random, 127.0 * step, |random| half_way(random) * step));

        let most = f32::from_bits(random.u32(..));
        groups
            .push(under(random, most, |random| nudged(half_way(random) * (most / 127.0), random)));

        // Adding a half and truncating rounds the float below a half up.
        groups.push(under(random, 127.0 * step, |random| nudged(0.5 * step, random)));

        let most = f16::from_bits(random.u16(..)).to_f32();
        groups.push(under(random, most, |random| [0.0, -0.0, most, -most][random.usize(..4)]));

        // These are subnormal as f16, and then as f32 and bf16.
        groups.push(under(random, most, |random| f16::from_bits(random.u16(..) & 0x83FF).to_f32()));
        let most = f32::MIN_POSITIVE * (32.0 + 96.0 * random.f32());
        groups.push(under(random, most, |random| f32::from_bits(random.u32(..) & 0x807F_FFFF)));
    }
    groups
}

/// A group with `most` somewhere among other values.
fn under(random: &mut Rng, most: f32, mut other: impl FnMut(&mut Rng) -> f32) -> Group {
    let mut group = array::from_fn(|_| other(random));
    group[random.usize(..Q8_VALUES)] = most;
    group
}

/// A number half-way between two codes, which each float type holds exactly.
fn half_way(random: &mut Rng) -> f32 {
    random.i32(-127..127) as f32 + 0.5
}

/// The value or one of its neighbours.
fn nudged(value: f32, random: &mut Rng) -> f32 {
    [value.next_down(), value, value.next_up()][random.usize(..3)]
}
