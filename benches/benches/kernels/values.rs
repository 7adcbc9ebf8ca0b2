//! Random values like a model's, quick to make by the gigabyte.

use bytemuck::bytes_of;
use half::{bf16, f16};
use kvkeep_engine::kernels::{Element, Q8_VALUES, Q8Group};

/// A prime, so that no stride of a cache or a payload leads to the same values.
const PERIOD_GROUPS: usize = 8191;

/// An endless series of values, which repeats after about 260,000.
pub struct Values {
    period: Vec<u8>,
}

impl Values {
    pub fn new(element: Element, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut period = Vec::new();
        for _ in 0..PERIOD_GROUPS {
            // Bell-shaped, and some groups are far larger than others.
            let size = (8.0 * random.f32() - 3.0).exp2();
            let bell = |_| size * (random.f32() + random.f32() + random.f32() - 1.5);
            encode(std::array::from_fn(bell), element, &mut period);
        }
        Self { period }
    }

    pub fn period(&self) -> &[u8] {
        &self.period
    }

    /// Appends some of the series' bytes, less than a period, to `out`.
    pub fn read(&self, offset: usize, bytes: usize, out: &mut Vec<u8>) {
        let rest = &self.period[offset % self.period.len()..];
        let before_end = bytes.min(rest.len());
        out.extend_from_slice(&rest[..before_end]);
        out.extend_from_slice(&self.period[..bytes - before_end]);
    }
}

fn encode(group: [f32; Q8_VALUES], element: Element, out: &mut Vec<u8>) {
    match element {
        Element::F16 => out.extend(bytes_of(&group.map(f16::from_f32))),
        Element::Bf16 => out.extend(bytes_of(&group.map(bf16::from_f32))),
        Element::F32 | Element::Opaque => out.extend(bytes_of(&group)),
        Element::Q8_0 => {
            let scale = group.iter().fold(0.0, |most, value| value.abs().max(most)) / 127.0;
            let codes = group.map(|value| (value / scale).round() as i8);
            out.extend(bytes_of(&Q8Group { scale: f16::from_f32(scale), codes }));
        }
    }
}
