//! Why no rows were found: from the tiers' evidence, and the prompts that this process has seen.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kvkeep_engine::counters::Reason;
use kvkeep_engine::folder::Excerpt;
use kvkeep_engine::{Prefix, Store};

use crate::journal::{Destination, MissRecord};
use crate::snapshot::{Miss, Request};
use crate::speller::{self, Speller};

/// So many tokens in common are taken for the same text. Fewer are chance, or a chat template.
const TELLING_TOKENS: usize = 16;
/// All prompts of a model may have their first token in common.
const MIN_SHARED_TOKENS: usize = 2;
/// The most prompts that are remembered, and the most tokens in them.
const MAX_PROMPTS: usize = 256;
const MAX_TOKENS: usize = 1 << 20;
/// A folder whose budget is less than a conversation keeps its start, up to about this many blocks
/// before the budget's end.
const SLACK_BLOCKS: usize = 2;

/// A request that has ended.
pub struct Report {
    /// It has no miss yet.
    pub request: Request,
    /// What is known of that.
    pub cause: MissCause,
    /// How long it took to compute its tokens.
    pub compute_time: Duration,
    /// Its process's cache, if there is one.
    pub destination: Option<Destination>,
}

/// What is known of a request's miss when it ends.
pub enum MissCause {
    /// The miss is fully known, or there was none.
    Known(Option<Miss>),
    /// Only the row at which the lookup ended is known, so the tiers have to be asked.
    Open(Box<MissQuery>),
}

/// A prompt whose rows were not found from some row on.
pub struct MissQuery {
    /// Its model's vocabulary.
    pub speller: Speller,
    /// The whole prompt.
    pub prefix: Prefix,
    /// The first row that was not found.
    pub row: usize,
    /// When the prompt began and ended.
    pub time: (Instant, Instant),
    /// Whether its rows are saved as a matter of course, so that a later miss has lost them.
    pub is_saved: bool,
}

/// The prompts that this process has computed, the oldest first, each with when it ended if it was
/// saved. They explain the misses that leave no trace in a tier: an expiry, a GPU's pool, a salt or
/// an adapter.
#[derive(Default)]
pub(crate) struct RecentPrompts(VecDeque<(Prefix, Option<Instant>)>);

impl RecentPrompts {
    /// Completes a request's miss, if it has one. `store` has the tiers that were asked.
    pub fn explain(&mut self, report: Report, store: Option<&Store>) -> MissRecord<Excerpt> {
        let Report { mut request, cause, compute_time, .. } = report;
        let mut difference = None;
        request.miss = match (cause, store) {
            (MissCause::Known(miss), _) => miss,
            (MissCause::Open(query), None) => Some(Miss::at(query.row, Reason::NewText)),
            (MissCause::Open(query), Some(store)) => {
                let (miss, other) = self.find_cause(&query, store);
                let MissQuery { speller, prefix, row, time, is_saved } = *query;
                // A tenant's text is not for whoever looks after the folder.
                let is_salted = prefix.key(0) != prefix.root();
                let other = other.filter(|_| !is_salted);
                difference = other.and_then(|it| speller.difference(store, [&it, &prefix], row));
                self.remember(prefix, is_saved.then_some(time.1));
                Some(miss)
            }
        };
        let needed_bytes = store.and_then(|store| bytes_over_budget(store, &request));
        MissRecord {
            request,
            compute_time,
            needed_bytes,
            difference: difference.unwrap_or_default(),
        }
    }

