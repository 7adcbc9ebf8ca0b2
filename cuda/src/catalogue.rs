//! The kernels in the fatbins, and which of them a plane needs.

use std::collections::BTreeMap;
use std::ffi::CStr;

use kvkeep_engine::kernels::{Codec, Element, Layout, Plane};

use crate::driver::{Current, Fatbin, Function, Module, Result};
use crate::staging::Staging;
use crate::tables::ALIGNMENT;

/// The threads in a block of any kernel.
pub(crate) const THREADS: u32 = 256;

/// A kernel's name.
pub(crate) type Kernel = &'static CStr;

pub(crate) const DEFRAG: Kernel = c"defrag";
pub(crate) const DEFRAG_OCTETS: Kernel = c"defrag_octets";
pub(crate) const DISTANCE: Kernel = c"distance";
pub(crate) const BLEND: Kernel = c"blend";

macro_rules! fatbin {
    ($name:literal) => {
        &Fatbin(*include_bytes!(concat!("../kernels/", $name, ".fatbin")))
    };
}

static FATBINS: [(&Fatbin, &[Kernel]); 7] = [
    (
        fatbin!("paged_copy"),
        &[
            c"paged_gather",
            c"paged_scatter",
            c"paged_gather_transposed",
            c"paged_scatter_transposed",
        ],
    ),
    (fatbin!("quantize"), &[c"quantize", c"quantize_in_bands"]),
    (fatbin!("dequantize"), &[c"dequantize"]),
    (fatbin!("defrag"), &[DEFRAG, DEFRAG_OCTETS]),
    (fatbin!("distance"), &[DISTANCE]),
    (fatbin!("blend"), &[BLEND]),
    (
        fatbin!("rope"),
        &[
            c"rope_f16",
            c"rope_bf16",
            c"rope_f32",
            c"rope_q8_0",
            c"rope_q8_0_to_f16",
            c"rope_q8_0_to_bf16",
            c"rope_q8_0_to_f32",
        ],
    ),
];

/// All kernels, loaded into one context.
pub(crate) struct Catalogue(BTreeMap<Kernel, Function>);

/// What a call needs to launch kernels.
pub(crate) struct Launcher<'a> {
    pub current: Current<'a>,
    pub catalogue: &'a Catalogue,
    pub staging: &'a Staging,
}

impl Catalogue {
    /// Loads them all now: loading one later would wait for the host's work on the GPU.
    pub fn load(current: &Current) -> Result<Self> {
        let mut functions = BTreeMap::new();
        for (fatbin, kernels) in FATBINS {
            let module = Module::load(current, fatbin)?;
            for &kernel in kernels {
                functions.insert(kernel, module.function(current, kernel)?);
            }
        }
        Ok(Self(functions))
    }

    pub fn function(&self, kernel: Kernel) -> &Function {
        &self.0[kernel]
    }
}

pub(crate) fn for_gather(plane: &Plane) -> Kernel {
    match (plane.codec, plane.layout) {
        (Codec::Q8_0, Layout::Rows) if plane.address.is_multiple_of(ALIGNMENT) => c"quantize",
        (Codec::Q8_0, _) => c"quantize_in_bands",
        (Codec::Native, Layout::Rows) => c"paged_gather",
        (Codec::Native, Layout::Transposed { .. }) => c"paged_gather_transposed",
    }
}

pub(crate) fn for_scatter(plane: &Plane, shift: i32) -> Kernel {
    let rotates = plane.rope_for(shift).is_some();
    match (rotates, plane.codec, plane.element) {
        (true, Codec::Native, Element::F16) => c"rope_f16",
        (true, Codec::Native, Element::Bf16) => c"rope_bf16",
        (true, Codec::Native, Element::F32) => c"rope_f32",
        (true, Codec::Native, _) => c"rope_q8_0",
        (true, Codec::Q8_0, Element::F16) => c"rope_q8_0_to_f16",
        (true, Codec::Q8_0, Element::Bf16) => c"rope_q8_0_to_bf16",
        (true, Codec::Q8_0, _) => c"rope_q8_0_to_f32",
        (false, Codec::Q8_0, _) => c"dequantize",
        (false, Codec::Native, _) if plane.layout == Layout::Rows => c"paged_scatter",
        (false, Codec::Native, _) => c"paged_scatter_transposed",
    }
}
