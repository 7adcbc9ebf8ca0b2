//! Another build of llama.cpp gets the stored rows, if a sample shows that it computes the same.

use std::fs;
use std::process::Command;

use kvkeep_tests::{Cache, Launch, Token, dependency, model, preload, succeed, words};
use serde_json::json;

use crate::fill;

const LENGTH: usize = 1500;
const CHECKED: &str = "another llama.cpp's rows";

fn prompt() -> Vec<Token> {
    words(1, LENGTH)
}

fn filled_by(launch: &Launch) -> Cache {
    let cache = Cache::default();
    fill(launch, &cache, &[&words(2, 100), &prompt()]);
    cache
}

/// The same server under the name of another commit.
fn renamed(launch: &Launch) -> Launch {
    launch.clone().preload(&preload("fixed_version"))
}

/// How many tokens of the prompt a new server computes, and how many checks it has made.
fn start(launch: &Launch, cache: &Cache) -> (usize, usize) {
    let server = launch.cached(cache);
    let outcome = (server.complete(&prompt()).computed, server.logged(CHECKED));
    server.stop();
    outcome
}

#[track_caller]
fn assert_misses(launch: &Launch, cache: &Cache, reason: &str) {
    let server = launch.cached(cache);
    assert_eq!(server.complete(&prompt()).computed, LENGTH);
    server.stop();
    let report = cache.report("why");
    let [miss] = &report["misses"].as_array().unwrap()[..] else { panic!("{report:#}") };
    assert!(miss["detail"].as_str().unwrap().contains(reason), "{report:#}");
    assert_eq!(miss["cause"] == "upgrade", !reason.contains("RoPE"), "{report:#}");
}

#[test]
fn a_cache_from_b9222_hits_after_one_small_check() {
    for (name, own_tokens) in [("plain", 1), ("hybrid", 4)] {
        let new = Launch::new(name);
        let cache = filled_by(&new.clone().llama("llama-9222"));
        let control = new.stock().complete(&prompt());
        let first_start = new.cached(&Cache::default());
        first_start.complete(&words(1, 40));

        let server = new.cached(&cache);
        let reply = server.complete(&prompt());
        assert_eq!((reply.computed, server.logged(CHECKED)), (own_tokens, 1), "{}", server.log());
        reply.assert_close_to(&control);
        let checked = server.tested() - first_start.tested();
        assert!((12..=25).contains(&checked), "{name}: {checked}");
        server.stop();
        assert_eq!(start(&new, &cache), (own_tokens, 0), "{name}");
    }
}

#[test]
fn a_window_is_kept_unless_the_new_build_cannot_read_it() {
    let new = Launch::new("swa");
    assert_eq!(start(&new, &filled_by(&renamed(&new))), (4, 1));
    assert_misses(&new, &filled_by(&new.clone().llama("llama-9222")), "could not be restored");
}

#[test]
fn each_change_of_the_build_is_checked_and_keeps_the_rows() {
    let new = Launch::new("plain").args("-ctk q8_0 -ctv q8_0 -fa on");
    let cache = filled_by(&new);
    let starts = [&renamed(&new), &renamed(&new), &new, &new].map(|launch| start(launch, &cache));
    assert_eq!(starts, [(1, 1), (1, 0), (1, 1), (1, 0)]);
    assert_eq!(cache.report("ls")["entries"].as_array().unwrap().len(), 1);
}

#[test]
fn a_device_accepts_the_rows_of_another_build_on_the_cpu() {
    for (name, own_tokens) in [("plain", 1), ("hybrid", 4)] {
        let cache = filled_by(&renamed(&Launch::new(name)));
        assert_eq!(start(&Launch::new(name).on_vulkan(), &cache), (own_tokens, 1), "{name}");
    }
}

