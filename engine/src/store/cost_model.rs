//! Fetch or compute: how fast a link is, how fast the model is, and which of them wins. The link is
//! that to the remote tier, or to the folder's disk.

use std::time::{Duration, Instant};

use super::Store;
use crate::KvCache;
use crate::deadline::slack;

/// Until a batch has been timed, a model is taken to compute this many bytes of rows a second. Both
/// are at the slow end of what 7B models do, since a fetch that is too slow is cut short anyway.
const GUESS_ON_CPU: f64 = 5e6;
const GUESS_ON_GPU: f64 = 200e6;
/// A shorter batch says more about overheads than about the model.
const MIN_TIMED_TOKENS: usize = 16;
/// The pace is that of about this many latest tokens.
const WINDOW_TOKENS: f64 = 4096.0;
/// A pace that is this old is timed again, if fetching is not clearly faster.
const STALE: Duration = Duration::from_secs(300);
/// To guess at the speed of a model with few rows or none, its checkpoint counts as the rows of this
/// many tokens.
const TOKENS_PER_CHECKPOINT: usize = 512;

/// How fast a context computes a prompt.
#[derive(Clone, Copy, Debug)]
pub struct PrefillCost {
    /// In bytes a second.
    guess: f64,
    tokens: f64,
    seconds: f64,
    timed_at: Option<Instant>,
}

/// What computing some tokens would take.
#[derive(Clone, Copy, Debug)]
pub struct ComputeCost {
    pub time: Duration,
    /// Whether computing them would also renew a stale pace.
    would_time: bool,
}

/// How fast a tier is. Until it has been timed, it is taken to be instant.
#[derive(Debug, Default)]
pub struct LinkCost {
    /// The last two. The better one counts, so that one hiccup decides nothing.
    round_trips: [Duration; 2],
    seconds_per_byte: f64,
    /// A call on the inference path has failed, and the link has not been timed since.
    pub is_suspect: bool,
}

impl Store {
    /// Records how long a context took to compute a batch.
    pub fn record_prefill(&self, tokens: usize, time: Duration) {
        self.prefill.lock().record(tokens, time);
    }

    /// How long a token of a prompt takes to compute, once that has been timed.
    pub fn prefill_pace(&self) -> Option<Duration> {
        self.prefill.lock().pace()
    }

    pub(super) fn compute_cost(&self, tokens: usize) -> ComputeCost {
        let token_bytes = self.token_bytes + self.checkpoint_bytes / TOKENS_PER_CHECKPOINT;
        self.prefill.lock().compute_cost(tokens, token_bytes)
    }
}

impl PrefillCost {
    pub fn of(cache: &KvCache) -> Self {
        let guess = if cache.in_host_memory() { GUESS_ON_CPU } else { GUESS_ON_GPU };
        Self { guess, tokens: 0.0, seconds: 0.0, timed_at: None }
    }

    pub fn record(&mut self, tokens: usize, time: Duration) {
        if tokens >= MIN_TIMED_TOKENS {
            let kept = if self.is_stale() { 0.0 } else { (-(tokens as f64) / WINDOW_TOKENS).exp() };
            self.tokens = self.tokens * kept + tokens as f64;
            self.seconds = self.seconds * kept + time.as_secs_f64();
            self.timed_at = Some(Instant::now());
        }
    }

    /// The time for a token, once a batch has been timed.
    pub fn pace(&self) -> Option<Duration> {
        self.timed_at.map(|_| Duration::from_secs_f64(self.seconds / self.tokens))
    }

    pub fn compute_cost(&self, tokens: usize, token_bytes: usize) -> ComputeCost {
        let guess = || Duration::from_secs_f64(token_bytes as f64 / self.guess);
        let time = self.pace().unwrap_or_else(guess).mul_f64(tokens as f64);
        ComputeCost { time, would_time: tokens >= MIN_TIMED_TOKENS && self.is_stale() }
    }

    fn is_stale(&self) -> bool {
        self.timed_at.is_none_or(|time| time.elapsed() > STALE)
    }
}

