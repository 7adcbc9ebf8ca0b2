//! Lookup: which block of which tier supplies which positions of a prefix.

use std::ops::Range;

use super::Store;
use crate::tier::OpenBlock;
use crate::{BlockId, Key, KvCache, Prefix};

/// Where to get the rows of consecutive positions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lookup {
    /// The positions that the pieces cover together.
    pub positions: Range<usize>,
    /// The pieces, in order.
    pub pieces: Vec<Piece>,
    /// Whether a tier may have further rows, which are faster to compute.
    pub is_declined: bool,
}

impl Lookup {
    /// A lookup that has found no rows at a position.
    pub fn empty_at(position: usize) -> Self {
        Self { positions: position..position, pieces: Vec::new(), is_declined: false }
    }

    /// This lookup, and then one that begins where it ends.
    pub(super) fn then(mut self, next: Self) -> Self {
        self.pieces.extend(next.pieces);
        Self { positions: self.positions.start..next.positions.end, pieces: self.pieces, ..next }
    }

    /// The lookup for some of its positions.
    pub fn within(&self, positions: Range<usize>) -> Self {
        let cut = |piece: &Piece| {
            let Range { start, end } = piece.positions;
            let positions = start.max(positions.start)..end.min(positions.end);
            (!positions.is_empty()).then_some(Piece { positions, ..*piece })
        };
        Self { pieces: self.pieces.iter().filter_map(cut).collect(), positions, ..*self }
    }
}

/// The part of a lookup that one block supplies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The name of the block's tier.
    pub tier: &'static str,
    /// The block.
    pub block: BlockId,
    /// The positions to take from it.
    pub positions: Range<usize>,
}

impl Piece {
    /// Whether a block has its rows. A lookup holds no blocks open, as a long one would use up the
    /// host's descriptors. So a name may stand for another block by now.
    pub(super) fn is_in(&self, block: &dyn OpenBlock, prefix: &Prefix, planes: &KvCache) -> bool {
        let matched = prefix.matching(self.block.start, block.tokens());
        block.shape().token_bytes == planes.token_bytes()
            && self.block.start + matched >= self.positions.end
    }
}

/// Where the last lookup for a sequence ended in each tier, so that a prompt that comes in many
/// batches is not walked from its start for each. It is a hint: a stale one does no harm.
#[derive(Clone, Debug, Default)]
pub struct Cursor {
    hints: Vec<usize>,
    /// The first position that the remote tier lacked, with the key of its token.
    pub(super) left_remote: Option<(usize, Key)>,
}

impl Store {
    /// Finds as many rows of `prefix` from position `from` on as the local tiers hold.
    pub fn look_up(&self, prefix: &Prefix, from: usize, cursor: &mut Cursor) -> Lookup {
        let mut lookup = Lookup::empty_at(from);
        let views = self.views();
        cursor.hints.resize(views.len(), 0);
        for (view, hint) in views.iter().zip(&mut cursor.hints) {
            if lookup.positions.end == prefix.len() {
                break;
            }
            let start = if *hint <= from { *hint } else { 0 };
            let blocks = match view.pools().next() {
                Some(_) => Some(view.walk_from(prefix, start).collect()),
                None => self.walk_folder(prefix, start, lookup.positions.end),
            };
            lookup.is_declined = blocks.is_none();
            for (block, matched) in blocks.into_iter().flatten() {
                *hint = block.start;
                if matched.end > lookup.positions.end {
                    let positions = lookup.positions.end..matched.end;
                    lookup.positions.end = matched.end;
                    lookup.pieces.push(Piece { tier: view.name(), block, positions });
                }
            }
        }
        lookup
    }
}