#[test]
fn a_real_model_and_a_draft_head_keep_their_rows() {
    // With quantized weights, rows differ by some percent between builds.
    let cache = Cache::default();
    let quantized = cache.scratch().join("q8_0.gguf");
    let mut quantize = Command::new(dependency("llama-9222/bin/llama-quantize"));
    succeed(quantize.arg(model("smollm2")).arg(&quantized).arg("q8_0"));
    let real = Launch::new("plain").model(&quantized);
    let text = words(1, 100);
    fill(&real.clone().llama("llama-9222"), &cache, &[&text]);
    assert_eq!(real.cached(&cache).complete(&text).computed, 1);

    let drafting = Launch::new("draft-hybrid").args("--spec-type draft-mtp");
    let cache = filled_by(&renamed(&drafting));
    let server = drafting.cached(&cache);
    let reply = server.complete_with(&prompt(), json!({"n_predict": 1}));
    assert_eq!(reply.json["timings"]["prompt_n"], 4, "{}", server.log());
}

#[test]
fn other_settings_miss_without_a_check_however_near_they_are() {
    let plain = Launch::new("plain");
    let quantized = plain.clone().args("-ctk q8_0 -ctv q8_0 -fa on");
    for (old, new) in [
        (
            plain.clone().args("--rope-freq-base 10000"),
            plain.clone().args("--rope-freq-base 10001"),
        ),
        (quantized.clone(), quantized.env("LLAMA_ATTN_ROT_DISABLE", "1")),
    ] {
        assert_misses(&new, &filled_by(&renamed(&old)), "RoPE, a rotation");
    }
    let elsewhere = plain.clone().env("KVKEEP_NAMESPACE", "other");
    assert_eq!(start(&elsewhere, &filled_by(&renamed(&plain))), (LENGTH, 0));
}

/// The fingerprint lies before that position, and so does the end of the shorter text.
fn differing_far_in(launch: &Launch) -> Launch {
    renamed(launch).preload(&preload("other_rope")).env("OTHER_ROPE_FROM", "1200")
}

#[test]
fn rows_that_differ_only_at_the_far_end_miss_and_stay_with_their_build() {
    for (name, own_tokens) in [("plain", 1), ("hybrid", 4)] {
        let old = Launch::new(name);
        let cache = filled_by(&old);
        let new = differing_far_in(&old);
        assert_misses(&new, &cache, "whose rows differ");
        assert_eq!(start(&old, &cache), (own_tokens, 0), "{name}");
    }
}

#[test]
fn a_larger_context_checks_what_a_smaller_one_could_not_reach() {
    let old = Launch::new("plain");
    let cache = filled_by(&old);
    let new = differing_far_in(&old);
    let small = new.clone().args("-c 512 -np 1").cached(&cache);
    assert_eq!(small.complete(&prompt()[..400]).computed, 1);
    small.stop();
    assert_misses(&new, &cache, "whose rows differ");
}

#[test]
fn a_root_without_its_record_is_not_accepted() {
    let old = Launch::new("plain");
    let cache = filled_by(&old);
    let labels =
        cache.all_files().into_iter().filter(|it| it.extension().is_some_and(|it| it == "label"));
    for label in labels {
        // A label of the first release ends behind its texts.
        let sealed = fs::read(&label).unwrap();
        let note = kvkeep_engine::unseal(&sealed).unwrap();
        fs::write(label, kvkeep_engine::seal(&note[..note.len() - 105])).unwrap();
    }
    assert_misses(&renamed(&old), &cache, "settings are not recorded");
    assert_eq!(start(&old, &cache), (1, 0));
}

#[test]
fn a_model_without_rows_has_no_sample() {
    let old = Launch::new("recurrent");
    assert_misses(&renamed(&old), &filled_by(&old), "no rows that can be checked");
}

#[test]
fn a_damaged_sample_is_a_doubt() {
    let old = Launch::new("plain");
    let cache = filled_by(&old);
    let last = cache.blocks().into_iter().find(|it| it.to_str().unwrap().ends_with("-1280.kv"));
    let last = last.unwrap();
    let mut bytes = fs::read(&last).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(last, bytes).unwrap();
    assert_misses(&renamed(&old), &cache, "could not be restored");
}
