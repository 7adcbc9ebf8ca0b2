//! Saving: walks each tier along a prefix, marks what it finds as used, and adds what it lacks.

use std::ops::Range;
use std::time::SystemTime;

use super::{Store, walk};
use crate::tier::{Block, Put, Tier, Visit};
use crate::{KvCache, Prefix, staged};

/// A block of a model with very large rows ends early, to bound the buffer that it is built in.
const MAX_BLOCK_BYTES: usize = 64 << 20;

/// Fills a payload with the rows of some positions. False if they are not to be had any more.
type CopyOut<'a> = dyn Fn(Range<usize>, &mut [u8]) -> bool + 'a;

impl Store {
    /// Extends every tier to `offered.end`, with rows that `copy_out` supplies on demand.
    ///
    /// A tier that ends before `offered.start` is left as it is, since a block without its parent
    /// could never be found.
    pub fn save(
        &self,
        prefix: &Prefix,
        offered: Range<usize>,
        cache: &KvCache,
        staging: &mut Vec<u8>,
        copy_out: impl Fn(Range<usize>, &mut [u8]) -> bool,
    ) {
        // The slowest tier comes first, as other processes are waiting for it.
        for tier in self.tiers.iter().rev() {
            self.extend(&**tier, prefix, offered.clone(), cache, &copy_out, staging);
        }
    }

    fn extend(
        &self,
        tier: &dyn Tier,
        prefix: &Prefix,
        offered: Range<usize>,
        cache: &KvCache,
        copy_out: &CopyOut<'_>,
        staging: &mut Vec<u8>,
    ) {
        let mut visit = Visit::at(SystemTime::now());
        let (mut held, mut last_attempt) = (0, None);
        loop {
            for (id, matched) in walk(tier, prefix, held..offered.end) {
                tier.touch(id, visit.time);
                visit.path.insert(id);
                held = matched.end;
            }
            // A name that is taken, and still leads nowhere, would be tried for ever.
            if !offered.contains(&held) || last_attempt.replace(held) == Some(held) {
                return;
            }
            let boundary = (held + 1).next_multiple_of(self.block_size);
            let end = offered.end.min(boundary).min(held + cache.rows_within(MAX_BLOCK_BYTES));
            if cache.shape(end).bytes() as u64 > tier.budget() {
                return;
            }
            let Some(payload) = staged(staging, cache.shape(end - held).bytes()) else { return };
            if !copy_out(held..end, payload) {
                return;
            }
            let (id, tokens) = (prefix.block_at(held), &prefix.tokens()[held..end]);
            let block = Block { root: prefix.root(), id, tokens, payload };
            match self.report(tier.put(&block, &visit)) {
                Some(Put::Stored) => {
                    visit.path.insert(id);
                    held = end;
                }
                Some(Put::Taken) => {}
                Some(Put::Full) | None => return,
            }
        }
    }
}
