//! The policies that a trace is replayed under.
//!
//! A request hits its leading run of blocks in the cache, and then all its blocks are put there.
//! Among equals, the deepest block goes first.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use kvkeep_engine::eviction::Simulation;
use serde::Serialize;

/// One request of a trace.
pub struct Request {
    /// From the trace's start.
    pub time: Duration,
    pub blocks: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// Drops the block that was used longest ago
    Lru,
    /// The policy of kvkeep's tiers
    Kvkeep,
    /// Knows the future, and drops the block that is wanted last
    Optimum,
}

impl Policy {
    pub fn label(self) -> &'static str {
        match self {
            Self::Lru => "LRU",
            Self::Kvkeep => "kvkeep",
            Self::Optimum => "optimum",
        }
    }

    /// The number of blocks that are hit.
    pub fn hits(self, requests: &[Request], capacity: usize) -> usize {
        match self {
            Self::Lru => by_priority(requests, capacity, |time, _| time),
            Self::Kvkeep => {
                let mut tier = Simulation::new(capacity);
                let mut now = Duration::ZERO;
                let mut hits = 0;
                for Request { time, blocks } in requests {
                    tier.wait(*time - now);
                    now = *time;
                    hits += tier.request(blocks);
                }
                hits
            }
            Self::Optimum => {
                let uses = next_uses(requests);
                by_priority(requests, capacity, |time, depth| Reverse(uses[time][depth]))
            }
        }
    }
}

/// Drops the lowest priority first. A block gets one from the number of its request and its depth.
fn by_priority<P: Ord + Copy>(
    requests: &[Request],
    capacity: usize,
    priority: impl Fn(usize, usize) -> P,
) -> usize {
    let mut cache = HashMap::new();
    let mut order = BTreeSet::new();
    let mut hits = 0;
    for (time, Request { blocks, .. }) in requests.iter().enumerate() {
        hits += blocks.iter().take_while(|block| cache.contains_key(*block)).count();
        for (depth, &block) in blocks.iter().enumerate().rev() {
            let place = (priority(time, depth), Reverse(depth), block);
            if let Some(before) = cache.insert(block, place) {
                order.remove(&before);
            }
            order.insert(place);
        }
        while cache.len() > capacity
            && let Some((.., block)) = order.pop_first()
        {
            cache.remove(&block);
        }
    }
    hits
}

/// For each block of each request, the next request that has it.
fn next_uses(requests: &[Request]) -> Vec<Vec<usize>> {
    let mut next = HashMap::new();
    let mut uses = vec![Vec::new(); requests.len()];
    for (time, Request { blocks, .. }) in requests.iter().enumerate().rev() {
        uses[time].extend(blocks.iter().map(|block| *next.get(block).unwrap_or(&usize::MAX)));
        next.extend(blocks.iter().map(|block| (*block, time)));
    }
    uses
}
