//! The statistics of a run. Times and tokens are those of its completed requests.

use serde::Serialize;

use super::Outcome;
use crate::quantile;
use crate::serve::record::{Record, Status};

#[derive(Serialize)]
pub struct Summary {
    pub completed: usize,
    pub failed: usize,
    pub cancelled: usize,
    pub unsent: u64,
    pub truncated: usize,
    pub failed_ratio: f64,
    pub truncated_ratio: f64,
    pub duration_s: f64,
    pub requests_per_s: f64,
    pub prompt_tokens_per_s: f64,
    pub output_tokens_per_s: f64,
    pub ttft_ms: Option<Spread>,
    pub tpot_ms: Option<Spread>,
    pub itl_ms: Option<Spread>,
    pub latency_ms: Option<Spread>,
    pub queue_ms: Option<Spread>,
    pub ttft_with_queue_ms: Option<Spread>,
    pub latency_with_queue_ms: Option<Spread>,
    pub prompt_tokens: Option<u64>,
    pub output_tokens: u64,
    pub tokens_cached: Option<u64>,
    pub tokens_restored: Option<u64>,
    pub tokens_shifted: Option<u64>,
    pub tokens_computed: Option<u64>,
    pub tokens_ideal: Option<u64>,
}

/// How some times are distributed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub mean: f64,
    pub median: f64,
    pub p90: f64,
    pub p99: f64,
}

impl Summary {
    /// Of a run that was to send `planned` requests.
    pub fn new(outcome: &Outcome, planned: u64, tokens_ideal: Option<u64>) -> Self {
        let records = &outcome.records;
        let with = |status| records.iter().filter(move |record| record.status == status);
        let completed = Vec::from_iter(with(Status::Ok));
        let spread = |time: fn(&Record) -> Option<f64>| {
            Spread::of(completed.iter().filter_map(|record| time(record)))
        };
        let failed = with(Status::Failed).count();
        let truncated = with(Status::Ok).filter(|it| it.truncated).count();

        let start = records.first().map_or(0.0, |first| first.arrival_ms);
        let end = records.iter().map(Record::end_ms).fold(start, f64::max);
        let down = outcome.restart_ms.map_or(0.0, |[from, to]| to.min(end) - from.min(end));
        let duration_s = (end - start - down) / 1e3;

        let prompt_tokens: Option<u64> = completed.iter().map(|it| it.prompt_tokens).sum();
        let output_tokens: u64 = completed.iter().map(|record| record.output_tokens).sum();
        let reported = completed.iter().filter_map(|it| it.cached_tokens).reduce(|a, b| a + b);
        // kvkeep's counts cover all requests, so they cannot be taken off the completed ones alone.
        let reuse = outcome.reuse.filter(|it| it.tokens() == 0 || completed.len() == records.len());
        let uncached = prompt_tokens.map(|all| all.saturating_sub(reported.unwrap_or(0)));
        let tokens_computed = reuse.zip(uncached).map(|(it, uncached)| it.computed_of(uncached));
        // The replies may have counted kvkeep's hits too.
        let own = |all: u64| Some(all.saturating_sub(tokens_computed? + reuse?.tokens()));
        let tokens_cached = match outcome.reuse.is_some_and(|it| it.tokens() > 0) {
            true => reported.and(prompt_tokens).and_then(own),
            false => reported,
        };
        Self {
            completed: completed.len(),
            failed,
            cancelled: with(Status::Cancelled).count(),
            unsent: planned.saturating_sub(records.len() as u64),
            truncated,
            failed_ratio: ratio(failed as f64, records.len() as f64),
            truncated_ratio: ratio(truncated as f64, completed.len() as f64),
            duration_s,
            requests_per_s: ratio(completed.len() as f64, duration_s),
            prompt_tokens_per_s: ratio(prompt_tokens.unwrap_or(0) as f64, duration_s),
            output_tokens_per_s: ratio(output_tokens as f64, duration_s),
            ttft_ms: spread(|record| record.ttft_ms),
            tpot_ms: spread(|record| record.tpot_ms),
            itl_ms: Spread::of(completed.iter().flat_map(|it| &it.gaps_ms).map(|it| *it as f64)),
            latency_ms: spread(|record| Some(record.latency_ms)),
            queue_ms: spread(|record| Some(record.queue_ms)),
            ttft_with_queue_ms: spread(|record| Some(record.queue_ms + record.ttft_ms?)),
            latency_with_queue_ms: spread(|record| Some(record.queue_ms + record.latency_ms)),
            prompt_tokens,
            output_tokens,
            tokens_cached,
            tokens_restored: outcome.reuse.map(|reuse| reuse.restored),
            tokens_shifted: outcome.reuse.map(|reuse| reuse.shifted),
            tokens_computed,
            tokens_ideal,
        }
    }
}

impl Spread {
    fn of(times: impl Iterator<Item = f64>) -> Option<Self> {
        let mut times = Vec::from_iter(times);
        times.sort_unstable_by(f64::total_cmp);
        (!times.is_empty()).then(|| Self {
            mean: times.iter().sum::<f64>() / times.len() as f64,
            median: quantile(&times, 0.5),
            p90: quantile(&times, 0.9),
            p99: quantile(&times, 0.99),
        })
    }
}

/// A quotient that is 0 where there is nothing to divide by.
pub fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spread_is_that_of_the_sorted_times() {
        let times = (0..100).rev().map(f64::from).chain([10_200.0]);
        let spread = Spread { mean: 150.0, median: 50.0, p90: 90.0, p99: 99.0 };
        assert_eq!(Spread::of(times), Some(spread));
        assert_eq!(Spread::of([].into_iter()), None);
    }
}
