//! Measures the distances between tiles, band by band.

use std::iter::{once, zip};

use super::{BATCH_VALUES, widen};
use crate::kernels::bands::{Bands, Stream, band_rows, streams};
use crate::kernels::scratch::ScratchRow;
use crate::kernels::{Comparison, ROW_SUMS, TakeSums, threads};

/// # Safety
///
/// That of [`crate::kernels::Kernels::distance`].
pub(in crate::kernels) unsafe fn distance(cpu: impl Bands, all: &[Comparison], take: TakeSums) {
    let bytes = |c: &Comparison| c.anchors.len() * c.content.element.bytes(c.rows * c.values);
    // SAFETY: the caller's guarantees are passed on.
    let measure = |index| unsafe { one(cpu, &all[index]) };
    for (one, sums) in zip(all, threads::map(all.len(), all.iter().map(bytes).sum(), measure)) {
        sums.chunks(one.sums()).for_each(&mut *take);
    }
}

unsafe fn one(cpu: impl Bands, comparison: &Comparison) -> Vec<f32> {
    let &Comparison { rows, values, content, ref anchors } = comparison;
    let mut sums = vec![0.0; anchors.len() * comparison.sums()];
    let mut scratch = ScratchRow::new(band_rows(values) * values);
    for first in (0..rows).step_by(band_rows(values)) {
        let end = rows.min(first + band_rows(values));
        let band = &mut scratch.values()[..(end - first) * values];
        let tiles = once(content).chain(anchors.iter().copied());
        let mut streams = streams(tiles, first..end, values);
        // SAFETY: the band's rows lie in each tile.
        unsafe {
            streams.by_ref().take(1).for_each(|content| cpu.widen(band, content));
            for (anchor, sums) in zip(streams, sums.chunks_mut(comparison.sums())) {
                let (by_row, by_column) = sums.split_at_mut(rows);
                cpu.compare(band, anchor, &mut by_row[first..end], by_column);
            }
        }
    }
    sums
}

/// # Safety
///
/// That of [`Bands::compare`].
pub(super) unsafe fn compare(band: &[f32], anchor: Stream, rows: &mut [f32], columns: &mut [f32]) {
    let mut tile = anchor.tile;
    let mut batch = [0.0; BATCH_VALUES];
    for (row, distance) in zip(band.chunks(anchor.values), rows) {
        let mut sums = [0.0; ROW_SUMS];
        for (own, columns) in zip(row.chunks(BATCH_VALUES), columns.chunks_mut(BATCH_VALUES)) {
            let batch = &mut batch[..own.len()];
            // SAFETY: these values lie in the tile.
            tile = unsafe { widen(batch, tile) };
            zip(&mut *batch, own).for_each(|(value, own)| *value = own - *value);
            zip(columns, &*batch).for_each(|(sum, value)| *sum += value * value);
            for values in batch.chunks(ROW_SUMS) {
                zip(&mut sums, values).for_each(|(sum, value)| *sum += value.abs());
            }
        }
        for half in (0..ROW_SUMS.ilog2()).rev().map(|step| 1 << step) {
            (0..half).for_each(|index| sums[index] += sums[index + half]);
        }
        *distance = sums[0];
    }
}
