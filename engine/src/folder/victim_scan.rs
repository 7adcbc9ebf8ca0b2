//! A victim scan: one pass over the blocks' files, which counts them and finds the next to go.
//!
//! It takes no lock and can pause, and its memory does not grow with the folder.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::{self, ReadDir};
use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use super::layout::{Layout, Listed};
use super::ledger::Ledger;
use super::stamp;
use super::sums::Totals;
use crate::BlockId;
use crate::eviction::{Order, Pins, Rank, Retention, pinned_share};

/// The files that a victim scan passes before it pauses, which takes some 50 ms.
pub(super) const STEP_FILES: u64 = 16_384;
/// The most victims that it finds. They take 6 MiB.
const MAX_VICTIMS: usize = 65_536;

pub(super) struct VictimScan {
    /// The ledger as it was at the start.
    pub ledger: Ledger,
    pub totals: Totals,
    entries: ReadDir,
    order: Order,
    pins: Arc<Pins>,
    /// Blocks that were used from this second on go after all others.
    spared_from: Option<u64>,
    /// The lowest so far, with the highest of them on top.
    victims: BinaryHeap<Victim>,
    pinned: Vec<Victim>,
}

/// A block as a victim scan saw it. The order of the fields is that in which blocks go.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Victim {
    is_spared: bool,
    pub rank: Rank,
    /// Tells blocks apart on a file system that has no room for priorities.
    second: Option<u64>,
    start: Reverse<usize>,
    pub id: BlockId,
    pub bytes: u64,
    /// A block whose stamp has changed since has been used, and so have all before it.
    pub stamp: SystemTime,
}

/// What a victim scan has found.
#[derive(Default)]
pub(super) struct Victims {
    /// The next to go is at the end.
    pub list: Vec<Victim>,
    /// The bytes that had ever been added to the folder when the victim scan began, and its pins.
    pub added: u64,
    pub pins: Arc<Pins>,
}

impl VictimScan {
    pub fn start(
        layout: &Layout,
        ledger: Ledger,
        pins: Arc<Pins>,
        spared_from: Option<u64>,
    ) -> io::Result<Self> {
        let entries = fs::read_dir(layout.blocks_dir())?;
        let order = ledger.policy.order();
        Ok(Self {
            ledger,
            totals: Totals::default(),
            entries,
            order,
            pins,
            spared_from,
            victims: BinaryHeap::new(),
            pinned: Vec::new(),
        })
    }

    /// Passes some files. Returns those that have expired, uncounted, and whether it has ended.
    pub fn step(&mut self, retention: &Retention, files: u64) -> io::Result<(Vec<Victim>, bool)> {
        let mut expired = Vec::new();
        for _ in 0..files {
            let Some(entry) = self.entries.next().transpose()? else { return Ok((expired, true)) };
            // An entry may be gone by the time that we look at it.
            let Ok(metadata) = entry.metadata() else { continue };
            let Some(block) = Listed::of(&entry, &metadata) else {
                self.totals += Totals::of_foreign_file(metadata.len());
                continue;
            };
            let victim = self.judge(&block);
            if retention.has_expired(block.id, stamp::used(block.used)) {
                expired.push(victim);
                continue;
            }
            self.totals += Totals::of(block.id, block.bytes);
            if self.pins.cover(block.id) {
                self.pinned.push(victim);
            } else {
                self.consider(victim);
            }
        }
        Ok((expired, false))
    }

    /// The victims, in a folder with this much room.
    pub fn finish(mut self, room: u64) -> Victims {
        let mut pinned = std::mem::take(&mut self.pinned);
        let mut bytes = 0;
        pinned.sort_unstable_by_key(|block| (block.id.start, block.id));
        for block in pinned {
            bytes += Totals::of(block.id, block.bytes).charged;
            if bytes > pinned_share(room) {
                self.consider(block);
            }
        }
        let mut list = self.victims.into_sorted_vec();
        list.reverse();
        Victims { list, added: self.ledger.added.charged, pins: self.pins }
    }

    fn judge(&self, &Listed { id, bytes, used }: &Listed) -> Victim {
        let rank = self.order.rank(stamp::priority(used, self.ledger.policy.now()));
        let second = stamp::bare_second(used);
        let start = Reverse(id.start);
        let is_spared = self.spared_from.is_some_and(|from| stamp::seconds(used) >= from);
        Victim { is_spared, rank, second, start, id, bytes, stamp: used }
    }

    fn consider(&mut self, victim: Victim) {
        if self.victims.len() < MAX_VICTIMS {
            self.victims.push(victim);
        } else if let Some(mut highest) = self.victims.peek_mut().filter(|it| victim < **it) {
            *highest = victim;
        }
    }
}
