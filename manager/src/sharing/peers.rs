//! Whether a context computes a batch's cold rows itself, or waits for a process that is at it.
//!
//! Only a context without a lease waits, so there can be no cycle.

use std::thread;
use std::time::{Duration, Instant};

use kvkeep_engine::folder::PeerLease;
use kvkeep_engine::tier::Tier;

use super::prompt::{MIN_SHARED_ROWS, Prompt};
use crate::cache::Cache;
use crate::leases::{self, HeldLease};
use crate::tracking::MAX_UNCOMPUTED_TOKENS;

const POLL: Duration = Duration::from_millis(4);
/// Rows are waited for if they are at least one in this many of those that come with them.
const WORTHWHILE_SHARE: usize = 8;
/// A prompt that shares all of a small batch, and at least this much, likely shares far more.
const PROMISING_ROWS: usize = 48;
/// What a token is taken to cost until a batch has been timed: that of a large model on a CPU.
const UNTIMED_TOKEN: Duration = Duration::from_millis(30);
/// The other process may have a longer context, or a busier machine.
const SLACK: u32 = 3;
const MARGIN: Duration = Duration::from_secs(2);

/// How long to wait for this many tokens, rather than compute them.
fn longest_wait(cache: &Cache<'_>, tokens: usize) -> Duration {
    let pace = cache.stats.latest_pace.unwrap_or(UNTIMED_TOKEN);
    pace * SLACK * tokens.min(MAX_UNCOMPUTED_TOKENS) as u32 + MARGIN
}

/// Returns when each prompt's rows are either in the cache, or this context's to compute.
pub fn wait_or_lease(cache: &mut Cache<'_>, prompts: &mut [Prompt], may_wait: bool) {
    if cache.store.folder().budget() == 0
        || may_wait && cache.leases.held.is_empty() && wait(cache, prompts)
    {
        return;
    }
    for prompt in prompts {
        let known = prompt.look_up(cache);
        lease(cache, prompt, known);
    }
}

/// False if it gave up, and has leased nothing.
fn wait(cache: &mut Cache<'_>, prompts: &mut [Prompt]) -> bool {
    let began = Instant::now();
    while let Some(peer) = try_to_lease(cache, prompts) {
        if began.elapsed() > longest_wait(cache, peer.backlog.max(cache.host.limits().batch)) {
            log::info!("another process is too slow with a prompt, so it is computed here too");
            return false;
        }
        // One line for a prompt, however many of its batches wait.
        for Prompt { seq, .. } in &*prompts {
            if cache.stats.waiting.insert(*seq) {
                log::info!("waiting for another process to compute a prompt (sequence {seq})");
            }
        }
        // Two that have both stepped back must not meet again.
        cache.unlocked(|| thread::sleep(POLL.mul_f64(1.0 + fastrand::f64())));
    }
    true
}

/// Leases what is cold, unless there is a peer to wait for and nothing else to compute.
fn try_to_lease(cache: &mut Cache<'_>, prompts: &mut [Prompt]) -> Option<PeerLease> {
    let mut awaited = None;
    let mut cold = Vec::new();
    for prompt in prompts {
        let (known, peer) = look_up(cache, prompt);
        awaited = awaited.or(peer);
        if peer.is_none() && known + MIN_SHARED_ROWS <= prompt.prefix.len() {
            cold.push((&*prompt, known));
        }
    }
    if cold.is_empty() {
        return awaited;
    }
    // There is no lock. Of two processes that lease at once, at least one sees the other.
    for &(prompt, known) in &cold {
        lease(cache, prompt, known);
    }
    leases::wait_until_visible(cache);
    let rivals = cold.iter().map(|&(prompt, known)| peer_to_wait_for(cache, prompt, known));
    let rival = rivals.collect::<Option<Vec<_>>>()?.pop();
    cache.leases.held.clear();
    cache.shared.lease_signal.notify_all();
    rival
}

/// How many of a prompt's rows are known, and what is worth waiting for behind them.
fn look_up(cache: &mut Cache<'_>, prompt: &mut Prompt) -> (usize, Option<PeerLease>) {
    let known = prompt.look_up(cache);
    // With checkpoints, a prompt's end also needs the last of those.
    let needs_checkpoint = !prompt.is_open && cache.layout.state.is_some();
    if known == prompt.prefix.len() && !needs_checkpoint {
        return (known, None);
    }
    match peer_to_wait_for(cache, prompt, known) {
        Some(peer) => (known, Some(peer)),
        None if known == prompt.prefix.len() => (known, None),
        // The rows may have arrived, and their lease gone, between the two looks.
        None => (prompt.look_up(cache), None),
    }
}

fn peer_to_wait_for(cache: &mut Cache<'_>, prompt: &Prompt, known: usize) -> Option<PeerLease> {
    let Cache { store, layout, .. } = *cache;
    // Known rows are of no use without a checkpoint, which may be on its way too.
    let had = if layout.state.is_some() { cache.sequence(prompt.seq).len() } else { known };
    let interval = layout.state.as_ref().map_or(0, |state| state.spacing.interval);
    let is_worth_it = |peer: &PeerLease| {
        let from = had.max(peer.start);
        let Some(gain) = peer.end.checked_sub(from) else { return false };
        let is_fair_share = gain * WORTHWHILE_SHARE >= peer.batch_end - from;
        match peer.branches {
            true => is_fair_share && peer.end - peer.start >= interval,
            false => is_fair_share || prompt.is_open && gain >= PROMISING_ROWS,
        }
    };
    cache.unlocked(|| store.peer_leases(&prompt.prefix)).into_iter().find(is_worth_it)
}

/// Leases the rows of a prompt from `known` on, if the folder is going to get them.
fn lease(cache: &mut Cache<'_>, prompt: &Prompt, known: usize) {
    let Prompt { seq, start, ref prefix, is_open, .. } = *prompt;
    let rows = known..prefix.len();
    let bytes = cache.layout.rows.shape(rows.end).bytes() as u64;
    if rows.is_empty() || bytes > cache.store.folder().budget() {
        return;
    }
    let goes_on =
        |it: &HeldLease| (it.prefix.len()..=prefix.shared_len(&it.prefix)).contains(&start);
    let earlier = cache.leases.held.remove(&seq).filter(goes_on);
    if earlier.is_some() || rows.len() >= MIN_SHARED_ROWS {
        cache.leases.held.insert(seq, HeldLease::new(earlier, prefix.clone(), rows, is_open));
        cache.shared.lease_signal.notify_all();
    }
}
