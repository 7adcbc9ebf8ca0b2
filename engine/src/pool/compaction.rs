//! Moves a pool's blocks down into its holes, so that the pages above them can be given back.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Weak};

use super::holes::{Holes, Usage};
use super::{Pool, PoolBlock};
use crate::BlockId;
use crate::eviction::Path;

/// A step ends with the block that takes it to this many bytes.
pub const STEP_BYTES: usize = 32 << 20;
/// The same for a pool that others need the memory of. A GPU moves this in some milliseconds.
const SHRINK_BYTES: usize = 4 << 30;
/// The most blocks that either moves, as each costs a launch.
const MOST_BLOCKS: usize = 1024;

/// Where the compaction of a pool stands.
#[derive(Default)]
pub(super) struct Compaction {
    pub pass: Option<Pass>,
    /// What the last pass that failed has left. None is tried on the same again.
    failed_at: Option<Usage>,
    /// Whether no block has come since a pass gave pages back, so that none are committed ahead.
    pub is_settled: bool,
}

/// A pass that is under way.
pub(super) struct Pass {
    /// The share of holes that is not worth sliding blocks for.
    goal: f64,
    before: Usage,
    moved: Moved,
}

#[derive(Clone, Copy, Default)]
struct Moved {
    blocks: usize,
    bytes: usize,
}

/// How a step has left its pass.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Progress {
    More,
    /// A reader or a writer is in the way.
    Paused,
    Done,
}

/// The index's blocks by where they start. It keeps none of them alive.
type Layout = BTreeMap<usize, (BlockId, Weak<PoolBlock>)>;

impl Pool {
    /// Closes all holes that no reader or writer is in the way of, whatever the threshold, and
    /// gives back all spare pages. Returns how many bytes those had.
    pub fn compact(&self) -> usize {
        let before = self.committed();
        self.sizing.lock().compaction.pass.get_or_insert_with(|| self.new_pass()).goal = 0.0;
        while self.step(&mut self.sizing.lock().compaction) == Progress::More {}
        self.arena.shrink(0);
        before.saturating_sub(self.committed())
    }

    /// Starts a pass if the holes are past the threshold, and takes one step of any that is on.
    pub(super) fn defragment(&self, state: &mut Compaction) -> Progress {
        let usage = self.arena.usage();
        let is_due = self.defrag_thold >= 0.0 && usage.fragmentation() > self.defrag_thold;
        if is_due && state.failed_at != Some(usage) {
            state.pass.get_or_insert_with(|| self.new_pass());
        }
        self.step(state)
    }

    /// Gets all blocks below `limit`: drops the least valuable ones until the others have room
    /// there, and moves those. What is left after a bounded effort is dropped where it lies.
    pub(super) fn shrink_below(&self, limit: usize) {
        let mut above = Vec::from_iter(self.layout().into_values());
        above.retain(|(_, block)| block.upgrade().is_some_and(|block| block.range().end > limit));
        if self.defrag_thold >= 0.0 && !above.is_empty() {
            let evict = || self.evict_one(&Path::default(), None);
            while self.arena.usage().used > limit && evict() {}
            let mut moved = Moved::default();
            while let Some((id, block)) = above.last().filter(|_| moved.is_below(SHRINK_BYTES)) {
                let Some(range) = block.upgrade().map(|block| block.range()) else {
                    above.pop();
                    continue;
                };
                let hole = best_fit(&self.arena.holes.lock(), &range, limit);
                match hole.map(|start| self.relocate(*id, block, start, &mut moved)) {
                    None if evict() => {}
                    None | Some(Ok(_)) => _ = above.pop(),
                    Some(Err(_)) => break,
                }
            }
        }
        self.index.lock().retain(|block| block.range().end <= limit);
    }

    fn new_pass(&self) -> Pass {
        // Stopping just below the threshold would have the next hole start another pass.
        Pass { goal: self.defrag_thold / 2.0, before: self.arena.usage(), moved: Moved::default() }
    }

    fn step(&self, state: &mut Compaction) -> Progress {
        let Some(pass) = &mut state.pass else { return Progress::Done };
        match self.advance(pass) {
            Ok(Progress::Done) => {
                let committed = self.committed();
                self.arena.shrink(0);
                state.is_settled = true;
                pass.log(self.name, self.arena.usage(), committed - self.committed());
            }
            Ok(progress) => return progress,
            Err(error) => {
                if state.failed_at.replace(self.arena.usage()).is_none() {
                    log::info!("the {} pool cannot be compacted: {error}", self.name);
                }
            }
        }
        state.pass = None;
        Progress::Done
    }

