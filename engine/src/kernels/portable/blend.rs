//! Adds weighted tiles to another, band by band.

use std::iter::zip;

use super::{BATCH_VALUES, widen};
use crate::kernels::bands::{Bands, Stream, band_rows, streams};
use crate::kernels::scratch::ScratchRow;
use crate::kernels::{Blend, Factors, RowTerm, Terms, threads};

/// How many single rows lie between the one that is read and the one that is prefetched.
const ROWS_AHEAD: usize = 8;

/// # Safety
///
/// That of [`crate::kernels::Kernels::blend`].
pub(in crate::kernels) unsafe fn blend(cpu: impl Bands, all: &[Blend]) {
    let bytes = |Blend { rows, values, base, terms, .. }: &Blend| {
        let added = match terms {
            Terms::Tiles(terms) => terms.len() * rows,
            Terms::Rows(terms) => terms.len(),
        };
        (rows + added) * base.element.bytes(*values)
    };
    // SAFETY: the caller's guarantees are passed on, and each task has a target of its own.
    threads::map(all.len(), all.iter().map(bytes).sum(), |index| unsafe { one(cpu, &all[index]) });
}

unsafe fn one(cpu: impl Bands, blend: &Blend) {
    let &Blend { rows, values, base, ref terms, target } = blend;
    let mut scratch = ScratchRow::new(band_rows(values) * values);
    for first in (0..rows).step_by(band_rows(values)) {
        let end = rows.min(first + band_rows(values));
        let band = &mut scratch.values()[..(end - first) * values];
        let (start, then) = (first * values, base.behind(end * values));
        // SAFETY: the band's rows lie in each tile.
        unsafe {
            cpu.widen(band, Stream { tile: base.behind(start), values, ahead: then.address });
            match terms {
                Terms::Tiles(terms) => {
                    let tiles = terms.iter().map(|(tile, _)| tile.behind(start));
                    let then = terms.first().map_or(then, |(tile, _)| tile.behind(end * values));
                    for (term, (_, factors)) in zip(streams(tiles, values, then), terms) {
                        cpu.add(band, term, factors.behind(first));
                    }
                }
                Terms::Rows(terms) => {
                    let from = |row| terms.partition_point(|term| term.row < row);
                    for index in from(first)..from(end) {
                        let RowTerm { row, tile, factor } = terms[index];
                        let ahead = terms.get(index + ROWS_AHEAD).map_or(then, |next| next.tile);
                        let term = Stream { tile, values, ahead: ahead.address };
                        let sums = &mut band[(row - first) * values..][..values];
                        cpu.add(sums, term, Factors::ByRow(&[factor]));
                    }
                }
            }
            cpu.narrow(target.behind(start), band);
        }
    }
}

/// # Safety
///
/// That of [`Bands::add`].
pub(super) unsafe fn add(band: &mut [f32], term: Stream, factors: Factors) {
    let (mut tile, mut batch) = (term.tile, [0.0; BATCH_VALUES]);
    for (row, sums) in band.chunks_mut(term.values).enumerate() {
        for (index, sums) in sums.chunks_mut(BATCH_VALUES).enumerate() {
            let batch = &mut batch[..sums.len()];
            // SAFETY: these values lie in the tile.
            tile = unsafe { widen(batch, tile) };
            let pairs = zip(sums, &*batch);
            match factors {
                Factors::ByRow(all) => pairs.for_each(|(sum, value)| *sum += value * all[row]),
                Factors::ByColumn(all) => zip(pairs, &all[index * BATCH_VALUES..])
                    .for_each(|((sum, value), factor)| *sum += value * factor),
            }
        }
    }
}
