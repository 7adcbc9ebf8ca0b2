//! Brings a folder that is far over its budget back within it, in short steps between other work.

use std::time::Duration;
use std::{io, thread};

use super::budget::{Evictor, Round, Search, Shrink};
use super::{Folder, ledger};
use crate::eviction;
use crate::tier::Tier;

/// What came of a step.
enum Step {
    /// The next is due after this pause, in which others get the ledger's lock.
    GoesOn(Duration),
    /// It has ended, and freed this many bytes for the budget's sake.
    Ended(u64),
}

impl Folder {
    /// Drops blocks until the folder is within its budget, and returns how many bytes that freed.
    pub fn trim(&self) -> io::Result<u64> {
        self.start_shrinking()?;
        loop {
            let step = self.shrink_step(&mut self.evictor.lock())?;
            match step {
                Step::GoesOn(pause) => thread::sleep(pause),
                Step::Ended(freed) => return Ok(freed),
            }
        }
    }

    /// Has [`Self::maintain`] do what [`Self::trim`] does.
    pub(crate) fn start_shrinking(&self) -> io::Result<()> {
        self.evictor.lock().shrink.get_or_insert_with(Shrink::new);
        self.with_ledger(|_| self.sweep_temp_files())
    }

    /// Advances a victim scan or a shrink by one step, and starts a scan if `should_scan`. Returns
    /// the pause before the next step, if there is one.
    pub(crate) fn maintain(&self, should_scan: bool) -> io::Result<Option<Duration>> {
        let evictor = &mut *self.evictor.lock();
        if let Some(shrink) = &mut evictor.shrink {
            shrink.needs_scan |= should_scan;
            return match self.shrink_step(evictor)? {
                Step::GoesOn(pause) => Ok(Some(pause)),
                Step::Ended(0) => Ok(None),
                Step::Ended(freed) => {
                    let budget = self.budget();
                    log::info!(
                        "dropped {freed} bytes from the folder to fit --disk, which is {budget}"
                    );
                    Ok(None)
                }
            };
        }
        if !should_scan && !evictor.is_scanning() {
            return Ok(None);
        }
        self.read_pins();
        let has_ended = self.scan_step(evictor, super::victim_scan::STEP_FILES)?;
        Ok((!has_ended).then_some(Duration::ZERO))
    }

    /// An error ends the shrink. The next write that finds the folder too large starts another.
    fn shrink_step(&self, evictor: &mut Evictor) -> io::Result<Step> {
        let Some(&Shrink { began, mut progress, needs_scan }) = evictor.shrink.as_ref() else {
            return Ok(Step::Ended(0));
        };
        self.read_pins();
        let path = eviction::Path::default();
        // A victim scan that has begun comes first, or it would count files that are dropped behind
        // it.
        let is_scanning = needs_scan || evictor.is_scanning();
        let mut search = Search::for_shrink(self, evictor, &path, &mut progress);
        let round = match is_scanning {
            true => search.scan().map(|()| Round::Paused),
            false => self.with_ledger(|locked| search.round(locked, || Ok(()))),
        };
        evictor.shrink = None;
        let needs_scan = match round? {
            Round::Paused => false,
            Round::NeedsScan => true,
            Round::Fits(()) | Round::Full => {
                self.with_ledger(|locked| locked.fit(self.history()))?;
                return Ok(Step::Ended(progress.freed));
            }
        };
        evictor.shrink = Some(Shrink { began, progress, needs_scan });
        Ok(Step::GoesOn(2 * ledger::POLL))
    }
}
