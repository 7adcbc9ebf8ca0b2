//! A tier's clock, and what it learns from its traffic: how far pauses predict anything, and what to
//! expect of new text.
//!
//! Time is counted in ticks, one for each request that writes to the tier, so neither a quiet week
//! nor a wrong clock moves it.

use std::mem;

use super::pause::requests_in;
use super::{Evicted, Order, Pause, Priority};

/// Text that nobody has come back to is expected later than is usual: by this many levels where all
/// text is new, and by half as many where a quarter is.
const NEW_TEXT_LEVELS: f32 = 54.0;

/// What a new tier assumes.
const FIRST_PAUSE: f32 = 15.0;
const FIRST_TRUST: f32 = -0.5;
/// Running means forget what lies back by about so many budgets' worth of blocks.
const PAUSES_MEMORY: f64 = 0.28;
const VICTIMS_MEMORY: f64 = 0.33;
const NEW_SHARE_MEMORY: f64 = 2.0;

const MIN_TRUST: f32 = -3.5;
const MAX_TRUST: f32 = 3.0;
/// A block is a near miss if it is wanted within this part of the usual pause after it was dropped.
const NEAR_MISS: f64 = 0.75;
/// How far trust moves for a budget's worth of near misses, each one level from the usual victim.
const LEARNING_RATE: f64 = 0.5;
/// Trust also falls by this part of the square of that distance. Where near misses are of all kinds
/// alike, pauses predict nothing, and it would else drift.
const DOUBT: f32 = 0.02;
/// The most that one request moves it, since a long conversation is many near misses at once.
const MAX_LESSON: f32 = 0.33;

/// The clock's bits below a tick hold this number. A ledger of the first release has others there,
/// and other fields behind them.
const TAG: u64 = 0x5_eed1;
const TAG_BITS: u32 = 20;

/// A tier's clock, and what it has learned.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Policy {
    clock: u64,
    /// The logarithm of [`Order::scale`] over the usual pause. At its lowest, the order is close to
    /// that of use.
    trust: f32,
    /// The mean level of the pauses after which blocks were used again.
    usual_pause: f32,
    /// The mean level of the victims' pauses.
    victims_pause: f32,
    /// The share of the rows in requests that were never seen before.
    new_share: f32,
}

impl Policy {
    /// A policy that has learned nothing, and whose clock starts at `tick`.
    pub fn starting_at(tick: i64) -> Self {
        Self {
            clock: tick.cast_unsigned() << TAG_BITS | TAG,
            trust: FIRST_TRUST,
            usual_pause: FIRST_PAUSE,
            victims_pause: FIRST_PAUSE + NEW_TEXT_LEVELS,
            new_share: 1.0,
        }
    }

    /// One that was read from a file keeps only its clock, unless all of it makes sense.
    pub fn checked(self) -> Self {
        let levels = 0.0..=f32::from(Pause::LEVELS);
        let is_sound = self.clock % (1 << TAG_BITS) == TAG
            && (MIN_TRUST..=MAX_TRUST).contains(&self.trust)
            && levels.contains(&self.usual_pause)
            && levels.contains(&self.victims_pause)
            && (0.0..=1.0).contains(&self.new_share);
        if is_sound { self } else { Self::starting_at(self.now()) }
    }

    /// The tick of the latest request that has written.
    pub fn now(&self) -> i64 {
        (self.clock >> TAG_BITS).cast_signed()
    }

    pub fn order(&self) -> Order {
        let scale = f64::from(self.trust).exp() * requests_in(self.usual_pause.into());
        Order { now: self.now(), scale }
    }

    /// The pause that is assumed for text that nobody has come back to.
    pub(super) fn new_text_pause(&self) -> Pause {
        Pause::at((self.usual_pause + NEW_TEXT_LEVELS * self.new_share.sqrt()) as u8)
    }

    /// Records that the request of this tick writes.
    pub(super) fn advance_to(&mut self, tick: i64) {
        self.clock = self.now().max(tick).cast_unsigned() << TAG_BITS | TAG;
    }

    /// Records that this share of the budget was used again, after a pause of this level.
    pub(super) fn observe(&mut self, share: f64, level: f64) {
        follow(&mut self.usual_pause, level.min(Pause::LEVELS.into()), share / PAUSES_MEMORY);
        follow(&mut self.new_share, 0.0, share / NEW_SHARE_MEMORY);
    }

    /// Records that new rows came in, which take this share of the budget.
    pub(super) fn admit(&mut self, share: f64) {
        follow(&mut self.new_share, 1.0, share / NEW_SHARE_MEMORY);
    }

    /// Records that a block came back, which takes this share of the budget. `taught` is how far its
    /// request has moved trust.
    ///
    /// If near misses had shorter pauses than victims usually have, pauses should have weighed
    /// more, and if longer, less. At the balance, all kinds of victim are equally missed.
    pub(super) fn readmit(&mut self, share: f64, evicted: Evicted, taught: &mut f32) {
        if (evicted.age as f64) < NEAR_MISS * requests_in(self.usual_pause.into()) {
            let shorter_by = self.victims_pause - f32::from(evicted.priority.pause.level());
            let lesson = (LEARNING_RATE * share) as f32 * (shorter_by - DOUBT * shorter_by.powi(2));
            let before = mem::replace(taught, (*taught + lesson).clamp(-MAX_LESSON, MAX_LESSON));
            self.trust = (self.trust + *taught - before).clamp(MIN_TRUST, MAX_TRUST);
        }
    }

    /// Records that a block was dropped, which took this share of the budget.
    pub fn evict(&mut self, share: f64, priority: Priority) {
        follow(&mut self.victims_pause, priority.pause.level().into(), share / VICTIMS_MEMORY);
    }
}

fn follow(mean: &mut f32, value: f64, weight: f64) {
    *mean += (weight.min(1.0) * (value - f64::from(*mean))) as f32;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_of_the_first_release_keeps_its_clock_alone() {
        let words = [(1234 << TAG_BITS) + 99, 0.0_f64.to_bits(), 12.5_f64.to_bits()];
        let policy = bytemuck::cast::<_, Policy>(words).checked();
        assert_eq!(bytemuck::bytes_of(&policy), bytemuck::bytes_of(&Policy::starting_at(1234)));
    }

    #[test]
    fn what_was_learned_is_kept_unless_it_is_no_number() {
        let trust = |trust| Policy { trust, ..Policy::starting_at(7) }.checked().trust;
        assert_eq!([1.0, f32::NAN].map(trust), [1.0, FIRST_TRUST]);
    }
}
