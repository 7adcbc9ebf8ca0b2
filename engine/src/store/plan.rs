//! Lookup: which block of which tier supplies which positions of a prefix.

use std::ops::Range;

use super::Store;
use crate::{BlockId, Prefix};

/// Where to get the rows of consecutive positions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The positions that the pieces cover together.
    pub positions: Range<usize>,
    /// The pieces, in order.
    pub pieces: Vec<Piece>,
}

impl Plan {
    /// The plan for some of its positions.
    pub fn within(&self, positions: Range<usize>) -> Self {
        let cut = |piece: &Piece| {
            let Range { start, end } = piece.positions;
            let positions = start.max(positions.start)..end.min(positions.end);
            (!positions.is_empty()).then_some(Piece { positions, ..*piece })
        };
        Self { pieces: self.pieces.iter().filter_map(cut).collect(), positions }
    }
}

/// The part of a plan that one block supplies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The name of the block's tier.
    pub tier: &'static str,
    /// The block.
    pub block: BlockId,
    /// The positions to take from it.
    pub positions: Range<usize>,
}

/// Where the last lookup for a sequence ended in each tier, so that a prompt that comes in many
/// batches is not walked from its start for each. It is a hint: a stale one does no harm.
#[derive(Clone, Debug, Default)]
pub struct Cursor(Vec<usize>);

impl Store {
    /// Finds as many rows of `prefix` from position `from` on as the tiers hold.
    pub fn plan(&self, prefix: &Prefix, from: usize, cursor: &mut Cursor) -> Plan {
        let mut plan = Plan { positions: from..from, pieces: Vec::new() };
        let levels = self.levels();
        cursor.0.resize(levels.len(), 0);
        for (level, hint) in levels.iter().zip(&mut cursor.0) {
            if plan.positions.end == prefix.len() {
                break;
            }
            let walk_from = |start| level.walk(prefix, start..prefix.len()).peekable();
            let mut blocks = walk_from(if *hint <= from { *hint } else { 0 });
            if *hint > 0 && blocks.peek().is_none() {
                blocks = walk_from(0);
            }
            for (block, matched) in blocks {
                *hint = block.start;
                if matched.end > plan.positions.end {
                    let positions = plan.positions.end..matched.end;
                    plan.positions.end = matched.end;
                    plan.pieces.push(Piece { tier: level.name(), block, positions });
                }
            }
        }
        plan
    }
}
