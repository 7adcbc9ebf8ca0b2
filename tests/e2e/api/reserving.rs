//! Direct reservations, and the dry runs that take their place where they do not work.

use std::fs;

use kvkeep_tests::{Cache, Launch, Token, preload, words};
use serde_json::json;

use super::{NEW, OLD, Outcome, Program, batch, entry, interpreter, twice};
use crate::fill;

const FALLBACK: &str = "long restores are slower";

/// A call that appends tokens to a sequence, with no output.
fn silent(seq: usize, start: usize, tokens: &[Token]) -> String {
    let entries = (start..).zip(tokens).map(|(at, &token)| entry(1 << seq, at, token, false));
    format!("decode {}{}\n", tokens.len(), String::from_iter(entries))
}

/// A prompt for sequence 0 in batches of 500 tokens, and then one token that wants output.
fn prompt(batches: usize) -> String {
    let tokens = words(1, batches * 500);
    let calls = tokens.chunks(500).enumerate().map(|(index, part)| silent(0, index * 500, part));
    String::from_iter(calls) + &batch("decode", tokens.len(), &[300])
}

/// Restores such a prompt on a llama.cpp with a fault of `other_reserving.c`, and demands stock's
/// very answer. Also returns how many graphs were built.
#[track_caller]
fn restore(program: Program, fault: &str, batches: usize) -> (Outcome, u64) {
    let cache = Cache::default();
    let script = prompt(batches);
    program.run(Some(&cache), &script);

    let libraries =
        ["count_graphs", "other_reserving"].map(|name| preload(name).display().to_string());
    let flags = [&["-Wl,--no-as-needed".into()], &libraries[..]].concat();
    let executable =
        interpreter(&format!("script-reserving-{}", program.llama), program.llama, &flags);
    let mut command = cache.run("", &executable);
    let graphs = cache.scratch().join("graphs");
    command.env("OTHER_RESERVING", fault).env("GRAPHS_FILE", &graphs);
    let outcome = program.run_as(command, &script);
    assert_eq!(outcome.computed, 1, "{program:?}");
    assert_eq!(outcome.numbers, program.run(None, &script).numbers, "{program:?}");
    (outcome, fs::metadata(graphs).unwrap().len())
}

fn programs() -> impl Iterator<Item = Program> {
    let both = |llama| ["4096 2", "2048 2 unified"].map(|arguments| Program { llama, arguments });
    [OLD, NEW].into_iter().flat_map(both)
}

#[test]
fn a_longer_restore_builds_no_more_graphs() {
    for program in programs() {
        let [(_, few), (long, many)] = [1, 3].map(|batches| restore(program, "none", batches));
        assert_eq!((many, long.logged(FALLBACK)), (few, 0), "{program:?}");
    }
}

#[test]
fn nor_does_that_of_a_hybrid_model() {
    let graphs = [1, 3].map(|batches| {
        let launch = Launch::new("hybrid").args("-np 1 -ub 128").preload(&preload("count_graphs"));
        let cache = Cache::default();
        let prompt = words(1, batches * 500);
        fill(&launch.clone().env("GRAPHS_FILE", "/dev/null"), &cache, &[&prompt]);
        let graphs = cache.scratch().join("graphs");
        let reply = launch.env("GRAPHS_FILE", &graphs).cached(&cache).complete(&prompt);
        assert_eq!(reply.computed, 4);
        fs::metadata(graphs).unwrap().len()
    });
    assert_eq!(graphs[0], graphs[1]);
}

#[test]
fn nor_does_that_of_a_draft_head() {
    let graphs = [1, 3].map(|parts| {
        let launch = Launch::new("draft-hybrid").args("-np 1 -ub 128 --spec-type draft-mtp");
        let launch = launch.preload(&preload("count_graphs"));
        let cache = Cache::default();
        let prompt = words(1, parts * 500);
        fill(&launch.clone().env("GRAPHS_FILE", "/dev/null"), &cache, &[&prompt]);
        let graphs = cache.scratch().join("graphs");
        let server = launch.env("GRAPHS_FILE", &graphs).cached(&cache);
        server.complete_with(&prompt, json!({"n_predict": 1}));
        assert_eq!(server.logged("restored"), 1);
        fs::metadata(graphs).unwrap().len()
    });
    assert_eq!(graphs[0], graphs[1]);
}

#[test]
fn a_direct_reservation_that_fails_its_self_test_is_left_to_dry_runs_with_a_line_in_the_log() {
    for program in programs() {
        for fault in ["cells", "positions"] {
            assert_eq!(restore(program, fault, 2).0.logged(FALLBACK), 1, "{program:?} {fault}");
        }
    }
}

#[test]
fn a_reservation_runs_the_shift_or_the_copy_that_is_pending() {
    let ours = words(1, 400);
    let theirs = words(2, 100);
    for (arguments, edit, seq, end) in
        [("1024 3 unified", "add 1 20 100 7", 1, 107), ("3072 3", "cp 1 2 -1 -1", 2, 100)]
    {
        let script = [
            silent(1, 0, &theirs),
            silent(0, 0, &ours[..200]),
            format!("{edit}\n"),
            silent(0, 200, &ours[200..]),
            format!("decode 1{}\n", entry(1 << seq, end, 300, true)),
            batch("decode", 400, &[300]),
        ];
        for llama in [OLD, NEW] {
            let runs = twice(Program { llama, arguments }, &script.concat());
            assert_eq!(runs.map(|run| run.computed), [502, 2], "{llama} {edit}");
        }
    }
}

#[test]
fn a_direct_reservation_that_does_not_fit_fails_as_the_batch_would_and_leaves_no_cells_behind() {
    let ours = words(1, 400);
    let theirs = words(2, 200);
    let whole = batch("decode", 0, &ours);
    let crowded = format!("rm 0 -1 -1 0\n{}{whole}", silent(1, 0, &theirs));
    let script = format!("{whole}{crowded}rm 1 112 -1 0\n{whole}");
    for llama in [OLD, NEW] {
        let [_, second] = twice(Program { llama, arguments: "512 2 unified" }, &script);
        assert_eq!(Vec::from_iter(second.numbers.iter().map(|line| line[0])), [0.0, 0.0, 1.0, 0.0]);
        assert_eq!(second.computed, 2);
    }
}

#[test]
fn known_tokens_on_top_of_unknown_rows_are_refused_and_the_rows_stay() {
    let tokens = words(1, 200);
    let script = [
        batch("decode", 0, &tokens),
        "rm 0 100 -1 0\n".into(),
        batch("embed", 100, &words(2, 50)),
        batch("decode", 100, &tokens[100..]),
        batch("decode", 150, &[300]),
    ];
    let [_, second] = twice(Program { llama: OLD, arguments: "1024 1" }, &script.concat());
    assert_eq!(Vec::from_iter(second.numbers.iter().map(|line| line[0])), [0.0, 0.0, -1.0, 0.0]);
}
