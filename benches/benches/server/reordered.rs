//! What shifted reuse takes for documents that have changed places, beside a stock prefill.

use std::thread;
use std::time::Duration;

use kvkeep_tests::{Cache, Launch, Server, Token, words};
use serde_json::json;

use crate::median;

const PROMPT: usize = 4000;
const ROUNDS: u64 = 6;

pub fn run() {
    println!("\nCPU time for {PROMPT} tokens of reversed documents, beside a stock prefill\n");
    println!(
        "| Server | Documents | First prompt | Median of the next {} | Tokens computed | A miss |",
        ROUNDS - 1
    );
    println!("|---|---|---|---|---|---|");
    for llama in ["llama", "llama-9222"] {
        // Its one layer is nearly all attention, where short decodes lose the most.
        let launch = Launch::new("rope-single").llama(llama).args("-np 1 -fa on");
        for documents in [1, 5, 10, 20, 60] {
            measure(llama, &launch, documents);
        }
    }
}

fn measure(name: &str, launch: &Launch, count: usize) {
    let cache = Cache::default();
    let stock = launch.stock();
    let shifted = launch.cached_with(&cache, "--reuse shifted");
    let rounds = Vec::from_iter((0..ROUNDS).map(|round| {
        let text = words(100 + round, PROMPT);
        let documents = text.chunks(PROMPT.div_ceil(count));
        let reversed = Vec::from_iter(documents.rev().flatten().copied());
        let (miss, _) = cpu_ms(&shifted, &[words(2 * round, 1), text].concat());
        let prompt = [words(2 * round + 1, 1), reversed].concat();
        let (ours, computed) = cpu_ms(&shifted, &prompt);
        let (prefill, _) = cpu_ms(&stock, &prompt);
        [ours / prefill, 100.0 * computed as f64 / prompt.len() as f64, miss / prefill]
    }));
    let [ratio, share, miss] =
        [0, 1, 2].map(|column| median(rounds[1..].iter().map(|it| it[column])));
    println!("| {name} | {count} | {:.2} | {ratio:.2} | {share:.1}% | {miss:.2} |", rounds[0][0]);
}

/// The time of all a server's threads until a prompt's rows are saved, and the tokens computed.
fn cpu_ms(server: &Server, prompt: &[Token]) -> (f64, usize) {
    let before = server.cpu_time();
    let reply = server.complete_with(prompt, json!({"n_predict": 1, "n_probs": 0}));
    thread::sleep(Duration::from_millis(300));
    ((server.cpu_time() - before).as_secs_f64() * 1e3, reply.computed)
}
