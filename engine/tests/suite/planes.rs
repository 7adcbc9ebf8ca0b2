//! Draws what single planes hold. [`super::cache`] then finds each its place.

use std::ops::RangeInclusive;
use std::sync::Arc;

use fastrand::Rng;
use kvkeep_engine::kernels::{
    Codec, Element, Layout, MAX_HEAD, Pairing, Plane, Q8_VALUES, Rope, Spectrum,
};

use super::{one_in, pick};

/// The longest row that [`Plane::check`] lets pass.
pub const MAX_ROW_BYTES: usize = 4 << 20;

const FLOATS: [Element; 4] = [Element::F16, Element::F16, Element::Bf16, Element::F32];

/// How well sizes and addresses are aligned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Grain {
    /// As in llama.cpp with a common model, so that back ends take their fast paths.
    Tidy,
    /// As badly as kernels that compute allow.
    Even,
    /// Not at all.
    Odd,
}

/// The source of one case's planes.
pub struct Planes<'a> {
    pub rng: &'a mut Rng,
    pub grain: Grain,
    /// About how many values a row has.
    pub values: RangeInclusive<usize>,
}

impl Planes<'_> {
    /// Rows that are stored as they are, and never rotated.
    pub fn copied(&mut self) -> Plane {
        let float = pick(self.rng, &FLOATS);
        let element = pick(self.rng, &[float, float, Element::Opaque, Element::Q8_0]);
        let unit = match (element, self.grain) {
            (_, Grain::Tidy) => 64,
            (Element::Q8_0, _) => Q8_VALUES,
            (Element::Opaque, Grain::Even) => pick(self.rng, &[2, 4, 16, 18, 68]),
            _ => pick(self.rng, &[1, 1, 2, 4, 8, 32, 34]),
        };
        let plane = self.plane(element, unit);
        self.maybe_transposed(plane)
    }

    /// Floats that are stored as q8_0, and never rotated.
    pub fn quantized(&mut self) -> Plane {
        let unit = if self.grain == Grain::Tidy { pick(self.rng, &[64, 128, 256]) } else { 32 };
        let element = pick(self.rng, &FLOATS);
        let plane = self.plane(element, unit);
        self.maybe_transposed(Plane { codec: Codec::Q8_0, ..plane })
    }

    /// Keys of any type and codec.
    pub fn keys(&mut self) -> Plane {
        let float = pick(self.rng, &FLOATS);
        let native = (float, Codec::Native);
        let quantized = (float, Codec::Q8_0);
        let (element, codec) =
            pick(self.rng, &[native, native, quantized, quantized, (Element::Q8_0, Codec::Native)]);
        let head = loop {
            let head = self.head();
            if head.is_multiple_of(element.unit().1) {
                break head;
            }
        };
        // A stored group of q8_0 may straddle two heads.
        let group = if codec == Codec::Q8_0 { Q8_VALUES } else { 1 };
        let unit = (head..).step_by(head).find(|values| values.is_multiple_of(group)).unwrap();
        let plane = self.plane(element, unit);
        Plane { codec, rope: Some(Arc::new(self.rope(head))), ..plane }
    }

    /// Keys of q8_0 behind a Hadamard transform, in rows of whole quads.
    pub fn transformed_keys(&mut self) -> Plane {
        let head = pick(self.rng, &[64, 128, 128, 256, 512, 1024]);
        let hadamard = Some(pick(self.rng, &[head, head, 32, 64]));
        let rope = Some(Arc::new(Rope { hadamard, ..self.rope(head) }));
        Plane { rope, ..self.plane(Element::Q8_0, head.max(256)) }
    }

    /// Values as llama.cpp has them without flash attention, in rows that are whole quads as q8_0.
    pub fn transposed(&mut self, codec: Codec) -> Plane {
        let element = pick(self.rng, &[Element::F16, Element::Bf16]);
        let layout = Layout::Transposed { element_bytes: 2, stream_cells: 0, stream_bytes: 0 };
        Plane { codec, layout, ..self.plane(element, 256) }
    }

    /// A plane of the first three kinds.
    pub fn any(&mut self) -> Plane {
        pick(self.rng, &[Self::copied, Self::quantized, Self::keys])(self)
    }

    /// The same plane in another layer, which may have another base or no RoPE.
    pub fn next_layer(&mut self, plane: &Plane) -> Plane {
        let rope = plane.rope.as_ref().and_then(|rope| match self.rng.usize(..6) {
            0 => None,
            1 | 2 => {
                let frequencies = self.frequencies(rope.frequencies.len());
                Some(Arc::new(Rope { frequencies, ..Rope::clone(rope) }))
            }
            _ => Some(rope.clone()),
        });
        Plane { rope, ..plane.clone() }
    }

    fn head(&mut self) -> usize {
        match self.rng.usize(..24) {
            0 => MAX_HEAD,
            1..=4 => pick(self.rng, &[512, 576, 576, 1024]),
            5..=13 if self.grain != Grain::Tidy => pick(self.rng, &[2, 7, 32, 36, 40, 100, 160]),
            _ => pick(self.rng, &[64, 64, 80, 96, 128, 128, 128, 128, 192, 256]),
        }
    }

    fn rope(&mut self, head: usize) -> Rope {
        let rng = &mut *self.rng;
        let (offset, pairs) = match rng.usize(..6) {
            0..=2 if self.grain != Grain::Tidy => {
                let pairs = rng.usize(1..=head / 2);
                let offset = rng.usize(..=head - 2 * pairs);
                (pick(rng, &[0, offset, offset, head - 2 * pairs]), pairs)
            }
            // MLA rotates only the end of a head.
            choice if head > 64 && (choice == 0 || head == 576) => (head - 64, 32),
            1 | 3 => (0, pick(rng, &[head / 4, head / 8, 16]).clamp(1, head / 2)),
            _ => (0, head / 2),
        };
        let largest = head.trailing_zeros();
        let hadamard = (largest >= 5 && one_in(rng, 3)).then(|| {
            let any = rng.u32(5..=largest);
            1 << pick(rng, &[any, largest])
        });
        let pairing = pick(rng, &[Pairing::Adjacent, Pairing::NeoX]);
        Rope { head, offset, pairing, frequencies: self.frequencies(pairs), hadamard }
    }

    fn frequencies(&mut self, pairs: usize) -> Vec<f64> {
        let base = 10f32.powf(3.0 + 4.0 * self.rng.f32());
        let scale = pick(self.rng, &[1.0, 1.0, 0.25]);
        Spectrum { pairs, base, scale, factors: &[], yarn: None }.frequencies()
    }

    /// A plane whose rows are made of units of this many values.
    fn plane(&mut self, element: Element, unit: usize) -> Plane {
        let units = self.rng.usize(self.values.clone()).div_ceil(unit);
        let row_bytes = units.min(MAX_ROW_BYTES / element.bytes(unit)) * element.bytes(unit);
        Plane { element, ..Plane::opaque(0, 0, row_bytes, 0, Layout::Rows) }
    }

    fn maybe_transposed(&mut self, plane: Plane) -> Plane {
        let element_bytes = match plane.element {
            Element::Opaque => pick(self.rng, &[1, 2, 4]),
            element => element.unit().0,
        };
        if element_bytes > 4 || !plane.row_bytes.is_multiple_of(element_bytes) || self.rng.bool() {
            return plane;
        }
        let layout = Layout::Transposed { element_bytes, stream_cells: 0, stream_bytes: 0 };
        Plane { layout, ..plane }
    }
}
