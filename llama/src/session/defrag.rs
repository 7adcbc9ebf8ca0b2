//! A pass of defragmentation: when it starts, its steps, and the tracker's part in them.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::{Duration, Instant};

use kvkeep_engine::kernels::Move;

use super::Session;
use super::tracker::Tracker;
use crate::api::{CellTable, Entry, SeqId};
use crate::attach::Attachment;
use crate::defrag::{Occupancy, Step};

/// The most that one step moves, which bounds the pause before a decode. ggml's tensor calls take
/// the rows through the host's memory.
const STEP_CELLS: usize = 2048;
const STEP_BYTES: usize = 256 << 20;
const STEP_BYTES_THROUGH_GGML: usize = 32 << 20;

const NOT_UNDERSTOOD: &str = "llama.cpp's table of cells is not as expected";

/// The passes that are under way, by stream.
#[derive(Default)]
pub(super) struct Passes {
    open: BTreeMap<usize, Pass>,
    has_failed: bool,
}

struct Pass {
    attended_before: usize,
    cells: usize,
    steps: usize,
    time: Duration,
}

/// What a look at the cells is for.
#[derive(Clone, Copy)]
pub struct Occasion<'a> {
    /// A pass starts if a greater share of a stream's span is holes.
    pub threshold: f64,
    /// What is about to be decoded, and fills holes by itself.
    pub incoming: &'a [Entry],
    /// The sequences that must stay where they are.
    pub held: &'a BTreeSet<SeqId>,
}

impl Session {
    /// Makes one step, if cells were freed since the last look and a pass is due or under way.
    pub fn defragment_if_due(&mut self, occasion: Occasion<'_>) -> Result<usize, String> {
        let is_due = occasion.threshold >= 0.0 && self.shared.tracker.lock().may_have_new_holes;
        if is_due { self.defragment_step(occasion) } else { Ok(0) }
    }

    /// Returns how many cells one step has moved. An error says why this context must not be cached.
    pub fn defragment_step(&mut self, occasion: Occasion<'_>) -> Result<usize, String> {
        let attachment = &self.shared.attachment;
        let Some(table) = attachment.table.filter(|_| !self.passes.has_failed) else {
            return Ok(0);
        };
        // The saver reads cells only under this lock.
        let mut tracker = self.shared.tracker.lock();
        if tracker.closed || tracker.sequences.values().any(|s| s.moving) || table.has_shift() {
            return Ok(0);
        }
        // A debt may give cells back at any time, and holds the others only for now.
        tracker.may_have_new_holes = !occasion.held.is_empty();
        let mut open = mem::take(&mut self.passes.open);
        let mut moved = 0;
        for (stream, used) in table.used().ok_or(NOT_UNDERSTOOD)? {
            let occupancy = Occupancy { stream, used, size: attachment.streams.cells };
            let is_due = open.contains_key(&stream) || occupancy.exceeds(occasion.threshold);
            if !is_due || !occupancy.can_gain(0) {
                continue;
            }
            let mut pass = open.remove(&stream).unwrap_or_else(|| Pass::of(&occupancy));
            if moved > 0 {
                // It is this stream's turn at the next step.
                tracker.may_have_new_holes = true;
                self.passes.open.extend((pass.steps > 0).then_some((stream, pass)));
                continue;
            }
            let stream = Stream { attachment, table, occupancy };
            match stream.step(&mut tracker, occasion, &mut pass)? {
                Progress::None => pass.log(Some(&stream.occupancy)),
                Progress::Some(cells) => {
                    (moved, tracker.may_have_new_holes) = (cells, true);
                    self.passes.open.insert(stream.occupancy.stream, pass);
                }
                Progress::All(cells, after) => {
                    moved = cells;
                    pass.log(Some(&after));
                }
                Progress::Failed => {
                    self.passes.has_failed = true;
                    break;
                }
            }
        }
        // The host has freed what these were still to move.
        open.values().for_each(|pass| pass.log(None));
        Ok(moved)
    }
}

