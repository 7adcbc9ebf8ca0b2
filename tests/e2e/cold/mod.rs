//! A cold prefix that several requests want at the same time.

mod leaders;
mod servers;
mod slots;

use kvkeep_tests::{Launch, Reply, Server, Token, preload, then, wait_until, words};
use serde_json::json;

const PREFIX: usize = 3600;
const QUESTION: usize = 60;
const WAITING: &str = "waiting for another process";

fn launch(model: &str) -> Launch {
    Launch::new(model).args("-fa off -np 1").preload(&preload("hold"))
}

/// Different questions behind one prefix.
fn questions(prefix: usize, count: u64) -> Vec<Vec<Token>> {
    Vec::from_iter((0..count).map(|seed| then(&words(1, prefix), 2 + seed, QUESTION)))
}

/// A reply of one token, so that all that a server counts is prompts.
fn ask(server: &Server, prompt: &[Token]) -> Reply {
    server.complete_with(prompt, json!({"n_predict": 1}))
}

/// What a stock server answers to each prompt.
fn controls(model: &str, prompts: &[Vec<Token>]) -> Vec<Reply> {
    let stock = launch(model).stock();
    prompts.iter().map(|prompt| ask(&stock, prompt)).collect()
}

/// The tokens beyond the least that a model may compute for a shared prefix.
fn allowance(model: &str, server: &Server) -> usize {
    if model == "plain" { 0 } else { server.checkpoint_interval() }
}

fn wait_for_count(server: &Server, tokens: usize) {
    wait_until("compute", || server.counted() >= tokens);
}

fn wait_for_waiting(server: &Server) {
    wait_until("wait", || server.logged(WAITING) > 0 || server.counted() > PREFIX);
    assert_eq!(server.logged(WAITING), 1);
}
