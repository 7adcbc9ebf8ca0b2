//! How long a moved run has to be, so that restoring it takes less time than computing it.
//!
//! llama.cpp refuses a batch whose positions have holes, so each run cuts a prompt's batch in two. A
//! short decode costs more than its share of a long one: a GPU needs milliseconds for any, and a
//! CPU's flash attention is several times slower on few tokens. How much more is measured.

use std::time::{Duration, Instant};

/// A decode of this many tokens shows the pace of a prefill, and a shorter one what a cut costs.
const LONG_BATCH_TOKENS: usize = 256;
/// The share of the pace that is left to earlier batches when one more is timed.
const DECAY: f64 = 0.875;
/// The cheapest of this many cuts counts, so that a pause of the process decides nothing.
const CUTS: usize = 4;
/// No cut is timed while all runs are computed, so those this old are forgotten.
const STALE: Duration = Duration::from_secs(300);

/// The times of a context's latest long batches, and of its latest cuts.
#[derive(Default)]
pub struct RunCost {
    tokens: f64,
    seconds: f64,
    cuts: [Option<Cut>; CUTS],
}

/// The search for a run, the decode of the tokens before it, and its restore.
#[derive(Clone, Copy)]
pub struct Cut {
    pub tokens: usize,
    pub began: Instant,
    pub ended: Instant,
}

impl RunCost {
    /// `pace` is the time for a token that an earlier process has seen. It counts as one token.
    pub fn new(pace: Option<Duration>) -> Self {
        let known =
            |pace: Duration| Self { tokens: 1.0, seconds: pace.as_secs_f64(), ..Self::default() };
        pace.map(known).unwrap_or_default()
    }

    /// Records any decode of a context that computes `micro_batch` tokens together.
    pub fn record_batch(&mut self, tokens: usize, time: Duration, micro_batch: usize) {
        if tokens >= LONG_BATCH_TOKENS.min(micro_batch) {
            self.tokens = self.tokens * DECAY + tokens as f64;
            self.seconds = self.seconds * DECAY + time.as_secs_f64();
        }
    }

    pub fn record_cut(&mut self, cut: Cut) {
        if cut.tokens < LONG_BATCH_TOKENS {
            self.cuts.rotate_left(1);
            self.cuts[CUTS - 1] = Some(cut);
        }
    }

    /// The fewest rows that make up for a cut, or 0 while that is not known.
    pub fn break_even(&self, now: Instant) -> usize {
        let rows = |cut: Option<Cut>| {
            let cut = cut.filter(|cut| now - cut.ended < STALE && self.seconds > 0.0)?;
            let prefilled = (cut.ended - cut.began).as_secs_f64() * self.tokens / self.seconds;
            (prefilled as usize).checked_sub(cut.tokens)
        };
        self.cuts.map(rows).into_iter().min().flatten().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// A GPU that computes 32 tokens in a millisecond.
    fn gpu() -> RunCost {
        let mut cost = RunCost::default();
        cost.record_batch(4000, 125 * MS, 512);
        cost
    }

    /// The break-even behind each of some cuts, of these milliseconds for a gap of 16 tokens.
    fn after_cuts<const N: usize>(cost: &mut RunCost, times: [f64; N]) -> [usize; N] {
        times.map(|ms| {
            let began = Instant::now();
            let time = MS.mul_f64(ms + 0.001);
            cost.record_batch(16, time, 512);
            cost.record_cut(Cut { tokens: 16, began, ended: began + time });
            cost.break_even(began + time)
        })
    }

    #[test]
    fn a_run_has_to_make_up_for_the_cheapest_of_the_last_four_cuts() {
        let times = [8.0, 900.0, 8.0, 9.0, 9.0, 9.0, 9.0, 0.2];
        assert_eq!(after_cuts(&mut gpu(), times), [0, 0, 0, 240, 240, 240, 272, 0]);
    }

    #[test]
    fn old_cuts_are_timed_again() {
        let mut cost = gpu();
        assert_eq!(after_cuts(&mut cost, [8.0; 4])[3], 240);
        assert_eq!(cost.break_even(Instant::now() + STALE + 100 * MS), 0);
    }

    #[test]
    fn an_earlier_process_gives_the_pace_until_a_long_batch_is_timed() {
        assert_eq!(after_cuts(&mut RunCost::new(None), [8.0; 4])[3], 0);
        let mut cost = RunCost::new(Some(MS / 10));
        assert_eq!(after_cuts(&mut cost, [8.0; 4])[3], 64);
        cost.record_batch(4000, 124 * MS, 512);
        assert_eq!(cost.break_even(Instant::now()), 241);
    }
}
