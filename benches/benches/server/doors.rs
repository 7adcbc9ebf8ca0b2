//! A long prompt through the C API, beside the preload and a linked library. The arithmetic is skipped.

use std::fs::{self, File};
use std::process::Command;

use kvkeep_tests::{Cache, compile, dependency, library_flags, model, our_lines, preload, words};

use crate::median;

const ROUNDS: usize = 7;
/// Each model with the lengths of its prompts.
const CASES: [(&str, usize); 3] =
    [("qwen7b-shape", 4096), ("qwen7b-shape", 28_930), ("conversation", 8192)];
const BATCHES: [&str; 2] = ["512", "2048"];

pub fn run() {
    println!("\nA restored prompt, through the API and the preload (medians of {ROUNDS} rounds)\n");
    println!("| Model | Tokens | Batch | API, ms | Preload, ms | Linked, ms | API / preload |");
    println!("|---|---|---|---|---|---|---|");
    let lib = dependency("llama/lib");
    let paths = ["-L", "-Wl,-rpath,"].map(|option| format!("{option}{}", lib.display()));
    // As a preload, what skips the arithmetic would come before a linked libkvkeep.
    let needed = vec!["-Wl,--no-as-needed".to_string()];
    let skipping = vec![preload("no_compute").display().to_string()];
    let rest = ["-lllama", "-Wl,--allow-shlib-undefined"].map(String::from);
    let llama = [&needed, &skipping, &paths[..], &rest].concat();
    let linked = [needed, library_flags(), llama.clone()].concat();
    let with_api = [vec!["-DWITH_API".into()], linked.clone()].concat();
    let programs = [("timed-api", with_api), ("timed", llama), ("timed-linked", linked)]
        .map(|(name, flags)| compile("abi/timed", name, "llama", &flags));

    for (name, tokens) in CASES {
        let cache = Cache::default();
        let input = cache.scratch().join("prompt");
        fs::write(&input, String::from_iter(words(0, tokens).iter().map(|t| format!("{t} "))))
            .unwrap();
        let time = |door: usize, batch: &str, hit| {
            let mut command =
                if door == 1 { cache.run("", &programs[1]) } else { Command::new(&programs[door]) };
            command.env("KVKEEP_DIR", cache.dir());
            command.arg(model(name)).arg(batch).stdin(File::open(&input).unwrap());
            milliseconds(command, hit)
        };
        time(1, "2048", None);
        for batch in BATCHES {
            let rounds = Vec::from_iter((0..ROUNDS).map(|round| {
                let mut times = [0.0; 3];
                for door in (round..round + 3).map(|turn| turn % 3) {
                    times[door] = time(door, batch, Some(tokens));
                }
                [times[0], times[1], times[2], times[0] / times[1]]
            }));
            let [api, preload, linked, ratio] =
                [0, 1, 2, 3].map(|at| median(rounds.iter().map(|r| r[at])));
            println!(
                "| `{name}` | {tokens} | {batch} | {api:.1} | {preload:.1} | {linked:.1} | {ratio:.2} |"
            );
        }
    }
}

/// Runs `tests/c/abi/timed.c`. A hit must have restored all but the end of that many tokens.
fn milliseconds(mut command: Command, hit: Option<usize>) -> f64 {
    let output = command.output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{log}");
    let count = |line: &String| line.strip_prefix("restored ")?.split(' ').next()?.parse().ok();
    let restored: usize = our_lines(&log).iter().find_map(count).unwrap_or(0);
    assert!(hit.is_none_or(|tokens| restored + 4 >= tokens), "{log}");
    String::from_utf8_lossy(&output.stdout).trim().parse().unwrap()
}
