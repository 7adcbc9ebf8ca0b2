//! Checks whether the rows that another build of llama.cpp has stored are those that this one computes.
//!
//! The sample is the last few rows of the longest stored text, since a difference in RoPE, in a window
//! or in a state grows with the position. They are computed three times behind the stored context: as
//! one batch, to compare; token by token and behind rows that are rounded otherwise, which shows this
//! process's noise; and behind a wrong context, which shows whether agreeing means anything here.

use std::ops::Range;

use kvkeep_engine::folder::Doubt;
use kvkeep_engine::kernels::Cell;
use kvkeep_engine::{CheckpointChain, Cursor, KvCache, Prefix, Store, relative_error};

use super::probe::Probe;
use super::sample::{Memory, Sample};
use crate::api::Position;
use crate::process::Process;

const SAMPLE_TOKENS: usize = 8;
/// A prompt's last checkpoint has this many rows behind it.
const MIN_SAMPLE_TOKENS: usize = 4;
/// A shorter context shows too little, and is quickly computed.
const MIN_CONTEXT_TOKENS: usize = 32;
/// The most that the stored rows may be off, as a multiple of the noise.
const NOISE_FACTOR: f64 = 3.0;
/// The noise is taken to be at least what rounding to the rows' type does: to 16 bits, and to 8.
const LEAST_NOISE: f64 = 0.002;
const LEAST_QUANTIZED_NOISE: f64 = 0.005;
/// The least that the control has to be off, as a multiple of what the stored rows are.
const CONTROL_FACTOR: f64 = 4.0;

/// The values of some rows, for each paged plane.
type Planes = Vec<Vec<f32>>;

/// A stored text whose last rows are the sample.
struct Trial<'a> {
    probe: &'a Probe,
    memory: Memory<'a>,
    store: &'a Store,
    /// The KV cache, with payloads as the tiers keep them.
    stored: &'a KvCache,
    text: &'a Prefix,
    rows: Range<usize>,
}

/// How far rows are from those that were computed as one batch.
#[derive(Debug)]
struct Errors {
    stored: f64,
    noise: f64,
    control: f64,
}

/// It empties the probe's sequence.
pub(super) fn check(
    probe: &Probe,
    memory: Memory<'_>,
    process: &Process,
    stored: &KvCache,
    texts: &[Prefix],
) -> Result<(), Doubt> {
    let store = &process.host_store_for(stored, memory.unpaged.map(|unpaged| &unpaged.layout));
    let samples = texts.iter().filter_map(|text| Some((text, sample_of(store, memory, text)?)));
    let (text, rows) = samples.max_by_key(|(_, rows)| rows.start).ok_or(Doubt::NoSample)?;
    let position = rows.start;
    let errors = Trial { probe, memory, store, stored, text, rows }.run();
    probe.clear();
    let Errors { stored: error, noise, control } = errors.ok_or(Doubt::Unreadable)?;
    log::info!(
        "another llama.cpp's rows at token {position} are off by {error:.1e}; this one's noise is \
         {noise:.1e}, and a wrong context gives {control:.1e}"
    );
    let is_quantized = stored.is_lossy()
        || memory.info.planes.iter().any(|plane| plane.element_type.is_quantized());
    let noise = noise.max(if is_quantized { LEAST_QUANTIZED_NOISE } else { LEAST_NOISE });
    (error <= NOISE_FACTOR * noise).then_some(()).ok_or(Doubt::Differs)?;
    (CONTROL_FACTOR * error < control).then_some(()).ok_or(Doubt::Inconclusive)
}

/// A text's last rows that can be computed from what is stored before them.
fn sample_of(store: &Store, memory: Memory<'_>, text: &Prefix) -> Option<Range<usize>> {
    (!memory.info.planes.is_empty()).then_some(())?;
    let start = match memory.unpaged {
        None => text.len().checked_sub(SAMPLE_TOKENS)?,
        Some(_) => {
            let latest = text.len().checked_sub(MIN_SAMPLE_TOKENS)?;
            store.find_checkpoint(text, 1..=latest)?.position
        }
    };
    (start >= MIN_CONTEXT_TOKENS).then(|| start..text.len().min(start + SAMPLE_TOKENS))
}

