//! Dequantize and scatter in one pass, beside planes that are only copied.

use kvkeep_engine::kernels::Kernels;

use super::Memory;
use super::cache::{Size, Subject};
use super::planes::Grain;
use super::transfer::{self, Spread, Transfer};

const KINDS: [Subject; 2] = [|planes| planes.quantized(), |planes| planes.any()];

pub fn run<M: Memory>(kernels: &dyn Kernels) {
    for case in transfer::cases(150, &[Grain::Even, Grain::Tidy], KINDS) {
        case.check_scatter::<M>(kernels, 0);
    }
}

pub fn run_huge<M: Memory>(kernels: &dyn Kernels) {
    let case = Transfer::draw(1, Grain::Tidy, &Size::huge(), Spread::In(1), KINDS);
    case.check_scatter::<M>(kernels, 0);
}
