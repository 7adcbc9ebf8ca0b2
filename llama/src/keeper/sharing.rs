//! Has a cold prefix computed once, where several sequences or processes want it at the same time.

use std::cmp::Reverse;

use super::{Control, Keeper};
use crate::api::{Batch, Entry, Positions};
use crate::session::{Edit, Prompt, Setting, Skipped};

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
    /// one of them, where the others then find them. None wants output, so one decode still has all.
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
        let (context, by_sequence) = (self.context, batch.by_sequence());
        let (mut taken, mut ahead) = (Vec::new(), Vec::new());
        let led = prompts.iter().enumerate().try_for_each(|(rank, prompt)| {
            let forks =
                self.with_session(|session| Ok(session.forks(prompt, &prompts[rank + 1..])));
            let Some(fork) = forks.and_then(|mut forks| forks.pop()) else { return Ok(()) };
            let indices = &by_sequence[&prompt.seq][..fork.row - prompt.start];
            let entries = Vec::from_iter(indices.iter().map(|&index| batch.entries[index].clone()));
            let part = Batch { entries: entries.clone(), ..Batch::default() };
            match self.run(part, setting, || context.decode(&entries)) {
                0 => ahead.push((prompt.seq, entries[0].position)),
                status => return Err(status),
            }
            taken.extend_from_slice(indices);
            Ok(())
        });
        let skipped = Skipped::of(taken);
        let status = led.err().unwrap_or_else(|| self.decode_rest(batch, &skipped, setting, real));
        if status == 0 {
            self.outputs.leave_out(&skipped);
            return 0;
        }
        // The host is going to retry from where it was, and will find these rows in the cache.
        for (seq, position) in ahead {
            self.tell_session(|session| session.edit(Edit::Remove(seq, Positions(position.0, -1))));
            context.remove_from(seq, position);
        }
        status
    }
}
