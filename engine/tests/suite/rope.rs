//! RoPE offset correction: within a scatter, and in place.

use std::sync::Arc;
use std::thread;

use fastrand::Rng;
use kvkeep_engine::kernels::Kernels;

use super::cache::{Cache, Size, Subject};
use super::model::Model;
use super::planes::Grain;
use super::transfer::{self, Spread, Transfer};
use super::{Memory, cells, pick};

const KINDS: [Subject; 2] = [|planes| planes.keys(), |planes| planes.any()];
const GRAINS: [Grain; 2] = [Grain::Tidy, Grain::Even];

pub fn run<M: Memory>(kernels: &Arc<dyn Kernels>) {
    let rng = &mut Rng::with_seed(0);
    for case in transfer::cases(160, &GRAINS, KINDS) {
        case.check_scatter::<M>(&**kernels, shift(rng));
    }
    for seed in 0..20 {
        let kinds: [Subject; 2] = [|planes| planes.transformed_keys(); 2];
        let case = Transfer::draw(seed, Grain::Tidy, &Size::small(seed), Spread::Any, kinds);
        case.check_scatter::<M>(&**kernels, shift(rng));
    }
    for seed in 0..100 {
        let shift = if seed % 21 == 20 { 0 } else { shift(rng) };
        check_in_place::<M>(&**kernels, seed, &Size::small(seed), &[shift]);
    }
    check_in_place::<M>(&**kernels, 100, &Size::deep(), &[shift(rng)]);
    check_in_place::<M>(&**kernels, 101, &Size::long(), &[shift(rng)]);
    check_in_place::<M>(&**kernels, 102, &Size::large(), &[1, -7, 300, 4096, -50_000, 999_999]);
    // Without keys there is nothing to rotate, and then nothing needs to be even.
    let no_keys: [Subject; 2] = [|planes| planes.copied(); 2];
    for seed in 0..6 {
        let case = Transfer::draw(seed, Grain::Odd, &Size::small(seed), Spread::Any, no_keys);
        case.check_scatter::<M>(&**kernels, shift(rng));
    }
}

pub fn run_huge<M: Memory>(kernels: &Arc<dyn Kernels>) {
    for case in transfer::huge_cases(2, KINDS) {
        case.check_scatter::<M>(&**kernels, -28_930);
    }
    check_in_place::<M>(&**kernels, 0, &Size::huge(), &[28_930]);
    for size in Size::extremes().iter() {
        check_in_place::<M>(&**kernels, 1, size, &[-1]);
    }
}

fn shift(rng: &mut Rng) -> i32 {
    let sizes = [1, rng.i32(2..5000), rng.i32(5000..1_000_000), 1_000_000];
    pick(rng, &sizes) * pick(rng, &[1, -1])
}

/// Each shift is applied to its own share of the cells, by a thread of its own.
fn check_in_place<M: Memory>(kernels: &dyn Kernels, seed: u64, size: &Size, shifts: &[i32]) {
    let rng = &mut Rng::with_seed(!seed);
    let rows = rng.usize(size.rows.clone());
    let cache = Cache::draw(rng, GRAINS[seed as usize % 2], size, rows, KINDS);
    let cells = cells::draw(rng, cache.cells, rows);
    let mut model = Model::random(rng, &cache);
    for plane in cache.given().filter(|plane| plane.rope.is_some()) {
        model.fill(rng, plane, &cells);
    }
    let memory = M::holding(&model.bytes);
    let planes = &cache.given_at(memory.address());
    thread::scope(|scope| {
        for (index, &shift) in shifts.iter().enumerate() {
            let share = &cells[rows * index / shifts.len()..rows * (index + 1) / shifts.len()];
            // SAFETY: a case keeps the trait's rules, and each thread has its own cells.
            scope.spawn(move || unsafe { kernels.rope(planes, share, shift) }.unwrap());
            model.rope(share, shift);
        }
    });
    model.assert_matches(&memory.read(), &format!("rope by {shifts:?}"), &(seed, &cache, &cells));
}
