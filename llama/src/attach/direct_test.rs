//! Checks that a direct reservation, which rests on llama.cpp's private methods, does just what a dry run does.

use kvkeep_engine::Token;
use kvkeep_manager::Streams;

use super::probe::{PROBE_START, Probe};
use crate::api::CellTable;
use crate::reserve::{Direct, Request};
use crate::unpaged::Unpaged;

/// They differ, since newer versions keep a cell's token. Every vocabulary has them.
pub const TOKENS: &[Token] = &[1, 0, 2, 0, 1];

/// `None` unless both ways give the same cells, and with the same checkpoint the same state. It
/// empties the probe's sequence.
pub(super) fn prove(
    probe: &Probe,
    table: CellTable,
    streams: Streams,
    unpaged: Option<&Unpaged>,
    tokens: &[Token],
) -> Option<Direct> {
    let &Probe { context, seq, known, .. } = probe;
    let entries = &probe.entries(PROBE_START, tokens);
    let direct = Direct { context, table, streams };
    let mut checkpoint = Vec::new();

    probe.clear();
    let cells = Request { context, entries, known }.dry_run().ok()?;
    unpaged.map_or(Some(()), |it| it.read(seq, &mut checkpoint))?;
    let state = context.state_of(seq);

    probe.clear();
    let is_same = direct.reserve(entries).is_ok_and(|reserved| reserved == cells)
        && unpaged.is_none_or(|it| it.write(seq, &checkpoint).is_some())
        && context.state_of(seq) == state;
    probe.clear();
    is_same.then_some(direct)
}
