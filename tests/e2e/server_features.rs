//! The server's own ways to save, move and copy sequences.

use std::fs;

use kvkeep_tests::{Cache, Launch, Server, Token, model, then, words};
use serde_json::json;

use crate::fill;

pub fn slot_file(server: &Server, action: &str, name: &str) {
    let answer =
        server.request(&format!("/slots/0?action={action}"), Some(&json!({"filename": name})));
    assert!(answer["error"].is_null(), "{answer}");
}

/// A new process restores just this much of a prompt, and answers as a stock one does.
#[track_caller]
fn assert_stored(launch: &Launch, cache: &Cache, prompt: &[Token], stored: usize) {
    let reply = launch.cached(cache).complete(prompt);
    assert_eq!(prompt.len() - reply.computed, stored);
    reply.assert_close_to(&launch.stock().complete(prompt));
}

#[test]
fn a_chat_that_returns_from_the_servers_ram_cache_is_still_restored_and_stored() {
    for arguments in ["-np 1 --cache-ram 100", "-np 2 -kvu -fa off --cache-ram 100"] {
        let launch = Launch::new("plain").args(arguments);
        let cache = Cache::default();
        let first = words(1, 400);
        let second = then(&first, 2, 200);
        let third = then(&second, 3, 100);

        let server = launch.cached(&cache);
        let other = launch.cached(&cache);
        server.complete(&first);
        server.complete(&words(4, 300));
        server.complete(&words(5, 300));
        other.complete(&second);
        other.stop();
        let reply = server.complete(&third);
        assert_eq!(server.logged("restored 200 of"), 1, "the server's own cache should hit");
        assert_eq!((reply.computed, &reply.json["timings"]["cache_n"]), (100, &600.into()));
        server.stop();
        assert_stored(&launch, &cache, &then(&third, 6, 10), 700);
    }
}

#[test]
fn a_slot_file_has_the_stock_bytes_and_its_chat_goes_on_being_stored() {
    let cache = Cache::default();
    let launch = Launch::new("plain").args("-np 1").path("--slot-save-path", cache.scratch());
    let first = words(1, 400);
    let one = json!({"n_predict": 1});
    for (server, name) in [(launch.stock(), "stock"), (launch.cached(&cache), "ours")] {
        server.complete_with(&first, one.clone());
        slot_file(&server, "save", name);
        server.stop();
    }
    let [stock, ours] = ["stock", "ours"].map(|name| fs::read(cache.scratch().join(name)).unwrap());
    assert!(stock == ours, "the files differ");

    // Even the file's own rows get back into the cache.
    cache.blocks().iter().for_each(|block| fs::remove_file(block).unwrap());
    let server = launch.cached(&cache);
    let second = then(&first, 2, 200);
    slot_file(&server, "restore", "ours");
    assert_eq!(server.complete(&second).computed, 200);
    server.stop();
    assert_stored(&launch, &cache, &then(&second, 3, 10), 600);
}

#[test]
fn a_slot_file_of_another_model_or_with_damage_does_not_poison_the_cache() {
    let cache = Cache::default();
    let launch = Launch::new("plain").args("-np 1").path("--slot-save-path", cache.scratch());
    let first = words(1, 400);
    let other = launch.clone().model(&model("plain-other"));
    for (launch, name) in [(&other, "foreign"), (&launch, "damaged")] {
        let server = launch.cached(&cache);
        server.complete(&first);
        slot_file(&server, "save", name);
        server.stop();
    }
    let mut bytes = fs::read(cache.scratch().join("damaged")).unwrap();
    bytes[100_000] ^= 1;
    fs::write(cache.scratch().join("damaged"), bytes).unwrap();

    for (seed, name) in [(2, "foreign"), (3, "damaged")] {
        let server = launch.cached(&cache);
        let second = then(&first, seed, 200);
        slot_file(&server, "restore", name);
        server.complete(&second);
        assert_eq!(server.logged("passing through: a sequence that was loaded"), 1);
        server.stop();
        assert_stored(&launch, &cache, &second, 400);
    }
}

#[test]
fn a_context_shift_answers_as_stock_and_only_the_rows_before_it_are_stored() {
    let launch = Launch::new("plain").args("-c 512 -np 1 --context-shift --keep 16");
    let cache = Cache::default();
    let prompt = words(1, 480);
    let long = json!({"n_predict": 100});
    let server = launch.cached(&cache);
    let reply = server.complete_with(&prompt, long.clone());
    assert_eq!(reply.json["truncated"], true, "the context should have shifted");
    reply.assert_equals(&launch.stock().complete_with(&prompt, long));
    server.stop();

    // The shift came when the slot had 511 tokens, and dropped half of those behind the kept ones.
    let whole = [prompt, reply.tokens].concat();
    let kept = 16 + 1;
    let shifted = [&whole[..kept], &whole[kept + (511 - kept) / 2..]].concat();
    let roomy = Launch::new("plain");
    assert_stored(&roomy, &cache, &whole, 511);
    assert_stored(&roomy, &cache, &shifted, kept);
}

