//! Has a cold prefix computed once, where several sequences or processes want it at the same time.

use std::cmp::Reverse;

use super::ahead::Ahead;
use super::{Control, Keeper};
use crate::api::{Batch, Entry};
use crate::session::{Prompt, Setting};

impl Keeper {
    /// The prompts in a batch, the longest first, once no other process is worth waiting for.
    pub(super) fn take_turn(&mut self, batch: &Batch, setting: Option<Setting>) -> Vec<Prompt> {
        let has_prompt =
            self.control == Control::Automatic && batch.entries.iter().any(|entry| !entry.output);
        let Some(setting) = setting.filter(|_| has_prompt) else { return Vec::new() };
        let mut prompts = match self.debts.terms {
            Some(_) => self.texts_in(batch, setting),
            None => self.with_session(|s| Ok(s.prompts(batch, setting))).unwrap_or_default(),
        };
        prompts.sort_by_key(|prompt| Reverse(prompt.prefix.len()));
        // Any other sequence is generating, or at least has nothing to gain.
        let may_wait = prompts.len() == batch.by_sequence().len();
        self.tell_session(|session| session.take_turn(&prompts, may_wait));
        prompts
    }

    /// A decode on a model without checkpoints. Cold rows that prompts share are computed ahead for
    /// one of them, where the others then find them.
    pub(super) fn decode_sharing(
        &mut self,
        batch: Batch,
        prompts: &[Prompt],
        setting: Option<Setting>,
        real: impl FnOnce() -> i32,
    ) -> i32 {
        // The rows of an image cannot be taken back one by one.
        if prompts.len() < 2 || batch.entries.iter().any(Entry::is_embedding) {
            return self.run(batch, setting, real);
        }
        let (by_sequence, mut ahead) = (batch.by_sequence(), Ahead::default());
        let led = prompts.iter().enumerate().try_for_each(|(rank, prompt)| {
            let forks =
                self.with_session(|session| Ok(session.forks(prompt, &prompts[rank + 1..])));
            let Some(fork) = forks.and_then(|mut forks| forks.pop()) else { return Ok(()) };
            let indices = &by_sequence[&prompt.seq][..fork.row - prompt.start];
            let entries = Vec::from_iter(indices.iter().map(|&index| batch.entries[index].clone()));
            self.decode_part(&entries, setting).map(|()| ahead.add(&batch, indices))
        });
        let skipped = ahead.skipped();
        let status = led.err().unwrap_or_else(|| self.decode_rest(batch, &skipped, setting, real));
        self.conclude(ahead, status)
    }
}
