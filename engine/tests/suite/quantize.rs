//! Gather and quantize in one pass, beside planes that are only copied.

use std::sync::Arc;

use kvkeep_engine::kernels::{Codec, Kernels};

use super::Memory;
use super::cache::{Size, Subject};
use super::planes::Grain;
use super::transfer::{self, Spread, Transfer};

const KINDS: [Subject; 2] = [|planes| planes.quantized(), |planes| planes.any()];

pub fn run<M: Memory>(kernels: &Arc<dyn Kernels>) {
    for case in transfer::cases(150, &[Grain::Tidy, Grain::Even], KINDS) {
        case.check_gather::<M>(&**kernels);
        case.check_scan::<M>(&**kernels);
    }
    for seed in 0..24 {
        let kinds: [Subject; 2] = [|planes| planes.transposed(Codec::Q8_0); 2];
        let rows = [40, 64, 136][seed as usize % 3];
        let size = Size { planes: 1..=2, values: 1..=600, rows: rows..=rows };
        Transfer::draw(seed, Grain::Tidy, &size, Spread::Any, kinds).check_gather::<M>(&**kernels);
    }
}

pub fn run_huge<M: Memory>(kernels: &Arc<dyn Kernels>) {
    for case in transfer::huge_cases(1, KINDS) {
        case.check_gather::<M>(&**kernels);
    }
}
