//! A draft head's context as the cache manager sees it.

use std::sync::atomic::{AtomicUsize, Ordering};

use kvkeep_manager::{DraftCells, DraftHost, Error, Original, Result, Streams};

use crate::api::{Context, EMBEDDED, Entry, Position, SeqId};
use crate::call_trace::{CallTrace, KnownTensors, Purpose};
use crate::locate::{Split, locate};
use crate::logging::contain;
use crate::reserve::Direct;

pub struct Head {
    context: Context,
    layers: Vec<Layer>,
    /// The one that the host has chosen.
    layer: AtomicUsize,
}

/// What the graphs of one draft layer write.
pub struct Layer {
    pub known: KnownTensors,
    /// For each of the known caches, its number among the head's parts, and its streams.
    pub parts: Vec<(usize, Streams)>,
    /// The number of the part that is a window.
    pub window: Option<usize>,
    /// It has this if it has one part, in which a direct reservation may take the place of a dry run.
    pub direct: Option<Direct>,
}

impl Head {
    pub fn new(context: Context, layers: Vec<Layer>) -> Self {
        Self { context, layers, layer: AtomicUsize::new(0) }
    }

    pub fn choose_layer(&self, layer: usize) {
        self.layer.store(layer, Ordering::Relaxed);
    }

    fn layer(&self) -> Option<&Layer> {
        self.layers.get(self.layer.load(Ordering::Relaxed))
    }

    /// The first entry is left to a dry run, which carries out what is pending.
    fn reserve_directly(&self, direct: Direct, entries: &[Entry]) -> Result<DraftCells> {
        let (first, rest) = entries.split_at(1);
        let mut reserved = self.run(Purpose::DryRun, first, || self.context.decode(first))?;
        let others = direct.reserve(rest)?;
        for cells in reserved.values_mut() {
            cells.extend(&others);
        }
        Ok(reserved)
    }

    fn run(
        &self,
        purpose: Purpose,
        entries: &[Entry],
        call: impl FnOnce() -> i32,
    ) -> Result<DraftCells> {
        let layer = self.layer();
        let known = layer.map(|layer| layer.known).unwrap_or_default();
        let (status, seen) = CallTrace::new(purpose).knowing(known).during(call);
        Error::check_status(status)?;
        Ok(layer.and_then(|layer| contain(|| cells_of(entries, layer, &seen))).unwrap_or_default())
    }
}

fn cells_of(entries: &[Entry], layer: &Layer, seen: &CallTrace) -> DraftCells {
    let mut cells = DraftCells::new();
    for (&(part, streams), placed) in layer.parts.iter().zip(seen.placed_in_each()) {
        // A head beside recurrent layers may split its batches as if it had some. Only tokens tell.
        let has_tokens = entries.iter().all(|entry| entry.token != EMBEDDED);
        let by = |split| locate(entries, placed.clone(), &seen.graph_sizes, streams, split);
        let located = by(Split::InOrder).or_else(|| by(Split::Shares).filter(|_| has_tokens));
        cells.extend(located.into_iter().flatten().map(|(seq, cells)| ((part, seq), cells)));
    }
    cells
}

impl DraftHost for Head {
    fn micro_batch(&self) -> usize {
        self.context.micro_batch_size()
    }

    fn decode(&self, entries: &[Entry], original: Option<Original<'_>>) -> Result<DraftCells> {
        let call = || original.map_or_else(|| self.context.decode(entries), |decode| decode());
        self.run(Purpose::Observe, entries, call)
    }

    fn reserve(&self, entries: &[Entry]) -> Result<DraftCells> {
        let is_text = entries.windows(2).all(|two| two[0].position.next() == two[1].position);
        if let Some(direct) = self.layer().and_then(|layer| layer.direct).filter(|_| is_text) {
            return self.reserve_directly(direct, entries);
        }
        let mut reserved = self.run(Purpose::DryRun, entries, || self.context.decode(entries))?;
        // A window that wraps may give each layer's pass other cells, and those of the last one count.
        let passes = self.layers.iter().take(self.layer.load(Ordering::Relaxed).saturating_add(1));
        let mut windows = passes.rev().filter_map(|layer| layer.window);
        let seq = entries[0].seq;
        if let Some(cells) = windows.next().and_then(|part| reserved.get(&(part, seq))).cloned() {
            reserved.extend(windows.map(|part| ((part, seq), cells.clone())));
        }
        Ok(reserved)
    }

    fn remove_from(&self, seq: SeqId, position: Position) {
        self.context.remove_from(seq, position);
    }

    fn synchronize(&self) {
        self.context.synchronize();
    }
}
