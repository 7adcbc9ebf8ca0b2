//! What has been restored and computed for each sequence's prompt, for the log and the metrics.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kvkeep_engine::counters::{self, Counter, Reason, TIERS};
use kvkeep_engine::folder::Counters;

use crate::batch::SeqId;
use crate::run_cost::RunCost;
use crate::tail::Shifts;

/// What was restored of a prompt.
#[derive(Clone, Debug, Default)]
pub struct Hit {
    /// Its exact rows.
    pub tokens: usize,
    /// The rows that were moved, or lie behind moved ones.
    pub shifted: usize,
    pub shifts: Shifts,
    pub checkpoint_bytes: usize,
    pub sources: Vec<&'static str>,
    pub time: Duration,
    /// The part of that time in which the host reserved cells.
    pub reserving: Duration,
}

impl Hit {
    pub fn add_source(&mut self, source: &'static str) {
        if !self.sources.contains(&source) {
            self.sources.push(source);
        }
    }

    fn add(&mut self, more: &Self) {
        self.tokens += more.tokens;
        self.shifted += more.shifted;
        self.checkpoint_bytes += more.checkpoint_bytes;
        self.time += more.time;
        self.reserving += more.reserving;
        for source in &more.sources {
            self.add_source(source);
        }
    }

    fn log(&self, seq: SeqId, prompt_tokens: usize, token_bytes: usize) {
        let tokens = self.tokens;
        let sources = self.sources.join("+");
        let [ms, reserving] = [self.time, self.reserving].map(|time| time.as_secs_f64() * 1e3);
        let bytes = (tokens + self.shifted) * token_bytes + self.checkpoint_bytes;
        let shifted = match self.shifted {
            0 => String::new(),
            shifted => format!("; shifted {shifted} more, which are approximate"),
        };
        log::info!(
            "restored {tokens} of {prompt_tokens} tokens from {sources} in {ms:.1} ms \
             ({bytes} bytes, sequence {seq}), {reserving:.1} ms of that to reserve cells{shifted}"
        );
    }
}

/// What became of some of a prompt's tokens.
#[derive(Clone, Copy, Debug, Default)]
pub struct RequestStats {
    /// Those that got their exact rows.
    pub restored: usize,
    /// Those that got approximate ones.
    pub shifted: usize,
    /// Those that the host computed.
    pub computed: usize,
    /// The slowest that gave rows.
    pub tier: Option<&'static str>,
    /// How long those took to restore.
    pub restore_time: Duration,
    /// The first row that was wanted and not restored, with the reason unless it was not found.
    pub shortfall: Option<(usize, Option<Reason>)>,
}

impl RequestStats {
    /// Adds what was done afterwards.
    pub fn add(&mut self, later: Self) {
        self.restored += later.restored;
        self.shifted += later.shifted;
        self.computed += later.computed;
        self.tier = slowest(self.tier.into_iter().chain(later.tier));
        self.restore_time += later.restore_time;
        self.shortfall = self.shortfall.or(later.shortfall);
    }

    /// All of them.
    pub fn tokens(&self) -> usize {
        self.restored + self.shifted + self.computed
    }
}

#[derive(Default)]
pub struct Stats {
    /// What has been restored of prompts that have not ended yet.
    pub hits: BTreeMap<SeqId, Hit>,
    /// What is yet to be added to each sequence's request.
    pub requests: BTreeMap<SeqId, RequestStats>,
    /// The sequences whose present prompts have waited for another process.
    pub waiting: BTreeSet<SeqId>,
    /// What is yet to be added to the folder's counters.
    pub counters: Counters,
    /// The time for a token that the folder has for this root.
    pub noted_pace: Option<Duration>,
    /// The time for a token in the last batch that was worth timing.
    pub latest_pace: Option<Duration>,
    pub run_cost: RunCost,
}

impl Stats {
    pub fn new(noted_pace: Option<Duration>) -> Self {
        Self { noted_pace, run_cost: RunCost::new(noted_pace), ..Self::default() }
    }

    pub fn add_hit(&mut self, seq: SeqId, hit: &Hit) {
        if hit.tokens + hit.shifted > 0 {
            self.hits.entry(seq).or_default().add(hit);
        }
    }

    /// Counts a part of a prompt. Shifted tokens may yet be taken back, so they reach the counters
    /// only when it ends.
    pub fn count_prompt(&mut self, seq: SeqId, hit: &Hit, computed: usize) {
        counters::add(Counter::TokensRestored, hit.tokens as u64);
        counters::add(Counter::TokensComputed, computed as u64);
        self.counters.tokens_restored += hit.tokens as u64;
        self.counters.tokens_computed += computed as u64;
        // Anchors are no tier, but lie in the process's memory too.
        let tiers = hit.sources.iter().map(|it| if TIERS.contains(it) { *it } else { "ram" });
        self.requests.entry(seq).or_default().add(RequestStats {
            restored: hit.tokens,
            shifted: hit.shifted,
            computed,
            tier: slowest(tiers).filter(|_| hit.tokens + hit.shifted > 0),
            restore_time: hit.time,
            shortfall: None,
        });
    }

    /// Notes that reuse ends at a row: for a reason, or since the lookup did.
    pub fn fall_short(&mut self, seq: SeqId, row: usize, reason: Option<Reason>) {
        self.requests.entry(seq).or_default().shortfall.get_or_insert((row, reason));
    }

    /// Logs and counts the hit of a prompt that has ended. False if it had none.
    pub fn end_prompt(&mut self, seq: SeqId, prompt_tokens: usize, token_bytes: usize) -> bool {
        self.waiting.remove(&seq);
        let Some(hit) = self.hits.remove(&seq) else { return false };
        hit.log(seq, prompt_tokens, token_bytes);
        self.counters.hits += 1;
        self.counters.tokens_shifted += hit.shifted as u64;
        true
    }
}

fn slowest(tiers: impl Iterator<Item = &'static str>) -> Option<&'static str> {
    tiers.max_by_key(|name| TIERS.iter().position(|tier| tier == name))
}
