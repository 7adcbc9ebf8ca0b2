//! Seeded random calls of a server, with failures, against each kind of memory and without llama.cpp.
//!
//! `KVKEEP_MODEL_OPERATIONS` is the number of calls over all kinds. `KVKEEP_MODEL_SEED` runs just one
//! seed, and prints its calls.

macro_rules! trace {
    ($($line:tt)+) => {
        if crate::ONLY_SEED.is_some() {
            println!($($line)+);
        }
    };
}

mod conversations;
mod fake_head;
mod fake_host;
mod memory;
mod model;
mod server;

use std::env;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use kvkeep_engine::WindowSpan;
use kvkeep_engine::config::Config;

use crate::model::Kind;
use crate::server::Server;

const KINDS: u64 = 10;
const OPERATIONS_PER_SEED: u64 = 500;

const PLAIN: Kind = Kind {
    has_rows: true,
    window: None,
    has_all_cells: false,
    is_recurrent: false,
    keeps_past_states: false,
    is_whole: false,
};
const WINDOW: Option<WindowSpan> = Some(WindowSpan { tokens: 24, is_chunked: false });

static ONLY_SEED: LazyLock<Option<u64>> = LazyLock::new(|| number("KVKEEP_MODEL_SEED"));

fn number(variable: &str) -> Option<u64> {
    env::var(variable).ok().map(|text| text.parse().unwrap())
}

fn check(kind: Kind) {
    let seeds =
        number("KVKEEP_MODEL_OPERATIONS").unwrap_or(100_000).div_ceil(KINDS * OPERATIONS_PER_SEED);
    let mut sent = 0;
    let mut computed = 0;
    for seed in ONLY_SEED.map_or(0..seeds, |seed| seed..seed + 1) {
        let mut server = Server::new(kind, seed);
        let run = || {
            for _ in 0..OPERATIONS_PER_SEED {
                server.operate();
            }
            server.audit();
        };
        assert!(
            panic::catch_unwind(AssertUnwindSafe(run)).is_ok(),
            "KVKEEP_MODEL_SEED={seed} fails"
        );
        sent += server.sent_tokens;
        computed += server.computed_tokens;
    }
    // A cache that does nothing would give the right answers too.
    assert!(
        ONLY_SEED.is_some() || computed < sent * 9 / 10,
        "{computed} of {sent} tokens were computed"
    );
}

/// Without a deadline the caller makes its own file calls, so that a seed always plays alike.
fn config(dir: &Path) -> Config {
    Config { disk_deadline: Duration::MAX, ..Config::new(dir.into()) }
}

#[test]
fn paged_rows_are_those_of_their_prefix() {
    check(PLAIN);
}

#[test]
fn so_are_those_beside_a_sliding_window() {
    check(Kind { window: WINDOW, ..PLAIN });
}

#[test]
fn so_are_those_beside_a_chunked_window() {
    check(Kind { window: Some(WindowSpan { tokens: 32, is_chunked: true }), ..PLAIN });
}

#[test]
fn so_are_those_beside_a_window_with_all_cells() {
    check(Kind { window: WINDOW, has_all_cells: true, ..PLAIN });
}

#[test]
fn so_are_those_beside_recurrent_state() {
    check(Kind { is_recurrent: true, ..PLAIN });
}

#[test]
fn so_are_those_beside_a_window_and_recurrent_state() {
    check(Kind { window: WINDOW, is_recurrent: true, ..PLAIN });
}

#[test]
fn so_is_a_window_without_paged_rows() {
    check(Kind { has_rows: false, window: WINDOW, ..PLAIN });
}

#[test]
fn so_is_recurrent_state_without_paged_rows() {
    check(Kind { has_rows: false, is_recurrent: true, ..PLAIN });
}

#[test]
fn so_are_those_beside_recurrent_state_that_is_rolled_back() {
    check(Kind { is_recurrent: true, keeps_past_states: true, ..PLAIN });
}

#[test]
fn so_is_a_memory_that_is_kept_whole() {
    check(Kind { window: WINDOW, is_recurrent: true, is_whole: true, ..PLAIN });
}
