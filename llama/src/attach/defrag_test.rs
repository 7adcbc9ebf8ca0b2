//! Checks that cells can be moved: llama.cpp's own state API must see no difference afterwards.

use kvkeep_engine::KvCache;
use kvkeep_engine::kernels::Cell;

use super::Streams;
use super::probe::{PROBE_START, PROBE_TOKENS, Probe};
use crate::api::{CellTable, Record};
use crate::call_trace::{Purpose, used_cells};
use crate::defrag::Step;

/// The tokens that follow the first ones, if there is room.
const MORE_TOKENS: usize = 6;

/// Whether the paged cells can be moved. It empties the probe's sequence.
pub(super) fn passes(probe: &Probe, table: CellTable, cache: &KvCache, streams: Streams) -> bool {
    probe.clear();
    let mut cells = Vec::new();
    for count in [PROBE_TOKENS, MORE_TOKENS] {
        let start = probe.context.next_position(probe.seq).max(PROBE_START);
        let seen = probe.dry_run(start, &vec![0; count], probe.trace(Purpose::DryRun));
        cells.extend(seen.unwrap_or_default().placed.iter().map(|(_, cell)| *cell));
    }
    probe.context.synchronize();
    cells.sort_unstable();

    let mut original = vec![0; cache.shape(cells.len()).bytes()];
    let has_moved = cache.gather(&cells, &mut original).is_ok() && {
        let outcome = moves_unseen(probe, table, cache, streams, &cells);
        // Attention reads free cells too, so leave nothing strange in them.
        cache.scatter(&cells, &original, 0).is_ok() && outcome.is_some()
    };
    probe.clear();
    has_moved
}

/// Frees the lower half of the probe's cells, and moves the upper half there.
fn moves_unseen(
    probe: &Probe,
    table: CellTable,
    cache: &KvCache,
    streams: Streams,
    cells: &[Cell],
) -> Option<()> {
    let &Probe { context, seq, .. } = probe;
    let stream = cells.first()?.index() / streams.cells;
    let cells_here = Vec::from_iter(cells.iter().map(|cell| cell.0 % streams.cells as u32));
    let ranges = |cells: &[u32]| Vec::from_iter(cells.iter().map(|&cell| cell..cell + 1));
    let (_, used) = used_cells(table)?.into_iter().find(|(found, _)| *found == stream)?;
    cells_here.iter().all(|cell| used.iter().any(|range| range.contains(cell))).then_some(())?;
    let records = table.records(stream, &ranges(&cells_here))?;
    let is_probe = |record: &Record| record.seq == seq && record.position >= PROBE_START;
    (records.len() == cells.len() && records.iter().all(is_probe)).then_some(())?;

    // Rows and records that all differ, so that any mix-up shows.
    let mut pattern = vec![0; cache.shape(cells.len()).bytes()];
    fastrand::Rng::with_seed(3).fill(&mut pattern);
    pattern.iter_mut().for_each(|byte| *byte &= 0x3f);
    cache.scatter(cells, &pattern, 0).ok()?;
    let half = cells.len() / 2;
    let mut upper = records[cells.len() - half..].to_vec();
    for (record, first) in upper.iter_mut().zip((1..).step_by(3)) {
        record.extra.iter_mut().take(table.extra_words()).zip(first..).for_each(|(at, n)| *at = n);
    }
    table.rewrite(stream, &[(seq, PROBE_START..context.next_position(seq))], &upper);
    let targets = &cells_here[..half];
    let sources = &cells_here[cells.len() - half..];
    (half > 0 && table.records(stream, &ranges(sources))? == upper).then_some(())?;
    let before = context.state_of(seq);

    let moves = sources.iter().copied().zip(targets.iter().copied()).collect();
    Step::new(stream, &upper, moves).make(table, cache, streams).ok()?;
    let (_, used) = used_cells(table)?.into_iter().find(|(found, _)| *found == stream)?;
    let is_used = |cell: &u32| used.iter().any(|range| range.contains(cell));
    let has_moved = targets.iter().all(is_used) && !sources.iter().any(is_used);
    (has_moved && !before.is_empty() && context.state_of(seq) == before).then_some(())
}