    /// The miss, with the text that it has diverged from, if it has. The prompt's own rows may have
    /// been saved by now, so their presence says nothing.
    fn find_cause(&self, query: &MissQuery, store: &Store) -> (Miss, Option<Prefix>) {
        let &MissQuery { ref prefix, row, time, .. } = query;
        // The host may have cut the sequence since the lookup.
        let row = row.min(prefix.len());
        // The last token is never looked up.
        let telling = (row + TELLING_TOKENS).min(prefix.len().saturating_sub(1)).max(row + 1);
        let shared = Vec::from_iter(self.0.iter().map(|(other, _)| other.shared_len(prefix)));
        let seen = || self.0.iter().zip(shared.iter().copied());

        let was_saved = |saved: Option<Instant>| saved.is_some_and(|saved| saved <= time.0);
        if seen().any(|((_, saved), shared)| shared >= telling && was_saved(*saved))
            || store.has_evicted(prefix, row)
        {
            return (Miss::at(row, Reason::Evicted), None);
        }
        let text = prefix.tokens().get(..telling).unwrap_or(prefix.tokens());
        // Media chunks have the same tokens whatever they show, and approximate marks are no
        // setting.
        let is_exact =
            |it: &Prefix| !it.marks().iter().any(|it| it.is_approximate() && it.row <= row);
        let is_twin = |(other, shared): (&Prefix, usize)| {
            shared <= row
                && other.tokens().starts_with(text)
                && text[shared..].iter().all(|token| *token >= 0)
                && is_exact(other)
                && is_exact(prefix)
        };
        let twin = seen().map(|((other, _), shared)| (other, shared)).rfind(|it| is_twin(*it));
        let setting = match twin {
            Some((twin, _)) if twin.root() == prefix.root() => Some("adapters or salt"),
            _ => store.other_setting(prefix, text.len()).or(twin.map(|_| "another context")),
        };
        if let Some(setting) = setting {
            return (Miss::at(row, Reason::OtherSettings).with(setting), None);
        }
        if !(MIN_SHARED_TOKENS..prefix.len()).contains(&row) {
            return (Miss::at(row, Reason::NewText), None);
        }
        let recent = || seen().rfind(|((other, _), shared)| *shared == row && other.len() > row);
        let other = store.other_way(prefix, row, speller::MAX_TOKENS);
        let other = other.or_else(|| recent().map(|((other, _), _)| other.clone()));
        (Miss::at(row, if other.is_some() { Reason::Diverged } else { Reason::NewText }), other)
    }

    fn remember(&mut self, prefix: Prefix, saved: Option<Instant>) {
        // A conversation's last turn stands for the earlier ones.
        self.0.retain(|(other, _)| other.shared_len(&prefix) < other.len());
        self.0.push_back((prefix, saved));
        let mut tokens: usize = self.0.iter().map(|(prefix, _)| prefix.len()).sum();
        while tokens > MAX_TOKENS || self.0.len() > MAX_PROMPTS {
            tokens -= self.0.pop_front().map_or(0, |(prefix, _)| prefix.len());
        }
    }
}

/// What a request's rows take, if it has missed because the folder cannot hold that much.
fn bytes_over_budget(store: &Store, request: &Request) -> Option<u64> {
    let Miss { reason, token, .. } = *request.miss.as_ref()?;
    let is_over = |tokens| store.bytes_over_budget(tokens).is_some();
    let is_the_cause = match reason {
        Reason::Evicted | Reason::NoCheckpoint => true,
        // Rows that never fitted have left no trace.
        Reason::NewText => {
            let row = token as usize;
            !is_over(row) && is_over(row + SLACK_BLOCKS * store.block_size())
        }
        _ => false,
    };
    store.bytes_over_budget(request.tokens as usize).filter(|_| is_the_cause)
}

#[cfg(test)]
mod tests {
    use kvkeep_engine::Key;
    use kvkeep_engine::config::Config;
    use kvkeep_engine::tier::{Access, Block, Put, Tier};

    use super::*;

    #[test]
    fn a_lookup_that_ended_behind_a_stored_prompt_is_a_miss_at_its_end() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(&Config::new(dir.path().into())).unwrap();
        let mut prefix = Prefix::new(Key([0; 32]));
        prefix.extend(&[1, 2, 3, 4]);
        let root = prefix.root();
        let id = prefix.block_at(0);
        let tokens = prefix.tokens();
        let block = Block { root, id, parent_link: Default::default(), tokens, payload: &[0; 64] };
        let put = store.folder().put(&block, &Access::at(std::time::SystemTime::now()));
        assert_eq!(put.unwrap(), Put::Stored);

        let time = (Instant::now(), Instant::now());
        let query =
            MissQuery { speller: Speller::new(|_| None), prefix, row: 9, time, is_saved: true };
        let (miss, _) = RecentPrompts::default().find_cause(&query, &store);
        assert_eq!(miss, Miss::at(4, Reason::NewText));
    }
}