    /// Makes one step's moves. Each takes a block lower, so a pass always ends.
    fn advance(&self, pass: &mut Pass) -> io::Result<Progress> {
        let mut layout = self.layout();
        let mut moved = Moved::default();
        let mut progress = Progress::More;
        while progress == Progress::More && moved.is_below(STEP_BYTES) {
            progress = match self.next_move(&layout, pass.goal) {
                Ok((from, to)) => match layout.remove(&from) {
                    Some((id, block)) if self.relocate(id, &block, to, &mut moved)? => {
                        layout.insert(to, (id, block));
                        Progress::More
                    }
                    _ => Progress::Paused,
                },
                Err(end) => end,
            };
        }
        pass.moved.blocks += moved.blocks;
        pass.moved.bytes += moved.bytes;
        Ok(progress)
    }

    /// From where to where a block should move next, or why none should.
    ///
    /// The highest block goes to a hole, which for blocks of one size makes the fewest moves there
    /// can be. If none is large enough, blocks slide down, so that holes join until one is.
    fn next_move(&self, layout: &Layout, goal: f64) -> Result<(usize, usize), Progress> {
        let highest = layout.values().rev().find_map(|(_, block)| block.upgrade());
        let highest = highest.map_or(0..0, |block| block.range());
        let holes = self.arena.holes.lock();
        let usage = holes.usage();
        // A hole that is above the final top would only be a stop on the way.
        let hole = [usage.used, usage.top].iter().find_map(|&end| best_fit(&holes, &highest, end));
        if let Some(start) = hole {
            return Ok((highest.start, start));
        } else if highest.end < usage.top {
            return Err(Progress::Paused);
        } else if usage.fragmentation() <= goal {
            return Err(Progress::Done);
        }
        // The lowest holes are the dearest to close, so those are the ones that may stay.
        let mut tolerated = (usage.used as f64 * goal) as isize;
        let first = holes.below(usage.top).find(|hole| {
            tolerated -= hole.len() as isize;
            tolerated < 0
        });
        first.map(|hole| (hole.end, hole.start)).ok_or(Progress::Done)
    }

    /// False if the block is gone, or a reader is in the way.
    fn relocate(
        &self,
        id: BlockId,
        block: &Weak<PoolBlock>,
        start: usize,
        moved: &mut Moved,
    ) -> io::Result<bool> {
        let Some(block) = block.upgrade() else { return Ok(false) };
        let has_moved = block.move_to(start).inspect_err(|_| _ = self.index.lock().remove(id))?;
        if has_moved {
            *moved = Moved { blocks: moved.blocks + 1, bytes: moved.bytes + block.range().len() };
        }
        Ok(has_moved)
    }

    fn layout(&self) -> Layout {
        let entry = |(id, block): (BlockId, &Arc<PoolBlock>)| {
            (block.range().start, (id, Arc::downgrade(block)))
        };
        let entries = Vec::from_iter(self.index.lock().blocks().map(entry));
        Layout::from_iter(entries)
    }
}

/// The start of the smallest hole below a block in which that would end by `limit`.
fn best_fit(holes: &Holes, block: &Range<usize>, limit: usize) -> Option<usize> {
    let fits = |hole: &Range<usize>| hole.start + block.len() <= hole.end.min(limit);
    holes.below(block.start).filter(fits).min_by_key(Range::len).map(|hole| hole.start)
}

impl Moved {
    fn is_below(self, bytes: usize) -> bool {
        self.bytes < bytes && self.blocks < MOST_BLOCKS
    }
}

impl Pass {
    fn log(&self, pool: &str, after: Usage, released: usize) {
        let Moved { blocks: blocks @ 1.., bytes } = self.moved else { return };
        let [before, after] = [self.before, after].map(|usage| usage.fragmentation() * 100.0);
        log::info!(
            "compacted the {pool} pool from {before:.0}% to {after:.0}% holes: moved {blocks} \
             blocks ({bytes} bytes), and gave back {released} bytes"
        );
    }
}
