//! A decode with `--reuse shifted`: moved runs are restored, and what lies between them is decoded
//! as usual.

use kvkeep_engine::config::{Config, Reuse};

use super::ahead::Ahead;
use super::{Control, FATAL, Keeper};
use crate::api::{Batch, Entry};
use crate::attach::Attachment;
use crate::session::{Setting, Shifting, Step};

/// Fewer rows before a run are computed without a word to other processes.
const MIN_LEASED_ROWS: usize = 256;

impl Keeper {
    /// How a context shifts, if it is to and can. If it cannot, the log says why.
    pub(super) fn choose_shifting(
        &self,
        config: &Config,
        attachment: &Attachment,
    ) -> Option<Shifting> {
        let reason = match (config.reuse, &attachment.cannot_shift) {
            (Reuse::Exact, _) => return None,
            _ if self.control != Control::Automatic => "it is attached through the API",
            (_, Some(reason)) => reason,
            (_, None) => return Some(Shifting::new(config)),
        };
        log::info!("this context cannot shift, so it gets exact reuse: {reason}");
        None
    }

    /// Takes each prompt up to the end of its last moved run, and then decodes all that is left.
    pub(super) fn decode_shifting(
        &mut self,
        mut batch: Batch,
        setting: Setting,
        real: impl FnOnce() -> i32,
    ) -> i32 {
        let (context, by_sequence, mut ahead) =
            (self.context, batch.by_sequence(), Ahead::default());
        let led = by_sequence.values().try_for_each(|indices| {
            let entries = Vec::from_iter(indices.iter().map(|&index| batch.entries[index].clone()));
            let mut done = 0;
            let outcome = self.recompute_tail(&entries, setting).and_then(|()| {
                self.move_runs(&entries, &mut done, setting, by_sequence.len() == 1)
            });
            ahead.add(&batch, &indices[..done]);
            outcome
        });
        if let Err(status) = led {
            return self.conclude(ahead, status);
        }
        let skipped = ahead.skipped();
        skipped.remove_from(&mut batch.entries);
        let rest = (!skipped.is_empty()).then(|| batch.entries.clone());
        self.forget_outputs();
        let status = if rest.as_ref().is_some_and(Vec::is_empty) {
            0
        } else {
            let prompts = self.take_turn(&batch, Some(setting));
            let real = || rest.map_or_else(real, |rest| context.decode(&rest));
            self.decode_sharing(batch, &prompts, Some(setting), real)
        };
        self.conclude(ahead, status)
    }

    /// Counts in `done` how many of a sequence's entries have their rows. An error is the status of
    /// a decode that failed.
    fn move_runs(
        &mut self,
        entries: &[Entry],
        done: &mut usize,
        setting: Setting,
        is_alone: bool,
    ) -> Result<(), i32> {
        loop {
            let (rest, is_first) = (&entries[*done..], *done == 0);
            let step = self.with_session(|session| Ok(session.next_step(rest, setting, is_first)));
            let rows = match step.flatten() {
                Some(Step::Decode(rows)) => {
                    if is_alone && rows >= MIN_LEASED_ROWS {
                        let gap = Batch { entries: rest[..rows].into(), ..Batch::default() };
                        self.take_turn(&gap, Some(setting));
                    }
                    self.decode_part(&rest[..rows], Some(setting)).map(|()| rows)?
                }
                Some(Step::Move(run)) => {
                    self.with_session(|s| s.move_in(rest, setting, &run)).unwrap_or(0)
                }
                None => 0,
            };
            if rows == 0 {
                return Ok(());
            }
            *done += rows;
        }
    }

    fn recompute_tail(&mut self, entries: &[Entry], setting: Setting) -> Result<(), i32> {
        let tail = self.with_session(|session| Ok(session.uncover_tail(entries, setting)));
        // They take the cells that were just freed, so this is no failure that a retry mends.
        tail.flatten()
            .unwrap_or_default()
            .chunks(self.context.batch_size())
            .try_for_each(|part| self.decode_part(part, Some(setting)).or(Err(FATAL)))
    }
}
