//! Tells kvkeep's hits from the server's own.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use kvkeep_engine::folder;

/// kvkeep's account of the prompt tokens that the servers have passed to llama.cpp.
#[derive(Clone, Copy, Default)]
pub struct Reuse {
    pub restored: u64,
    pub shifted: u64,
    /// It lacks the prompts that passed through, and has a draft model's too.
    pub computed: u64,
}

impl Reuse {
    /// A cache folder's totals.
    pub fn of_folder(dir: &Path) -> Result<Self> {
        let read = || {
            ensure!(dir.is_dir(), "there is no such folder");
            let stats = folder::stats(dir)?;
            Ok(Self {
                restored: stats.tokens_restored,
                shifted: stats.tokens_shifted,
                computed: stats.tokens_computed,
            })
        };
        read().with_context(|| format!("cannot read the counters in {}", dir.display()))
    }

    pub fn since(self, earlier: Self) -> Self {
        Self {
            restored: self.restored.saturating_sub(earlier.restored),
            shifted: self.shifted.saturating_sub(earlier.shifted),
            computed: self.computed.saturating_sub(earlier.computed),
        }
    }

    /// The tokens that kvkeep has spared the servers.
    pub fn tokens(self) -> u64 {
        self.restored + self.shifted
    }

    /// How many were really computed of the tokens that the replies do not call cached.
    ///
    /// Whether a reply counts kvkeep's hits as cached depends on the server's build, and it does not
    /// say. So this takes the reading that is nearest to kvkeep's own count.
    pub fn computed_of(self, uncached: u64) -> u64 {
        let unreported = [0, self.shifted, self.tokens()];
        let readings = unreported.into_iter().filter_map(|hits| uncached.checked_sub(hits));
        readings.min_by_key(|reading| reading.abs_diff(self.computed)).unwrap_or(uncached)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hit_is_taken_off_once_whether_or_not_the_replies_have_it() {
        // kvkeep's own count may be somewhat off.
        for computed in [50, 45, 60] {
            let reuse = Reuse { restored: 700, shifted: 30, computed };
            assert_eq!([780, 80, 50].map(|uncached| reuse.computed_of(uncached)), [50; 3]);
        }
        let small_hit = Reuse { restored: 20, shifted: 0, computed: 900 };
        assert_eq!([920, 900].map(|uncached| small_hit.computed_of(uncached)), [900; 2]);
        assert_eq!(Reuse::default().computed_of(900), 900);
    }
}
