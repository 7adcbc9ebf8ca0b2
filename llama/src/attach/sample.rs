//! A short prompt that a probe has computed, and saved as a manager would.

use kvkeep_engine::kernels::Cell;
use kvkeep_engine::{Fingerprint, KvCache, Token};

use super::probe::Probe;
use super::{Error, GraphInfo};
use crate::api::{Position, Positions};
use crate::reserve::Direct;
use crate::unpaged::Unpaged;

/// Where a fingerprint's prompt begins, so that another RoPE shows in it. Part of the format.
const FINGERPRINT_START: usize = 1000;

/// A context's memory, as a manager is going to reach it.
#[derive(Clone, Copy)]
pub(super) struct Memory<'a> {
    pub info: &'a GraphInfo,
    /// Its payloads are native.
    pub cache: &'a KvCache,
    pub unpaged: Option<&'a Unpaged>,
    pub direct: Option<Direct>,
}

impl Memory<'_> {
    /// The payload of some cells' paged rows.
    pub fn gather(self, cells: &[Cell]) -> Result<Vec<u8>, Error> {
        let mut rows = vec![0; self.cache.shape(cells.len()).bytes()];
        if !rows.is_empty() {
            let gathered = self.cache.gather(cells, &mut rows);
            gathered.map_err(|error| format!("the self-test cannot save rows: {error}"))?;
        }
        Ok(rows)
    }

    /// Cuts the payload of one page, which has all rows of a plane side by side, into its planes.
    pub fn planes_in(self, mut page: &[u8], rows: usize) -> Option<Vec<&[u8]>> {
        self.info.planes.iter().map(|plane| page.split_off(..rows * plane.row_bytes)).collect()
    }
}

pub(super) struct Sample {
    pub start: Position,
    pub tokens: Vec<Token>,
    /// The payload of its paged rows.
    pub rows: Vec<u8>,
    /// Its checkpoint's state, or nothing.
    pub state: Vec<u8>,
}

impl Sample {
    /// Computes tokens in the probe's sequence, which is then left with just those.
    pub fn take(
        probe: &Probe,
        memory: Memory<'_>,
        start: Position,
        tokens: Vec<Token>,
    ) -> Result<Self, Error> {
        let cells = probe.compute(start, &tokens)?;
        Self::of(probe, memory, start, tokens, &cells)
    }

    /// Saves tokens that the probe's sequence has just computed into these cells.
    pub fn of(
        probe: &Probe,
        memory: Memory<'_>,
        start: Position,
        tokens: Vec<Token>,
        cells: &[Cell],
    ) -> Result<Self, Error> {
        if probe.context.window_tokens().is_some() && start > Position::FIRST {
            probe.context.remove(probe.seq, Positions(0, start.0));
        }
        let rows = memory.gather(cells)?;
        let mut state = Vec::new();
        if let Some(unpaged) = memory.unpaged {
            let read = unpaged.read_as_it_is(probe.seq, &mut state);
            read.ok_or("the self-test cannot save a checkpoint")?;
        }
        Ok(Self { start, tokens, rows, state })
    }
}

/// What this context makes of a fixed prompt. It empties the probe's sequence.
pub(super) fn fingerprint(probe: &Probe, memory: Memory<'_>) -> Result<Fingerprint, Error> {
    if memory.info.is_opaque {
        return fingerprint_of_whole(probe);
    }
    let count = Fingerprint::TOKENS;
    let start = FINGERPRINT_START.min(probe.context.trained_positions().saturating_sub(count));
    probe.clear();
    let sample = Sample::take(probe, memory, Position::of_row(start), probe.prompt(0, count))?;
    probe.clear();
    if memory.unpaged.is_some_and(|unpaged| !unpaged.layout.format.is_finite(&sample.state)) {
        return Err("its state is not finite behind a short prompt".into());
    }
    Ok(read_fingerprint(&sample, memory).ok_or("the rows of its KV cache cannot be read")?)
}

fn fingerprint_of_whole(probe: &Probe) -> Result<Fingerprint, Error> {
    probe.clear();
    probe.compute(Position::FIRST, &probe.prompt(0, Fingerprint::TOKENS))?;
    let mut state = Vec::new();
    let contents = Unpaged::read_whole(probe.context, probe.seq, &mut state);
    probe.clear();
    let contents = contents.ok_or("its state is not finite behind a short prompt")?;
    let mut fingerprint = Fingerprint::default();
    if contents.iter().any(|(element_type, _)| element_type.is_coarse()) {
        fingerprint.allow_for_coarse_rows();
    }
    let values = contents.into_iter().map(|(element_type, at)| element_type.values(&state[at]));
    let values = values.collect::<Option<Vec<_>>>().ok_or("its state cannot be read")?;
    fingerprint.add_state(&values.concat());
    Ok(fingerprint)
}

fn read_fingerprint(sample: &Sample, memory: Memory<'_>) -> Option<Fingerprint> {
    let Memory { info, unpaged, .. } = memory;
    let paged = memory.planes_in(&sample.rows, sample.tokens.len())?;
    let (window, recurrent) = match unpaged.and_then(|unpaged| unpaged.window.as_ref()) {
        Some(window) => window.contents(&sample.state)?,
        None => (Vec::new(), &sample.state[..]),
    };

    let mut fingerprint = Fingerprint::default();
    for (planes, rows) in [(&info.planes, paged), (&info.window, window)] {
        let planes = Vec::from_iter(planes.iter().zip(rows));
        for side in planes.chunk_by(|(a, _), (b, _)| a.side == b.side) {
            let spread = [0, side.len() / 2, side.len() - 1].map(|layer| side[layer]);
            let values = spread.map(|(plane, rows)| plane.element_type.values(rows));
            fingerprint.add_planes(&values.into_iter().collect::<Option<Vec<_>>>()?);
        }
    }
    if !info.recurrent.is_empty() {
        fingerprint.add_state(&bytemuck::pod_collect_to_vec(recurrent));
    }
    if info.all_planes().any(|plane| plane.element_type.is_coarse()) {
        fingerprint.allow_for_coarse_rows();
    }
    Some(fingerprint)
}
