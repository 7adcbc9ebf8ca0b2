//! kvkeep under the real llama-server, always as a ratio to a stock server in the same run.
//!
//! `cargo bench -p kvkeep-benches --bench server [-- hits|cold|misses|scaling|bookkeeping|conversation|q8_0|defrag|doors|reordered]`

mod bookkeeping;
mod cold;
mod conversation;
mod defrag;
mod doors;
mod hits;
mod misses;
mod q8_0;
mod reordered;
mod scaling;

use std::time::{Duration, Instant};
use std::{env, thread};

use kvkeep_tests::{Launch, Reply, Server, Token, model};
use serde_json::Value;

fn main() {
    let chosen = Vec::from_iter(env::args().skip(1).filter(|argument| !argument.starts_with('-')));
    let all: [(&str, fn()); 11] = [
        ("hits", hits::run),
        ("drafts", hits::with_draft_heads),
        ("cold", cold::run),
        ("misses", misses::run),
        ("scaling", scaling::run),
        ("bookkeeping", bookkeeping::run),
        ("conversation", conversation::run),
        ("doors", doors::run),
        ("q8_0", q8_0::run),
        ("defrag", defrag::run),
        ("reordered", reordered::run),
    ];
    for (name, run) in all {
        if chosen.is_empty() || chosen.iter().any(|choice| choice == name) {
            run();
        }
    }
}

/// SmolLM2 on every core, in one slot, with nothing between it and kvkeep.
fn launch(arguments: &str) -> Launch {
    let cores = thread::available_parallelism().map_or(1, |cores| cores.get());
    Launch::bare(&model("smollm2"))
        .args(&format!("-t {cores} -np 1 -c 2048 --cache-ram 0 {arguments}"))
}

/// A request and the milliseconds that its client waits for it.
fn timed(server: &Server, prompt: &[Token], mut fields: Value) -> (Reply, f64) {
    // The last request's threads stop spinning, and its rows are saved.
    thread::sleep(Duration::from_millis(300));
    fields["n_probs"] = 0.into();
    let start = Instant::now();
    let reply = server.complete_with(prompt, fields);
    (reply, start.elapsed().as_secs_f64() * 1e3)
}

/// The time in kvkeep's last line about a hit, which must be for this many tokens.
fn restore_ms(server: &Server, tokens: usize) -> f64 {
    hit_ms(&server.lines().pop().unwrap(), tokens)
}

/// The same for a given line.
fn hit_ms(line: &str, tokens: usize) -> f64 {
    assert!(line.starts_with(&format!("restored {tokens} of")), "{line}");
    line.split_once(" in ").and_then(|(_, rest)| rest.split_once(" ms")).unwrap().0.parse().unwrap()
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}
