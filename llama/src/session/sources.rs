//! Runs are found in the tiers, and a prompt often comes before the one that it was edited from has
//! got there. This waits for the saver then, which takes far less time than computing.

use std::collections::HashSet;
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvkeep_engine::Token;

use super::Session;
use super::prompts::Prompt;
use super::saver::PATIENCE;

/// Texts that share a run have a piece of this many tokens in common, wherever one is cut up.
const PIECE_TOKENS: usize = 16;
/// The saver tells nobody when it has written a spill.
const POLL: Duration = Duration::from_micros(500);

impl Session {
    /// Returns once the tiers have all of this context's rows that share text with a prompt's cold
    /// rows, or once the saver has turned out too slow. It is not waited for again until it stirs.
    pub(super) fn await_sources(&mut self, prompt: &Prompt, known: usize) {
        let cold = &prompt.prefix.tokens()[known..];
        let mut windows = None;
        let mut is_wanted = |tokens: &[Token]| {
            tokens.chunks_exact(PIECE_TOKENS).any(|piece| {
                let all = || HashSet::<&[Token]>::from_iter(cold.windows(PIECE_TOKENS));
                windows.get_or_insert_with(all).contains(piece)
            })
        };
        let mut tracker = self.shared.tracker.lock();
        if self.saver_stuck_at == Some(tracker.saver_steps) {
            return;
        }
        let others = tracker.sequences.iter().filter(|(seq, _)| **seq != prompt.seq);
        let unsaved = others.filter(|(_, other)| is_wanted(&other.prefix.tokens()[other.saved..]));
        for seq in Vec::from_iter(unsaved.map(|(seq, _)| *seq)) {
            // A saver that moves rows through ggml cannot reach their cells while we are here.
            tracker.spill(seq, &self.shared.attachment);
        }
        let mut spills = tracker.spills.iter().rev();
        let last = spills.find(|spill| is_wanted(&spill.prefix.tokens()[spill.start..]));
        let Some(last) = last.map(Arc::downgrade) else { return };
        self.shared.changed.notify_all();
        let deadline = Instant::now() + tracker.pace.patience(cold.len()).max(PATIENCE);
        let (mut steps, mut since) = (tracker.saver_steps, Instant::now());
        while tracker.spills.iter().any(|spill| ptr::eq(&**spill, last.as_ptr())) {
            if steps != tracker.saver_steps {
                (steps, since) = (tracker.saver_steps, Instant::now());
            }
            if tracker.closed || since.elapsed() > PATIENCE || Instant::now() > deadline {
                self.saver_stuck_at = Some(tracker.saver_steps);
                return;
            }
            self.shared.changed.wait_for(&mut tracker, POLL);
        }
    }
}
