//! Has a cold prefix computed once, where several sequences or processes want it at the same time.

mod peers;
mod prompt;

use std::cmp::Reverse;

pub use self::prompt::{BranchPoint, MIN_SHARED_ROWS, Prompt};
use crate::batch::{Batch, DecodeMode, Entry};
use crate::error::Result;
use crate::manager::CacheManager;
use crate::pending::Pending;
use crate::reservation::{self, Plans};

/// The prompts in a batch, the longest first, once no other process is worth waiting for. `prompt_of`
/// gets each sequence's entries.
pub fn wait_for_peers(
    manager: &mut CacheManager,
    batch: &Batch,
    prompt_of: impl Fn(&mut CacheManager, Vec<Entry>, DecodeMode) -> Option<Prompt>,
) -> Vec<Prompt> {
    let has_prompt = !manager.options.on_request && batch.entries.iter().any(|entry| !entry.output);
    let Some(mode) = batch.mode.filter(|_| has_prompt) else { return Vec::new() };
    let parts = batch.by_sequence();
    let sequences = parts.len();
    let mut prompts =
        Vec::from_iter(parts.into_values().filter_map(|it| prompt_of(manager, it, mode)));
    prompts.sort_by_key(|prompt| Reverse(prompt.prefix.len()));
    // Any other sequence is generating, or at least has nothing to gain.
    let may_wait = prompts.len() == sequences;
    manager.cache.ask(|cache| peers::wait_or_lease(cache, &mut prompts, may_wait));
    prompts
}

/// The `prompt_of` for a model without checkpoints.
pub fn paged_prompt(
    manager: &mut CacheManager,
    entries: Vec<Entry>,
    mode: DecodeMode,
) -> Option<Prompt> {
    manager.cache.ask(|cache| Prompt::of(cache, entries, mode))?
}

/// On a model without checkpoints: computes the cold rows that prompts have in common for one of
/// them, where the others then find them. Returns the prompts' plans, if those still hold.
pub fn compute_common_rows(
    manager: &mut CacheManager,
    pending: &mut Pending<'_>,
    prompts: Vec<Prompt>,
) -> Result<Plans> {
    // The rows of an image cannot be taken back one by one.
    let mode = pending.batch.mode.filter(|_| !pending.batch.has_embeddings());
    let mut has_computed = false;
    for (rank, prompt) in prompts.iter().enumerate() {
        let points = manager.cache.ask(|cache| prompt.branch_points(cache, &prompts[rank + 1..]));
        let Some((last, mode)) = points.and_then(|mut points| points.pop()).zip(mode) else {
            continue;
        };
        let own = pending.batch.entries.iter().filter(|entry| entry.seq == prompt.seq);
        let common = Vec::from_iter(own.take(last.row - prompt.start).cloned());
        reservation::decode_own(manager, &common, mode)?;
        pending.take_first(prompt.seq, common.len());
        has_computed = true;
    }
    Ok(prompts
        .into_iter()
        .filter(|_| !has_computed)
        .filter_map(|it| Some((it.seq, it.plan?)))
        .collect())
}
