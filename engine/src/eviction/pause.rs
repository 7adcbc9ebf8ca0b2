//! A block's usual pause: how many other requests come between two that use it.

/// A pause doubles every so many levels.
const LEVELS_PER_DOUBLING: f64 = 6.0;
/// What level 0 stands for, in requests: that of two requests in a row.
const SHORTEST: f64 = 0.5;

/// The weight of the latest pause in the running mean, if it is longer and if it is shorter. One
/// break says little about a conversation, and one quick turn much.
pub(super) const RISE: f64 = 0.14;
const FALL: f64 = 0.35;

/// Each time that new text doubles its prefix, this part is left of its lead over other new text.
const FADE: f64 = 1.0 / 16.0;
/// That happens in steps at fixed positions, so that the size of blocks does not matter.
const FADES_PER_DOUBLING: f64 = 8.0;
/// A shorter prefix counts as this long.
const MIN_TOKENS: usize = 128;

/// A pause on a logarithmic scale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pause(u8);

impl Pause {
    /// The number of levels.
    pub const LEVELS: u8 = 100;

    /// A level that is too high stands for the highest.
    pub fn at(level: u8) -> Self {
        Self(level.min(Self::LEVELS - 1))
    }

    pub fn level(self) -> u8 {
        self.0
    }

    pub(super) fn longer_by(self, levels: u8) -> Self {
        Self::at(self.0 + levels)
    }

    /// The running mean, once a use has come after so many ticks. `chance`, from 0 to 1, decides
    /// which way it is rounded, so that small steps add up.
    pub(super) fn after(self, ticks: i64, chance: f64) -> Self {
        let latest = level_of(ticks);
        let usual = f64::from(self.0);
        let weight = if latest > usual { RISE } else { FALL };
        Self::at((usual + weight * (latest - usual) + chance) as u8)
    }

    /// That of new text at `start`, behind a block at `parent_start` that has this pause.
    ///
    /// A short addition to a long prefix is a conversation's next turn. A long one to a short prefix
    /// begins another, which nothing tells from other new text.
    pub(super) fn inherited(self, parent_start: usize, start: usize, new_text: Self) -> Self {
        let step = |at: usize| (FADES_PER_DOUBLING * (at.max(MIN_TOKENS) as f64).log2()).floor();
        let doublings = (step(start) - step(parent_start)).max(0.0) / FADES_PER_DOUBLING;
        let lead = f64::from(new_text.0.saturating_sub(self.0)) * FADE.powf(doublings);
        Self(new_text.max(self).0 - lead.round() as u8)
    }
}

/// The level of the pause between two uses that are this many ticks apart.
pub(super) fn level_of(ticks: i64) -> f64 {
    LEVELS_PER_DOUBLING * (1.0 + (ticks - 1).max(0) as f64 / SHORTEST).log2()
}

/// The requests that a level stands for.
pub(super) fn requests_in(level: f64) -> f64 {
    SHORTEST * (level / LEVELS_PER_DOUBLING).exp2()
}
