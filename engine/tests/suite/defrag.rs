//! Defragmentation: each target gets what its source held before any move.

use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use kvkeep_engine::kernels::{Cell, Codec, Kernels, MAX_MOVES, Move, MovePlan};

use super::cache::{Cache, Size, Subject};
use super::model::Model;
use super::planes::Grain;
use super::{Memory, cells, pick};

const KINDS: [Subject; 2] = [|planes| planes.copied(), |planes| planes.any()];
const GRAINS: [Grain; 3] = [Grain::Tidy, Grain::Odd, Grain::Even];

#[derive(Clone, Copy, Debug)]
enum Pattern {
    /// No target is a source.
    Disjoint,
    /// The same in runs, which lie anywhere on both sides.
    Runs,
    /// Cells close ranks, as a defragmenter has them do.
    Compaction,
    /// A run moves by this many cells, which makes as many chains.
    Slide(isize),
    /// Cycles of this length.
    Cycles(usize),
    /// One cycle through all cells.
    Ring,
    /// A run's cells change places with those of the next run.
    SwappedRuns,
    /// Cycles of any length, and cells that stay.
    Permutation,
    /// Open chains beside cycles.
    Any,
}

pub fn run<M: Memory>(kernels: &Arc<dyn Kernels>) {
    use Pattern::*;
    let rng = &mut Rng::with_seed(0);
    for seed in 0..180 {
        let slide = Slide(rng.isize(-20..=20));
        let cycles = Cycles(rng.usize(2..=9));
        let simple = [Disjoint, Compaction, Slide(1), Slide(-1), slide];
        let cyclic = [Cycles(2), cycles, Ring, SwappedRuns, Permutation, Any];
        let pattern = [&simple[..], &cyclic].concat()[seed as usize % 11];
        check::<M>(&**kernels, seed, &Size::small(seed), pattern);
    }
    let long_chains = Size { planes: 2..=3, values: 1..=64, rows: 2500..=5000 };
    let patterns = [Slide(1), Slide(-1), Slide(3), Slide(-64), Ring, Cycles(1100), Compaction, Any];
    for (seed, pattern) in (200..).zip(patterns) {
        check::<M>(&**kernels, seed, &long_chains, pattern);
    }
    for (seed, pattern) in (300..).zip([Disjoint, Slide(-5), Compaction, Permutation]) {
        check::<M>(&**kernels, seed, &Size::large(), pattern);
    }
    for seed in (500..540).filter(|seed| GRAINS[*seed as usize % 3] == Grain::Tidy) {
        check::<M>(&**kernels, seed, &Size { planes: 1..=3, values: 1..=300, rows: 8..=400 }, Runs);
    }
    check::<M>(&**kernels, 400, &Size::deep(), Ring);
    check::<M>(&**kernels, 401, &Size::long(), Ring);
    check::<M>(&**kernels, 402, &Size::long(), Slide(1));
}

pub fn run_huge<M: Memory>(kernels: &Arc<dyn Kernels>) {
    check::<M>(&**kernels, 0, &Size::huge(), Pattern::Any);
    for size in Size::extremes().iter() {
        check::<M>(&**kernels, 1, size, Pattern::Ring);
    }
    let most_moves = Size { planes: 1..=1, values: 1..=2, rows: MAX_MOVES..=MAX_MOVES };
    check::<M>(&**kernels, 1, &most_moves, Pattern::Cycles(4096));
}

fn check<M: Memory>(kernels: &dyn Kernels, seed: u64, size: &Size, pattern: Pattern) {
    let rng = &mut Rng::with_seed(seed);
    let count = rng.usize(size.rows.clone());
    let room = match pattern {
        Pattern::Disjoint | Pattern::Compaction => 2 * count,
        Pattern::Runs => 4 * count,
        Pattern::Slide(by) => count + by.unsigned_abs(),
        _ => count,
    };
    let transposed: [Subject; 2] = [|planes| planes.transposed(Codec::Native), KINDS[1]];
    let kinds = if matches!(pattern, Pattern::Runs) { transposed } else { KINDS };
    let cache = Cache::draw(rng, GRAINS[seed as usize % 3], size, room, kinds);
    let (sources, targets) = pattern.draw(rng, cache.cells, count);
    let mut moves: Vec<_> =
        sources.iter().zip(&targets).map(|(&from, &to)| Move { from, to }).collect();
    rng.shuffle(&mut moves);
    let plan = MovePlan::new(&moves).unwrap();

    let mut model = Model::random(rng, &cache);
    let memory = M::holding(&model.bytes);
    // SAFETY: a case keeps the trait's rules, and the cache is this function's.
    unsafe { kernels.defrag(&cache.given_at(memory.address()), &plan) }.unwrap();
    for plane in cache.given() {
        model.write(plane, &targets, &model.read(plane, &sources));
    }
    let first_moves =
        Vec::from_iter(plan.moves().iter().take(40).map(|one| (one.from.0, one.to.0)));
    model.assert_matches(&memory.read(), "defrag", &(seed, pattern, count, &cache, first_moves));
}

impl Pattern {
    /// The sources and the targets of `count` moves.
    fn draw(self, rng: &mut Rng, available: usize, count: usize) -> (Vec<Cell>, Vec<Cell>) {
        let run =
            |start: usize| Vec::from_iter((start..start + count).map(|cell| Cell(cell as u32)));
        let mut sources = cells::draw(rng, available, count);
        let mut targets = sources.clone();
        match self {
            Self::Disjoint => {
                sources = cells::draw(rng, available, 2 * count);
                targets = sources.split_off(count);
            }
            Self::Runs => {
                let mut with_gaps = |cells: Range<usize>| {
                    let kept = cells.filter(|cell| cell % 2 == 0 || rng.usize(..20) > 0);
                    Vec::from_iter(kept.take(count).map(|cell| Cell(cell as u32)))
                };
                targets = with_gaps(0..2 * count);
                sources = with_gaps(2 * count..4 * count);
            }
            Self::Compaction => {
                sources.sort_unstable();
                targets = run(0);
            }
            Self::Slide(by) => {
                let low = rng.usize(..=available - count - by.unsigned_abs());
                let start = pick(rng, &[low, low / 32 * 32]) + by.min(0).unsigned_abs();
                sources = run(start);
                targets = run(start.wrapping_add_signed(by));
            }
            Self::Cycles(length) => {
                for cycle in targets.chunks_mut(length) {
                    cycle.rotate_left(1);
                }
            }
            Self::Ring => targets.rotate_right(count.min(1)),
            Self::SwappedRuns => targets[..count / 2 * 2].rotate_left(count / 2),
            Self::Permutation => rng.shuffle(&mut targets),
            Self::Any => {
                targets = cells::draw(rng, available, count);
                rng.shuffle(&mut targets[count / 2..]);
            }
        }
        (sources, targets)
    }
}
