//! Shifted reuse under a program's own calls, on a model whose moved rows are as good as computed.

use kvkeep_tests::{Cache, Token, words};

use super::{NEW, OLD, Outcome, Program, batch, entry};
use crate::shifted::SHIFTED;

/// Keys are rounded once more.
const NOISE: f64 = 5e-3;

fn stamped(line: usize) -> Vec<Token> {
    [vec![3 + line as Token; line], words(100, 200)].concat()
}

/// Runs a script that has to print what it does in stock, once the cache has the text.
#[track_caller]
fn run(program: Program, script: &str) -> Outcome {
    let cache = Cache::default();
    program.run(Some(&cache), &batch("decode", 0, &stamped(10)));
    let outcome = program.run_with(Some(&cache), SHIFTED, script);
    outcome.assert_within(NOISE, &program.run(None, script), program.arguments);
    outcome
}

/// A decode in which the tokens of sequences 0 and 1 take turns, each with output for its last.
fn both(prompts: [&[Token]; 2]) -> String {
    let queue = |(seq, prompt): (usize, &[Token])| {
        let entry = |(at, &token)| entry(1 << seq, at, token, at + 1 == prompt.len());
        prompt.iter().enumerate().map(entry).rev().collect()
    };
    let queues = prompts.into_iter().enumerate().map(queue).collect();
    super::interleaved(queues, &mut fastrand::Rng::with_seed(1))
}

#[test]
fn two_sequences_of_a_batch_are_shifted_and_find_their_outputs() {
    for (llama, arguments) in
        [(OLD, "1024 2 model=rope-single"), (NEW, "1024 2 unified process model=rope-single")]
    {
        let outcome = run(Program { llama, arguments }, &both([&stamped(20), &stamped(30)]));
        assert_eq!((outcome.computed, outcome.logged("shifted 152 more")), (50 + 2 * 48, 2));
    }
}

#[test]
fn a_batch_that_finds_the_cache_full_leaves_nothing_behind_and_can_be_retried() {
    // The cache fills up in the second sequence's line, in its run, and in its tail.
    for filler in [280, 150, 70] {
        let others = words(9, filler).into_iter().enumerate();
        let others = String::from_iter(others.map(|(at, token)| entry(4, at, token, false)));
        let script = format!("decode {filler}{others}\n")
            + &both([&stamped(20), &stamped(30)])
            + &batch("decode", 0, &stamped(20));
        let program = Program { llama: OLD, arguments: "512 3 unified model=rope-single" };
        let outcome = run(program, &script);
        assert_eq!(Vec::from_iter(outcome.numbers.iter().map(|call| call[0])), [0.0, 1.0, 0.0]);
        assert!(outcome.computed < filler + 200, "{filler}: {}", outcome.computed);
    }
}

#[test]
fn each_kind_of_rope_is_read_from_the_graphs_of_a_newer_version() {
    for (arguments, shifts) in [
        ("512 1 model=yarn", true),
        ("512 1 model=mla", true),
        ("512 1 model=rope-expanded", true),
        ("512 1 model=rope-factors", true),
        ("512 1 model=rope-partial", true),
        ("512 1 model=rope-sparse", true),
        ("512 1 model=rope-interleaved", true),
        ("512 1 model=rope-normed", false),
        ("512 1 model=rope-tempered", false),
        ("512 1 model=rope-absolute", false),
    ] {
        let script = batch("decode", 0, &stamped(10));
        let outcome =
            Program { llama: NEW, arguments }.run_with(Some(&Cache::default()), SHIFTED, &script);
        let lines = ["text is shifted", "cannot shift", "self-test"].map(|it| outcome.logged(it));
        assert_eq!(lines, [shifts.into(), (!shifts).into(), 0], "{arguments}: {:?}", outcome.lines);
    }
}