impl Trial<'_> {
    /// `None` if anything cannot be restored or computed.
    fn run(&self) -> Option<Errors> {
        let Range { start, end } = self.rows;
        let wrong_state = self.wrong_state()?;
        let state = self.stored_state()?;
        let tokens = &self.text.tokens()[..end];
        let cells = self.probe.reserve(self.memory.direct, Position::FIRST, tokens).ok()?;
        self.restore(&cells)?;
        let stored = self.read(&cells[start..])?;

        let computed = self.compute(&state, SAMPLE_TOKENS)?;
        self.round_otherwise(&cells[start - MIN_CONTEXT_TOKENS..start])?;
        let one_by_one = self.compute(&state, 1)?;
        if state.is_empty() {
            // The context's second half gets the rows of its first.
            self.restore(&cells[start.div_ceil(2)..start])?;
        }
        let control = self.compute(&wrong_state, SAMPLE_TOKENS)?;
        let [stored, noise, control] =
            [stored, one_by_one, control].map(|it| worst_error(&it, &computed, self.rows.len()));
        Some(Errors { stored, noise, control })
    }

    /// The checkpoint before the sample, or nothing if the model has none.
    fn stored_state(&self) -> Option<Vec<u8>> {
        let Some(_) = self.memory.unpaged else { return Some(Vec::new()) };
        let found = self.store.find_checkpoint(self.text, self.rows.start..=self.rows.start)?;
        Some(CheckpointChain::split_off(found.read(&mut Vec::new())?)?.0.to_vec())
    }

    /// The same of a text that has just one token before the sample.
    fn wrong_state(&self) -> Option<Vec<u8>> {
        let Self { probe, memory, .. } = *self;
        let Some(_) = memory.unpaged else { return Some(Vec::new()) };
        let before = Position::of_row(self.rows.start - 1);
        let sample = Sample::take(probe, memory, before, probe.words(0, 1)).ok()?;
        probe.clear();
        Some(sample.state)
    }

    /// Fills cells with the text's first rows.
    fn restore(&self, cells: &[Cell]) -> Option<()> {
        let lookup = self.store.look_up(self.text, 0, &mut Cursor::default());
        let lookup = lookup.within(0..cells.len().min(lookup.positions.end));
        (self.store.restore(&lookup, self.text, self.stored, cells) == cells.len()).then_some(())
    }

    /// Flips the last bit of each value or scale in a page's cells. A build may give the same bits for
    /// any batch, and yet quantized weights turn so slight a change into an error of some percent.
    fn round_otherwise(&self, cells: &[Cell]) -> Option<()> {
        let mut page = self.memory.gather(cells).ok()?;
        let mut rest = &mut page[..];
        for plane in &self.memory.info.planes {
            let rows = rest.split_off_mut(..cells.len() * plane.row_bytes)?;
            for unit in rows.chunks_mut(plane.element_type.value_type()?.unit_bytes) {
                unit[0] ^= 1;
            }
        }
        self.memory.cache.scatter(cells, &page, 0).ok()
    }

    /// Goes back to the sample's start with this state, and computes it in batches of this size.
    fn compute(&self, state: &[u8], batch: usize) -> Option<Planes> {
        let Probe { context, seq, .. } = *self.probe;
        if let Some(unpaged) = self.memory.unpaged {
            unpaged.write(seq, state)?;
        }
        context.remove_from(seq, Position::of_row(self.rows.start));
        let mut cells = Vec::new();
        for tokens in self.text.tokens()[self.rows.clone()].chunks(batch) {
            let position = Position::of_row(self.rows.start + cells.len());
            cells.extend(self.probe.compute(position, tokens).ok()?);
        }
        self.read(&cells)
    }

    fn read(&self, cells: &[Cell]) -> Option<Planes> {
        let payload = self.memory.gather(cells).ok()?;
        let planes = self.memory.planes_in(&payload, self.rows.len())?;
        let types = self.memory.info.planes.iter().map(|plane| plane.element_type);
        types.zip(planes).map(|(element_type, rows)| element_type.values(rows)).collect()
    }
}

/// The error of the plane that agrees least. Within a plane the median row counts, since noise may
/// send a token to another expert.
fn worst_error(these: &Planes, computed: &Planes, rows: usize) -> f64 {
    let of_plane = |(these, computed): (&Vec<f32>, &Vec<f32>)| {
        let width = computed.len().div_ceil(rows).max(1);
        let pairs = these.chunks(width).zip(computed.chunks(width));
        let mut errors = Vec::from_iter(pairs.map(|(a, b)| relative_error(a, b).abs()));
        errors.sort_unstable_by(f64::total_cmp);
        errors.get(errors.len() / 2).copied().unwrap_or_default()
    };
    // NaN sorts above every number, and fails every comparison.
    these.iter().zip(computed).map(of_plane).max_by(f64::total_cmp).unwrap_or(f64::NAN)
}
