//! A chat that is stranded above thousands of freed cells, beside the same in an empty cache.

use kvkeep_tests::{Cache, Server, Token, preload, then, words};
use serde_json::json;

use crate::{launch, median, timed};

const FREED: usize = 7_200;
const CHAT: usize = 150;
const GENERATED: usize = 8;
const ROUNDS: u64 = 5;

pub fn run() {
    println!("\nA chat of {CHAT} tokens above {FREED} freed cells (medians of {ROUNDS})\n");
    println!(
        "| Server | Time | Empty cache, ms a token | Stock / empty | kvkeep / empty | The pass, ms |"
    );
    println!("|---|---|---|---|---|---|");
    for attention in ["-fa off", "-fa on"] {
        let cache = Cache::default();
        // With one thread, none spins while it waits for another.
        let launch = launch(&format!("-t 1 -c 8192 -np 2 -kvu {attention}"));
        let launch = launch.path("--slot-save-path", cache.scratch());
        // The long prompt is only there to take cells, so its arithmetic is skipped.
        let filler = launch.clone().preload(&preload("no_compute")).stock();
        let request = json!({"id_slot": 0, "n_predict": 1, "logit_bias": [[300, 100]]});
        timed(&filler, &words(1, FREED), request);
        slot(&filler, 0, "save", "long");
        drop(filler);

        let servers = [launch.stock(), launch.stock(), launch.cached(&cache)];
        let chat = words(2, CHAT);
        token_ms(&servers[0], &chat);
        slot(&servers[0], 1, "save", "chat");
        let rounds = Vec::from_iter((0..ROUNDS).map(|round| {
            [0, 1, 2].map(|index| {
                let server = &servers[index];
                slot(server, 1, "erase", "");
                if index > 0 {
                    slot(server, 0, "restore", "long");
                }
                slot(server, 1, "restore", "chat");
                slot(server, 0, "erase", "");
                token_ms(server, &then(&chat, 10 + round, 1))
            })
        }));
        let passes = Vec::from_iter(servers[2].lines().iter().filter_map(|line| pass_ms(line)));
        assert_eq!(passes.len(), ROUNDS as usize);
        let pass = median(passes);
        for (clock, name) in ["Client", "Processor"].into_iter().enumerate() {
            let empty = median(rounds.iter().map(|round| round[0][clock]));
            let [stock, ours] =
                [1, 2].map(|at| median(rounds.iter().map(|r| r[at][clock] / r[0][clock])));
            println!(
                "| `{attention}` | {name} | {empty:.1} | {stock:.2} | {ours:.2} | {pass:.1} |"
            );
        }
    }
}

fn slot(server: &Server, id: usize, action: &str, file: &str) {
    let path = format!("/slots/{id}?action={action}");
    let answer = server.request(&path, Some(&json!({"filename": file})));
    assert!(answer["error"].is_null(), "{answer}");
}

/// The client's wait and the server's processor time, with the pass, for each token of the reply.
fn token_ms(server: &Server, prompt: &[Token]) -> [f64; 2] {
    let before = server.cpu_time();
    let (_, waited) = timed(server, prompt, json!({"id_slot": 1, "n_predict": GENERATED}));
    [waited, (server.cpu_time() - before).as_secs_f64() * 1e3].map(|ms| ms / GENERATED as f64)
}

fn pass_ms(line: &str) -> Option<f64> {
    line.strip_prefix("defragmented")?.split_once(" in ")?.1.split_once(" ms")?.0.parse().ok()
}
