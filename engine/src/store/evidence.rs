//! Asks the tiers why a prompt missed. This also works after its own rows have been saved.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Store;
use super::tier_view::TierView;
use crate::folder::Excerpt;
use crate::tier::Tier;
use crate::{BlockId, Prefix};

/// How many of a prompt's later blocks are looked for in the histories, which forget some.
const LATER_BLOCKS: usize = 8;
/// Two excerpts have to fit a note, with the names of their blocks.
const MAX_EXCERPT_BLOCKS: usize = 16;

impl Store {
    /// A view that keeps no GPU's pool alive.
    pub fn without_gpu(&self) -> Self {
        let Self { token_bytes, checkpoint_bytes, .. } = *self;
        Self { token_bytes, checkpoint_bytes, ..Self::viewing(Arc::clone(&self.common)) }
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

    /// A stored text that has a prefix's first `row` tokens, and then another than its next. It is
    /// followed for at least `reach` tokens, if it has so many.
    pub fn other_way(&self, prefix: &Prefix, row: usize, reach: usize) -> Option<Prefix> {
        let own = (row < prefix.len()).then(|| prefix.block_at(row))?;
        let rest_of_block = |view: TierView| {
            let (id, _) = view.walk(prefix, 0..row).last().filter(|(_, rows)| rows.end == row)?;
            let block = view.shards[0].tier.open(id)?;
            let matched = prefix.matching(id.start, block.tokens());
            let rest = &block.tokens()[matched..];
            (id.start + matched == row && !rest.is_empty()).then(|| rest.to_vec())
        };
        let mut other = prefix.clone();
        other.truncate(row);
        other.extend(&self.host_views().find_map(rest_of_block).unwrap_or_default());
        self.folder().continue_text(&mut other, row + reach, own);
        (other.len() > row).then_some(other)
    }

    /// The text of some rows of a prefix, to be read with the folder's blocks that hold them. Those
    /// may be yet to be written.
    pub fn excerpt(&self, prefix: &Prefix, rows: Range<usize>, text: &[u8]) -> Option<Excerpt> {
        let mut blocks = Vec::from_iter(self.folder_view()?.walk(prefix, 0..rows.end));
        let mut start = blocks.last().map_or(0, |(_, rows)| rows.end);
        while start < rows.end {
            let end =
                (start + 1).next_multiple_of(self.block_size()).min(prefix.block_limit(start));
            blocks.push((prefix.block_at(start), start..end));
            start = end;
        }
        blocks.retain(|(_, held)| held.end > rows.start);
        let ids = Vec::from_iter(blocks.into_iter().map(|(id, _)| id));
        (ids.len() <= MAX_EXCERPT_BLOCKS).then(|| Excerpt::new(prefix, ids, rows.end, text))
    }

    /// What so many tokens take with a checkpoint, if the folder has a budget and that is less.
    pub fn bytes_over_budget(&self, tokens: usize) -> Option<u64> {
        let bytes = (tokens * self.token_bytes + self.checkpoint_bytes) as u64;
        (self.folder().budget() > 0 && bytes > self.folder().room()).then_some(bytes)
    }
}
