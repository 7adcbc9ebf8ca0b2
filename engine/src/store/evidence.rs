//! Asks the tiers why a prompt missed. This also works after its own rows have been saved.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Store;
use super::tier_view::TierView;
use crate::tier::Tier;
use crate::{BlockId, Prefix};

/// How many of a prompt's later blocks are looked for in the histories, which forget some.
const LATER_BLOCKS: usize = 8;

impl Store {
    /// A view that keeps no GPU's pool alive.
    pub fn without_gpu(&self) -> Self {
        Self::viewing(Arc::clone(&self.common))
    }

    /// Whether a checkpoint has been passed over since the last call, as computing is faster.
    pub fn take_declined_checkpoint(&self) -> bool {
        self.has_declined_checkpoint.swap(false, Ordering::Relaxed)
    }

    /// Whether a tier remembers having dropped a prefix's rows from `row` on.
    pub fn has_evicted(&self, prefix: &Prefix, row: usize) -> bool {
        let ram = self.common.pools.lock().ram.clone();
        let is_remembered = |id: BlockId| {
            ram.as_ref().is_some_and(|pool| pool.has_evicted(id)) || self.folder().has_evicted(id)
        };
        // A block's name covers just its first token, which another text may have had too. So the
        // blocks behind it decide, if there are any.
        let size = self.block_size();
        let later =
            ((row + 1).next_multiple_of(size)..prefix.len()).step_by(size).take(LATER_BLOCKS);
        let own = (later.len() == 0 && row < prefix.len()).then_some(row);
        later.chain(own).any(|start| is_remembered(prefix.block_at(start)))
    }

    /// The setting that differs, if the folder has a prefix's first `len` tokens under another.
    pub fn other_setting(&self, prefix: &Prefix, len: usize) -> Option<&'static str> {
        (self.folder().budget() > 0).then(|| self.folder().other_setting(prefix, len))?
    }

    /// Whether a stored text has a prefix's first `row` tokens, and then another than its next.
    pub fn goes_another_way(&self, prefix: &Prefix, row: usize) -> bool {
        let branches = |view: TierView| {
            let (id, _) = view.walk(prefix, 0..row).last().filter(|(_, rows)| rows.end == row)?;
            let block = view.shards[0].tier.open(id)?;
            let matched = prefix.matching(id.start, block.tokens());
            Some(id.start + matched == row && matched < block.tokens().len())
        };
        // Where a block is full, the text goes on in another, whose name we cannot know.
        let is_at_edge = row.is_multiple_of(self.block_size()) && row < prefix.len();
        self.host_views().any(|view| branches(view) == Some(true))
            || is_at_edge && self.folder().has_sibling(prefix, row)
    }
}
