//! Runs a plan: read into staging, verify, then scatter.

use super::{Piece, Plan, Store};
use crate::kernels::Cell;
use crate::{KvCache, PAGE_ROWS, Prefix, parallel};

/// How much a device gets at a time. Host memory gets one page, while that is in the processor's
/// cache.
const DEVICE_BYTES: usize = 16 << 20;

/// With less work than this, a thread costs more than it saves.
const BYTES_PER_THREAD: usize = 4 << 20;

impl Store {
    /// Fills `cells`, which stand for the plan's positions. Returns the position up to which that
    /// worked: a block may have been damaged, or dropped since the plan was made.
    pub fn restore(&self, plan: &Plan, prefix: &Prefix, cache: &KvCache, cells: &[Cell]) -> usize {
        let threads = cache.shape(plan.positions.len()).bytes() / BYTES_PER_THREAD;
        let ends = parallel::map(plan.pieces.len(), threads, |index| {
            let piece = &plan.pieces[index];
            let cells = &cells[piece.positions.start - plan.positions.start..];
            let cells = &cells[..piece.positions.len()];
            let rows = self.with_staging(|buffer| self.fill(piece, prefix, cache, cells, buffer));
            piece.positions.start + rows
        });
        let short = ends.into_iter().zip(&plan.pieces).find(|(end, p)| *end < p.positions.end);
        short.map_or(plan.positions.end, |(end, _)| end)
    }

    /// Returns how many of the piece's cells were filled.
    fn fill(
        &self,
        piece: &Piece,
        prefix: &Prefix,
        cache: &KvCache,
        cells: &[Cell],
        staging: &mut Vec<u8>,
    ) -> usize {
        // A plan holds no files open, as a long one would use up the host's descriptors. So the
        // name may stand for another block by now.
        let tier = self.tiers.iter().find(|tier| tier.name() == piece.tier);
        let block = tier.and_then(|tier| tier.open(piece.block)).filter(|block| {
            let matched = prefix.matching(piece.block.start, block.tokens());
            block.shape().token_bytes == cache.token_bytes()
                && piece.block.start + matched >= piece.positions.end
        });
        let Some(block) = block else { return 0 };

        let step = if cache.in_host_memory() { PAGE_ROWS } else { cache.rows_within(DEVICE_BYTES) };
        let mut filled = 0;
        while filled < cells.len() {
            let row = piece.positions.start - piece.block.start + filled;
            let count = (step - row % PAGE_ROWS).min(cells.len() - filled);
            let pages = row / PAGE_ROWS..(row + count).div_ceil(PAGE_ROWS);
            let Some(payload) = block.read(pages, staging) else { break };
            if let Err(error) = cache.scatter(&cells[filled..][..count], payload, row % PAGE_ROWS) {
                log::warn!("cannot restore rows, so they are computed: {error}");
                break;
            }
            filled += count;
        }
        filled
    }
}
