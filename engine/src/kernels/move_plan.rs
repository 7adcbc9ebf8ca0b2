//! A defragmentation's moves, in an order in which they can be made.

use super::{Cell, KernelError};

/// The most moves in a plan, which a GPU gets as one table.
pub const MAX_MOVES: usize = 1 << 19;

/// One cell's rows go to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Move {
    /// The source.
    pub from: Cell,
    /// The target.
    pub to: Cell,
}

/// Moves that take effect as if at once: each target gets what its source held before any of them.
///
/// They fall into chains, in which each move's source is the next one's target. Chains share no
/// cell. An open chain can be made in order. In a cycle, the last move's source is the first one's
/// target, and has to be read first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MovePlan {
    moves: Vec<Move>,
    chain_ends: Vec<u32>,
    cells: usize,
}

impl MovePlan {
    /// Orders some moves. No cell may be the source of two, or the target of two.
    pub fn new(moves: &[Move]) -> Result<Self, KernelError> {
        require!(moves.len() <= MAX_MOVES, "{} moves are more than {MAX_MOVES}", moves.len());
        let mut moves = moves.to_vec();
        moves.sort_unstable_by_key(|one| one.from);
        if let Some(pair) = moves.windows(2).find(|pair| pair[0].from == pair[1].from) {
            return Err(KernelError(format!("cell {} is moved twice", pair[0].from.0)));
        }
        moves.sort_unstable_by_key(|one| one.to);
        if let Some(pair) = moves.windows(2).find(|pair| pair[0].to == pair[1].to) {
            return Err(KernelError(format!("cell {} is filled twice", pair[0].to.0)));
        }
        let cells = moves.iter().map(|one| one.from.max(one.to).index() + 1).max().unwrap_or(0);
        moves.retain(|one| one.from != one.to);

        let refill = |one: &Move| moves.binary_search_by_key(&one.from, |next| next.to).ok();
        let next: Vec<_> = moves.iter().map(refill).collect();
        let mut must_wait = vec![false; moves.len()];
        for &index in next.iter().flatten() {
            must_wait[index] = true;
        }

        // Whatever the open chains leave over lies on cycles.
        let starts = (0..moves.len()).filter(|&index| !must_wait[index]).chain(0..moves.len());
        let mut plan = Self { cells, ..Self::default() };
        let mut taken = vec![false; moves.len()];
        for start in starts {
            if taken[start] {
                continue;
            }
            let mut at = Some(start);
            while let Some(index) = at.filter(|&index| !taken[index]) {
                taken[index] = true;
                plan.moves.push(moves[index]);
                at = next[index];
            }
            plan.chain_ends.push(plan.moves.len() as u32);
        }
        Ok(plan)
    }

    /// All moves, chain after chain. Those that change nothing are left out.
    pub fn moves(&self) -> &[Move] {
        &self.moves
    }

    /// The open chains by their first target, and then the cycles likewise.
    pub fn chains(&self) -> impl Iterator<Item = &[Move]> {
        self.chain_ends.iter().scan(0, |start, &end| {
            Some(&self.moves[std::mem::replace(start, end as usize)..end as usize])
        })
    }

    /// Cuts the moves into bundles: as many whole chains as have at most `most` moves together, or
    /// else one longer chain. Returns where each starts, and where the last one ends.
    pub fn bundle_starts(&self, most: usize) -> Vec<u32> {
        let mut starts = vec![0];
        let mut start = 0;
        let mut ends = &self.chain_ends[..];
        while !ends.is_empty() {
            let nearby = &ends[..most.min(ends.len())];
            let chains = nearby.partition_point(|&end| (end - start) as usize <= most).max(1);
            start = ends[chains - 1];
            ends = &ends[chains..];
            starts.push(start);
        }
        starts
    }

    /// Takes out each eight moves that are chains of their own, and go from neighbouring cells to the
    /// eight from a multiple of 8 on. Returns the first of each, and a plan of all other moves.
    pub fn split_off_octets(&self) -> (Vec<Move>, Self) {
        let mut octets = Vec::new();
        let mut rest = Self { cells: self.cells, ..Self::default() };
        let mut start = 0;
        let mut ends = &self.chain_ends[..];
        while let Some(&end) = ends.first() {
            let first = self.moves[start];
            let follows = |(step, one): (u32, &Move)| {
                (one.from.0, one.to.0) == (first.from.0 + step, first.to.0 + step)
            };
            let is_octet = first.to.0.is_multiple_of(8)
                && ends.get(7).is_some_and(|&end| end as usize == start + 8)
                && (0..8).zip(&self.moves[start..]).all(follows);
            if is_octet {
                octets.push(first);
                start += 8;
                ends = &ends[8..];
            } else {
                rest.moves.extend(&self.moves[start..end as usize]);
                rest.chain_ends.push(rest.moves.len() as u32);
                start = end as usize;
                ends = &ends[1..];
            }
        }
        (octets, rest)
    }

    /// How many cells a cache must have for this plan.
    pub fn cells(&self) -> usize {
        self.cells
    }
}
