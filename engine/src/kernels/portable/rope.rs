//! RoPE offset correction: the loop that turns cells in place, and the arithmetic in plain code.

use std::iter::zip;

use crate::kernels::arithmetic::Arithmetic;
use crate::kernels::moves::Moves;
use crate::kernels::runs::runs;
use crate::kernels::span::{Span, Stores};
use crate::kernels::turning::{Factors, Turning};
use crate::kernels::writer::{Conversion, Writer};
use crate::kernels::{Cell, Pairing, Plane, Rope, threads};

/// # Safety
///
/// That of [`crate::kernels::Kernels::rope`], on host memory.
pub(in crate::kernels) unsafe fn in_place(
    processor: impl Moves + Arithmetic,
    planes: &[Plane],
    cells: &[Cell],
    shift: i32,
) {
    let turnings = Turning::of_each(planes, shift, |plane| plane.element);
    let keys = zip(planes, turnings).filter_map(|(plane, turning)| Some((plane, turning?)));
    let keys: Vec<_> = keys.collect();
    let bytes = cells.len() * keys.iter().map(|(plane, _)| plane.row_bytes).sum::<usize>();
    let runs = runs(cells, 0, |_, _| false);

    threads::for_each(keys.len(), bytes, |index| {
        let (plane, turning) = &keys[index];
        let address = |cell: Cell| plane.address + plane.cell_offset(cell);
        // Each line has just been read when it is written, so streaming would save nothing.
        let mut writer = Writer::new(processor, plane, Conversion::Turn(turning), Stores::Cached);
        for run in &runs {
            let start = address(run.cell) as *mut u8;
            let ahead = run.ahead(plane.row_bytes, |row| cells.get(row).copied().map(address));
            let span = Span { to: start, from: start, bytes: run.rows * plane.row_bytes, ahead };
            // SAFETY: keys are never transposed, so a run is contiguous. A plane has one thread.
            unsafe { writer.write(span) };
        }
    });
}

/// Turns one row.
pub(super) fn turn(row: &mut [f32], turning: &Turning) {
    let Turning { rope, factors, .. } = turning;
    for head in row.chunks_exact_mut(rope.head) {
        hadamard(head, rope);
        let values = &mut head[rope.offset..][..factors.cos.len()];
        match rope.pairing {
            Pairing::Adjacent => rotate_adjacent(values, factors),
            Pairing::NeoX => rotate_neox(values, factors),
        }
        hadamard(head, rope);
    }
}

fn rotate_adjacent(values: &mut [f32], Factors { cos, sin }: &Factors) {
    let factors = zip(cos.as_chunks::<2>().0, sin.as_chunks::<2>().0);
    for ([x, y], (cos, sin)) in zip(values.as_chunks_mut().0, factors) {
        (*x, *y) = (*x * cos[0] + *y * sin[0], *y * cos[1] + *x * sin[1]);
    }
}

fn rotate_neox(values: &mut [f32], Factors { cos, sin }: &Factors) {
    let (firsts, seconds) = values.split_at_mut(values.len() / 2);
    for ((x, y), (cos, sin)) in zip(zip(firsts, seconds), zip(cos, sin)) {
        (*x, *y) = (*x * cos + *y * sin, *y * cos - *x * sin);
    }
}

fn hadamard(head: &mut [f32], rope: &Rope) {
    let Some(size) = rope.hadamard else { return };
    // The two nearest stages are written out, as their loops would be shorter than a vector.
    for [a, b, c, d] in head.as_chunks_mut().0 {
        let (sums, differences) = ((*a + *b, *c + *d), (*a - *b, *c - *d));
        (*a, *c) = (sums.0 + sums.1, sums.0 - sums.1);
        (*b, *d) = (differences.0 + differences.1, differences.0 - differences.1);
    }
    let fours = head.as_chunks_mut::<4>().0;
    for distance in (0..(size / 4).ilog2()).map(|stage| 1 << stage) {
        for block in fours.chunks_exact_mut(2 * distance) {
            let (lows, highs) = block.split_at_mut(distance);
            for (low, high) in zip(lows, highs) {
                let (x, y) = (*low, *high);
                *low = std::array::from_fn(|lane| x[lane] + y[lane]);
                *high = std::array::from_fn(|lane| x[lane] - y[lane]);
            }
        }
    }
    let scale = rope.hadamard_scale();
    head.iter_mut().for_each(|value| *value *= scale);
}
