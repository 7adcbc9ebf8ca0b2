//! The arms that are compared, and what is measured of each.

use std::time::Duration;

use crate::client::Reply;
use crate::server_log::Restore;

/// A way to serve the agents. Prompts, threads and the order of turns are the same in all.
#[derive(Clone, Copy, PartialEq)]
pub enum Arm {
    /// No cache of any kind.
    Baseline,
    /// The server as it comes, with its own caches.
    Stock,
    /// The baseline plus kvkeep. The server's own caches are kept empty, so every hit is kvkeep's.
    Cached,
    /// Each agent's slot already holds its prefix, which no cache can beat.
    Warm,
}

impl Arm {
    /// The arm's name in reports.
    pub fn label(self) -> &'static str {
        match self {
            Self::Baseline => "cache off",
            Self::Stock => "stock",
            Self::Cached => "kvkeep",
            Self::Warm => "warm slot",
        }
    }
}

/// The measurements of one arm.
pub struct Outcome {
    /// Which one.
    pub arm: Arm,
    /// The time in which agents were waiting for a reply.
    pub wall: Duration,
    /// One for each agent, in order.
    pub turns: Vec<Turn>,
}

/// The measurements of one agent.
pub struct Turn {
    /// The index of its server.
    pub server: u32,
    /// The length of its prompt.
    pub tokens: u64,
    /// What the client saw.
    pub reply: Reply,
    /// What libkvkeep logged for it.
    pub restores: Vec<Restore>,
}

impl Turn {
    /// The prompt tokens that kvkeep restored.
    pub fn restored(&self) -> u64 {
        self.restores.iter().map(|restore| restore.tokens).sum()
    }

    /// The prompt tokens that no cache saved. Some servers count kvkeep's hits as processed, and an
    /// emptied slot holds fewer tokens than a hit has.
    pub fn computed(&self) -> u64 {
        let processed = self.reply.timings.prompt_n;
        let is_uncorrected = processed + self.restored() > self.tokens;
        processed.saturating_sub(if is_uncorrected { self.restored() } else { 0 })
    }

    /// Whether any cache saved a token.
    pub fn is_hit(&self) -> bool {
        self.computed() < self.tokens
    }

    /// The time to the first token, at the client.
    pub fn ttft_ms(&self) -> f64 {
        (self.reply.first_token - self.reply.sent).as_secs_f64() * 1e3
    }
}