#[test]
fn a_restore_runs_the_shift_that_another_slot_has_pending() {
    let launch = Launch::new("plain").args("-np 2 -kvu --cache-reuse 32 -fa off");
    let cache = Cache::default();
    let known = words(1, 300);
    fill(&launch, &cache, &[&known]);
    let head = words(2, 100);
    let middle = words(3, 100);
    let tail = words(4, 200);
    let shortened = then(&[&head[..], &tail].concat(), 5, 10);

    let [ours, theirs] = [launch.cached(&cache), launch.stock()].map(|server| {
        server.complete(&[&head[..], &middle, &tail].concat());
        let request = Server::completion(json!([shortened, known]), json!({}));
        let answers = server.request("/completion", Some(&request));
        assert_eq!(answers[0]["timings"]["cache_n"], 300, "the tail should have been shifted");
        let hits = server.logged("restored 299 of 300");
        server.stop();
        ([0, 1].map(|index| kvkeep_tests::Reply::new(answers[index].clone(), 0)), hits)
    });
    assert_eq!(ours.1, 1);
    ours.0.iter().zip(&theirs.0).for_each(|(reply, control)| reply.assert_close_to(control));
    assert_stored(&launch, &cache, &shortened, 100);
}

#[test]
fn each_of_several_completions_of_one_prompt_is_stored() {
    for arguments in ["-np 3 -kvu", "-np 3 -fa off"] {
        let launch = Launch::new("plain").args(arguments);
        let cache = Cache::default();
        let prompt = words(1, 300);
        let server = launch.cached(&cache);
        let fields =
            json!({"n_cmpl": 3, "n_predict": 30, "temperature": 2, "top_k": 20, "seed": 1});
        let answers =
            server.request("/completion", Some(&Server::completion(json!(prompt), fields)));
        server.stop();
        for answer in answers.as_array().unwrap_or_else(|| panic!("{answers:.600}")) {
            let reply = kvkeep_tests::Reply::new(answer.clone(), 0);
            assert_stored(&launch, &cache, &[&prompt[..], &reply.tokens].concat(), 329);
        }
    }
}

#[test]
fn speculative_decoding_answers_as_stock_and_makes_few_files() {
    let launch =
        Launch::new("plain").args("-np 1 -fa off --spec-type draft-simple --spec-draft-p-min 0");
    let launch = launch.args("--spec-draft-n-max 4").path("--model-draft", &model("plain-other"));
    let cache = Cache::default();
    let prompt = words(1, 300);
    let long = json!({"n_predict": 200});
    let control = launch.stock().complete_with(&prompt, long.clone());
    assert!(control.json["timings"]["draft_n"].as_u64() > Some(200), "nothing was drafted");
    for hits in [0, 2] {
        let server = launch.cached(&cache);
        let reply = server.complete_with(&prompt, long.clone());
        reply.assert_close_to(&control);
        assert_eq!(server.logged(" of 300 tokens"), hits);
        server.stop();
    }
    // Each model has computed the prompt once. It takes three rounds to recognize a draft model.
    let computed = cache.stat("tokens_computed");
    assert!((600..640).contains(&computed), "{computed}");
    assert!(cache.stat("blocks") < 40, "{} blocks", cache.stat("blocks"));
}

#[test]
fn a_shift_that_scales_every_key_stores_nothing_on_top_of_them() {
    let launch = Launch::new("plain").args("--rope-scaling yarn --rope-scale 4 -fa off");
    let cache = Cache::default();
    let first = words(1, 100);
    let server = launch.clone().args("-c 1024 -np 2 --context-shift").cached(&cache);
    server.complete_with(&first, json!({"id_slot": 0}));
    server.complete_with(&words(2, 480), json!({"id_slot": 1, "n_predict": 60}));
    let second = then(&first, 3, 200);
    server.complete_with(&second, json!({"id_slot": 0}));
    assert_eq!(server.logged("passing through: rows that were shifted"), 1);

    // A prompt that keeps only a few of the scaled rows brings the slot back.
    let third = then(&first[..5], 4, 200);
    server.complete_with(&third, json!({"id_slot": 0}));
    server.stop();
    assert_stored(&launch, &cache, &second, 100);
    assert_stored(&launch, &cache, &third, 204);
}

#[test]
fn a_slot_is_cached_again_once_it_keeps_only_the_start_of_a_stock_file() {
    let cache = Cache::default();
    let launch = Launch::new("plain").args("-np 1").path("--slot-save-path", cache.scratch());
    let [saved, known, new] = [2, 3, 4].map(|seed| then(&words(1, 3), seed, 400));
    fill(&launch, &cache, &[&known]);
    let stock = launch.stock();
    stock.complete(&saved);
    slot_file(&stock, "save", "stock");

    let server = launch.cached(&cache);
    slot_file(&server, "restore", "stock");
    let reply = server.complete(&known);
    assert_eq!(reply.computed, 1);
    reply.assert_close_to(&stock.complete(&known));
    server.complete(&new);
    server.stop();
    assert_stored(&launch, &cache, &new, 402);
}
