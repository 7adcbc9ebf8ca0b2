//! The free parts of a pool's address space.

use std::collections::BTreeMap;
use std::ops::Range;

/// The end of each hole by its start. No two touch, and the last has no end.
pub(super) struct Holes(BTreeMap<usize, usize>);

impl Holes {
    pub fn new() -> Self {
        Self(BTreeMap::from([(0, usize::MAX)]))
    }

    /// Where the highest range in use ends.
    pub fn top(&self) -> usize {
        self.0.last_key_value().map_or(0, |(start, _)| *start)
    }

    /// Takes the lowest range of this size, unless that ends above `limit`.
    pub fn take(&mut self, bytes: usize, limit: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.0.iter().find(|(start, end)| *end - *start >= bytes)?;
        if start + bytes > limit {
            return None;
        }
        self.0.remove(&start);
        if start + bytes < end {
            self.0.insert(start + bytes, end);
        }
        Some(start..start + bytes)
    }

    /// Takes a range back.
    pub fn free(&mut self, range: Range<usize>) {
        let end = self.0.remove(&range.end).unwrap_or(range.end);
        let before = self.0.range(..range.start).next_back();
        let joined = before.filter(|(_, end)| **end == range.start);
        self.0.insert(joined.map_or(range.start, |(start, _)| *start), end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_range_that_fits_is_taken_as_a_map_of_every_byte_would_have_it() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut holes, mut used, mut taken) = (Holes::new(), [false; 200], Vec::new());
        for _ in 0..20_000 {
            if random.bool() || taken.is_empty() {
                let (bytes, limit) = (random.usize(1..30), random.usize(100..=200));
                let lowest = used[..limit].windows(bytes).position(|w| !w.contains(&true));
                let range = holes.take(bytes, limit);
                assert_eq!(range, lowest.map(|start| start..start + bytes));
                taken.extend(range.inspect(|range| used[range.clone()].fill(true)));
            } else {
                let range = taken.swap_remove(random.usize(..taken.len()));
                used[range.clone()].fill(false);
                holes.free(range);
            }
            assert_eq!(holes.top(), used.iter().rposition(|used| *used).map_or(0, |last| last + 1));
        }
    }
}
