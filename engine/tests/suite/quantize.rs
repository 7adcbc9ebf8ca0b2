//! Gather and quantize in one pass, beside planes that are only copied.

use kvkeep_engine::kernels::Kernels;

use super::Memory;
use super::cache::{Size, Subject};
use super::planes::Grain;
use super::transfer::{self, Spread, Transfer};

const KINDS: [Subject; 2] = [|planes| planes.quantized(), |planes| planes.any()];

pub fn run<M: Memory>(kernels: &dyn Kernels) {
    for case in transfer::cases(150, &[Grain::Tidy, Grain::Even], KINDS) {
        case.check_gather::<M>(kernels);
    }
}

pub fn run_huge<M: Memory>(kernels: &dyn Kernels) {
    Transfer::draw(0, Grain::Tidy, &Size::huge(), Spread::In(1), KINDS).check_gather::<M>(kernels);
}
