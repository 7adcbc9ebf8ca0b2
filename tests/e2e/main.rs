//! kvkeep in real programs. Computed tokens are counted below it, and answers are compared with a
//! stock server's by their log-probabilities, since greedy text often survives a wrong cache.

mod adapters;
mod api;
mod budgets;
mod checkpoints;
mod clears;
mod cold;
mod counts;
mod cuda;
mod defrag;
mod doctor;
mod drafts;
mod exports;
mod faults;
mod guards;
mod install;
mod keys;
mod load;
mod media;
mod monitoring;
mod not_finite;
mod pass_through;
mod pools;
mod private;
mod python;
mod q8_0;
mod remote;
mod reserve;
mod restore;
mod router;
mod server_features;
mod serving;
mod shifted;
mod slow_disk;
mod speculation;
mod stored;
mod terminal;
mod traffic;
mod upgrades;
mod upkeep;
mod versions;
mod visibility;
mod vulkan;

use kvkeep_tests::{Cache, Launch, Server, Token, then, words};

/// Computes prompts in a server that is then shut down.
fn fill(launch: &Launch, cache: &Cache, prompts: &[&[Token]]) {
    let server = launch.cached(cache);
    prompts.iter().for_each(|prompt| _ = server.complete(prompt));
    server.stop();
}

/// The main promise: a new process computes only what lies behind the shared prefix, and answers
/// exactly as a stock server does that has the prefix in its slot. Returns that process.
#[track_caller]
fn assert_restores_like_a_warm_slot(launch: &Launch, shared: usize) -> Server {
    let cache = Cache::default();
    let prefix = words(1, shared);
    let first = then(&prefix, 2, 30);
    let second = then(&prefix, 3, 9);

    let stock = launch.stock();
    let cold = stock.complete(&first);
    let warm = stock.complete(&second);
    assert_eq!((cold.computed, warm.computed), (shared + 30, 9), "the control");

    let server = launch.cached(&cache);
    let missed = server.complete(&first);
    assert_eq!(missed.computed, shared + 30);
    missed.assert_equals(&cold);
    server.stop();

    let server = launch.cached(&cache);
    let restored = server.complete(&second);
    assert_eq!(restored.computed, 9);
    restored.assert_equals(&warm);
    let hit = format!("restored {shared} of {} tokens from disk in ", shared + 9);
    assert_eq!((server.logged("restored"), server.logged(&hit)), (1, 1));
    server
}