impl ComputeCost {
    /// The speed at which a fetch of this many bytes would take as long.
    pub fn bytes_per_second(&self, bytes: usize) -> f64 {
        bytes.max(1) as f64 / self.time.as_secs_f64()
    }
}

impl LinkCost {
    pub fn record_round_trip(&mut self, time: Duration) {
        self.round_trips = [time, self.round_trips[0]];
    }

    /// A short fetch is mostly overhead, so it can only show that the link is fast.
    pub fn record_fetch(&mut self, bytes: u64, time: Duration, timeout: Duration) {
        let sample = time.as_secs_f64() / bytes.max(1) as f64;
        let is_telling = time > slack(timeout).max(4 * self.round_trip());
        if is_telling && bytes > 0 || sample < self.seconds_per_byte {
            self.seconds_per_byte = sample;
        }
    }

    /// Starts afresh, from a round trip and from a fetch that includes one.
    pub fn reset(&mut self, round_trip: Duration, bytes: usize, time: Duration) {
        let seconds = if bytes == 0 { 0.0 } else { time.saturating_sub(round_trip).as_secs_f64() };
        let seconds_per_byte = seconds / bytes.max(1) as f64;
        *self = Self { round_trips: [round_trip; 2], seconds_per_byte, is_suspect: false };
    }

    /// Whether it is worth fetching some bytes. No bytes stand for a lookup and its fetch.
    pub fn beats(&self, bytes: usize, compute_cost: ComputeCost, timeout: Duration) -> bool {
        let waiting = self.round_trip() * if bytes == 0 { 2 } else { 1 };
        let fetching = waiting.as_secs_f64().max(self.seconds_per_byte * bytes as f64);
        // A fetch may lose a little, as it also leaves the processor to others.
        let beyond_slack = fetching - slack(timeout).as_secs_f64();
        let margin = if compute_cost.would_time { 2.0 } else { 1.0 };
        !self.is_suspect && beyond_slack * margin <= compute_cost.time.as_secs_f64()
    }

    fn round_trip(&self) -> Duration {
        self.round_trips[0].min(self.round_trips[1])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_millis(500);
    const SECOND: Duration = Duration::from_secs(1);
    const MB: usize = 1_000_000;

    /// 1,000 tokens at a pace of 1 ms.
    fn one_second() -> ComputeCost {
        let mut prefill = PrefillCost::of(&KvCache::without_planes());
        prefill.record(2000, 2 * SECOND);
        prefill.compute_cost(1000, 1)
    }

    fn link(megabytes_per_second: usize) -> LinkCost {
        let mut link = LinkCost::default();
        link.record_fetch((megabytes_per_second * MB) as u64, SECOND, TIMEOUT);
        link
    }

    #[test]
    fn the_faster_of_fetching_and_compute_cost_wins() {
        let wins = |link: LinkCost| link.beats(100 * MB, one_second(), TIMEOUT);
        assert_eq!([LinkCost::default(), link(110), link(90)].map(wins), [true, true, false]);
    }

    #[test]
    fn a_close_call_on_a_stale_pace_is_computed_to_time_it_again() {
        let stale = ComputeCost { would_time: true, ..one_second() };
        assert_eq!([110, 300].map(|it| link(it).beats(100 * MB, stale, TIMEOUT)), [false, true]);
        assert!(PrefillCost::of(&KvCache::without_planes()).compute_cost(1000, 1).would_time);
        assert!(!one_second().would_time);
    }

    #[test]
    fn a_short_fetch_does_not_make_the_link_look_slow() {
        let mut link = link(1000);
        link.record_fetch(1000, Duration::from_millis(10), TIMEOUT);
        assert!(link.beats(900 * MB, one_second(), TIMEOUT));
    }

    #[test]
    fn a_lookup_is_left_out_after_two_round_trips_that_outlast_compute_cost() {
        let mut link = LinkCost::default();
        let wins = [(); 2].map(|()| {
            link.record_round_trip(SECOND);
            link.beats(0, one_second(), TIMEOUT)
        });
        assert_eq!(wins, [true, false]);
    }
}