/// A stream that is due.
struct Stream<'a> {
    attachment: &'a Attachment,
    table: CellTable,
    occupancy: Occupancy,
}

/// How many of the stranded cells a step has moved.
enum Progress {
    None,
    Some(usize),
    All(usize, Occupancy),
    Failed,
}

impl Stream<'_> {
    fn step(
        &self,
        tracker: &mut Tracker,
        Occasion { incoming, held, .. }: Occasion<'_>,
        pass: &mut Pass,
    ) -> Result<Progress, &'static str> {
        let Self { attachment, table, occupancy } = self;
        let Attachment { cache, streams, .. } = attachment;
        let is_here = |seq: SeqId| streams.count == 1 || seq.0 as usize == occupancy.stream;
        // Each micro-batch attends up to the highest cell so far, so the first one gains the most.
        let incoming = incoming.iter().filter(|entry| is_here(entry.seq)).count();
        let incoming = incoming.min(attachment.context.micro_batch_size());
        // If the batch fails, or has fewer cells than entries, holes are left.
        tracker.may_have_new_holes |= !occupancy.can_gain(incoming);
        let began = Instant::now();
        let records = |cells| table.records(occupancy.stream, cells).ok_or(NOT_UNDERSTOOD);
        let top = occupancy.top();
        if !occupancy.can_gain(incoming)
            || table.has_unlisted_sequences()
            || Occupancy::is_pinned(&records(&top)?, held)
        {
            return Ok(Progress::None);
        }
        let records = records(&occupancy.used)?;
        let stranded = occupancy.stranded(&records, held, incoming);
        let bytes = if attachment.calls_ggml { STEP_BYTES_THROUGH_GGML } else { STEP_BYTES };
        let left = stranded.len().saturating_sub(cache.rows_within(bytes).min(STEP_CELLS));
        if stranded.is_empty() {
            return Ok(Progress::None);
        }

        tracker.synchronize(attachment);
        let moves = stranded[left..].iter().copied().zip(occupancy.holes()).collect();
        let step = Step::new(occupancy.stream, &records, moves);
        let moves = match step.make(*table, cache, *streams) {
            Ok(moves) => moves,
            Err(error) => {
                cache.warn("cannot move cells, so this context is not defragmented", &error);
                return Ok(Progress::Failed);
            }
        };
        tracker.follow(&moves);
        let found = table.used().into_iter().flatten().find(|(at, _)| *at == occupancy.stream);
        let after = found.map(|(stream, used)| Occupancy { stream, used, size: occupancy.size });
        let after = after.filter(|after| {
            after.count() == occupancy.count() && after.span() <= stranded[left] as usize
        });
        let after = after.ok_or(NOT_UNDERSTOOD)?;
        pass.cells += moves.len();
        pass.steps += 1;
        pass.time += began.elapsed();
        Ok(if left > 0 { Progress::Some(moves.len()) } else { Progress::All(moves.len(), after) })
    }
}

impl Tracker {
    /// `moves` are in ascending order of their sources.
    fn follow(&mut self, moves: &[Move]) {
        for cell in self.sequences.values_mut().flat_map(|sequence| &mut sequence.cells) {
            if let Ok(index) = moves.binary_search_by_key(cell, |one| one.from) {
                *cell = moves[index].to;
            }
        }
    }
}

impl Pass {
    fn of(occupancy: &Occupancy) -> Self {
        Self { attended_before: occupancy.attended(), cells: 0, steps: 0, time: Duration::ZERO }
    }

    fn log(&self, after: Option<&Occupancy>) {
        let Self { attended_before, cells, steps, time } = self;
        let gain = after.map_or_else(String::new, |after| {
            format!(
                ", so attention runs over {} cells instead of {attended_before}",
                after.attended()
            )
        });
        let pauses = if *steps > 1 { format!(" over {steps} steps") } else { String::new() };
        if *steps > 0 {
            let ms = time.as_secs_f64() * 1e3;
            log::info!(
                "defragmented the KV cache: moved {cells} cells in {ms:.1} ms{pauses}{gain}"
            );
        }
    }
}
