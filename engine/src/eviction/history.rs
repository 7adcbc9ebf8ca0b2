//! What a tier remembers of the blocks that it has dropped: a table of fixed size, in which a
//! block's name decides its slot, and a later block overwrites an earlier one.
//!
//! A slot is 64 bits: from the top, 24 of the block's name, 20 of the tick at which it was dropped,
//! 13 of the ticks for which it had been idle then, and 7 of its pause. Nothing guards them, since a
//! wrong one merely misjudges a block.

use super::{Pause, Priority};
use crate::{BlockId, BlockKind};

const TICK_MASK: i64 = (1 << 20) - 1;
const MAX_IDLE: i64 = (1 << 13) - 1;
/// A tier has a slot for this much of its budget.
const BYTES_PER_SLOT: u64 = 16 << 10;
/// These fill one sector with the folder's ledger.
const MIN_SLOTS: u64 = 448;
const MAX_SLOTS: u64 = 1 << 22;

/// What is remembered of a block that was evicted.
#[derive(Clone, Copy, Debug)]
pub struct Evicted {
    /// The ticks since it was dropped.
    pub age: i64,
    pub priority: Priority,
}

/// The shape of a tier's table. Its slots are the tier's to keep.
#[derive(Clone, Copy, Debug)]
pub struct History {
    pub slots: usize,
}

impl History {
    pub fn within(budget: u64) -> Self {
        Self { slots: (budget / BYTES_PER_SLOT).clamp(MIN_SLOTS, MAX_SLOTS) as usize }
    }

    pub fn slot_of(self, id: BlockId) -> usize {
        digest(id) as u32 as usize % self.slots
    }

    /// The content of the slot of a block that is dropped now.
    pub fn remember(id: BlockId, priority: Priority, now: i64) -> u64 {
        let idle = (now - priority.tick).clamp(0, MAX_IDLE);
        let fields = (now & TICK_MASK) << 20 | idle << 7 | i64::from(priority.pause.level());
        fingerprint(id) << 40 | fields.cast_unsigned()
    }

    /// What the content of a block's slot says of it.
    pub fn recall(id: BlockId, content: u64, now: i64) -> Option<Evicted> {
        let fields = content.cast_signed();
        let age = (now - (fields >> 20)) & TICK_MASK;
        let tick = now - age - (fields >> 7 & MAX_IDLE);
        let priority = Priority { tick, pause: Pause::at(content as u8 & 0x7f) };
        (content >> 40 == fingerprint(id)).then_some(Evicted { age, priority })
    }
}

/// 64 bits of all of a block's name.
fn digest(id: BlockId) -> u64 {
    let words = id.key.0.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    words.fold(u64::from(id.kind == BlockKind::Checkpoint), |all, word| all ^ word)
}

/// Never that of an empty slot.
fn fingerprint(id: BlockId) -> u64 {
    digest(id) >> 32 & 0xff_ffff | 1
}
