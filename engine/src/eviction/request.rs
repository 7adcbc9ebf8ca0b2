//! Tells which accesses belong to one request, so that together they count as one use.
//!
//! A request reaches a tier again as each block fills, for each checkpoint, and under each root of
//! a draft head, while other requests go on beside it. All those accesses carry the time at which
//! the client sent it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::{Pause, Policy};

/// A tier knows this many of its process's latest requests.
const KNOWN: usize = 256;
/// A conversation that has sent nothing for this long is at rest.
const REST: Duration = Duration::from_secs(600);

/// One request in one tier.
#[derive(Debug, Default)]
pub struct Request {
    /// The tick that it began at.
    pub tick: i64,
    /// Blocks that were used from this tick on belong to conversations that are under way. None that
    /// is older than the process does.
    pub busy_since: i64,
    /// See [`Policy::new_text_pause`].
    pub new_text: Pause,
    pub progress: Mutex<Progress>,
}

/// What a request's accesses have come upon so far.
#[derive(Debug, Default)]
pub struct Progress {
    /// The blocks that it has used again and the policy has not heard of: their share of the budget,
    /// and the sum of their pauses' levels, each times its share.
    pub reused_share: f64,
    pub reused_levels: f64,
    /// The first block that came back from the history. It speaks for the others, whose entries are
    /// older if the conversation has given way since.
    pub returned: Option<Return>,
    /// See [`Policy::readmit`].
    pub taught: f32,
    /// The position from which it gives way.
    pub stays_out_from: Option<usize>,
}

/// A block that has come back.
#[derive(Clone, Copy, Debug)]
pub struct Return {
    pub start: usize,
    /// The ticks since its last use.
    pub idle: i64,
    /// Its usual pause, with this one.
    pub pause: Pause,
}

/// A tier's latest requests by the time at which they were sent, the oldest first.
#[derive(Debug, Default)]
pub struct Requests(VecDeque<(SystemTime, Arc<Request>)>);

impl Requests {
    /// The request that was sent at this time. One that is not known begins now.
    pub fn find(&mut self, sent: SystemTime, policy: &Policy) -> Arc<Request> {
        if let Some((_, request)) = self.0.iter().rfind(|(time, _)| *time == sent) {
            return Arc::clone(request);
        }
        let tick = policy.now() + 1;
        let is_busy = |time: SystemTime| sent.duration_since(time).is_ok_and(|ago| ago < REST);
        let first_busy = self.0.iter().find(|(time, _)| is_busy(*time));
        let request = Arc::new(Request {
            tick,
            busy_since: first_busy.map_or(tick, |(_, request)| request.tick),
            new_text: policy.new_text_pause(),
            progress: Mutex::default(),
        });
        if self.0.len() == KNOWN {
            self.0.pop_front();
        }
        self.0.push_back((sent, Arc::clone(&request)));
        request
    }
}

impl Request {
    /// A number from 0 to 1 that is the same for all its blocks, and another for the next request.
    pub fn chance(&self) -> f64 {
        // SplitMix64.
        let mut bits = self.tick.cast_unsigned().wrapping_add(0x9e37_79b9_7f4a_7c15);
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (bits >> 40) as f64 / f64::from(1 << 24)
    }
}
