//! Approximate rows never reach exact reuse, and no run crosses what else rows depend on.

use kvkeep_tests::{Cache, model, preload, then, words};
use serde_json::json;

use super::{HEAD, SHIFTED, TAIL, launch, shifted, stamped};
use crate::fill;

#[test]
fn an_exact_server_gives_the_stock_answer_after_a_shifted_one() {
    for arguments in ["", "-np 2 -kvu -b 128 --cache-ram 100", "--cache-reuse 32"] {
        let launch = launch("plain").args(arguments);
        let cache = Cache::default();
        let text = words(100, 500);
        let server = shifted(&launch, &cache);
        let prompt = stamped(20, &text);
        let longer = then(&prompt, 1, 100);
        server.complete(&stamped(10, &text));
        assert_eq!(server.complete(&prompt).computed, 20 + HEAD + TAIL);
        server.complete(&words(2, 100));
        let approximate = server.complete(&longer);
        // The server's own reuse drops a part of the slot, and keeps the rest.
        server.complete(&[&longer[..100], &longer[200..]].concat());
        server.stop();

        // Only the line and the head are exact, so stock gets those into its slot first.
        let stock = launch.stock();
        stock.complete(&[&prompt[..20 + HEAD], &[0]].concat());
        let control = stock.complete(&longer);
        let reply = launch.cached(&cache).complete(&longer);
        assert_eq!(reply.computed, longer.len() - 20 - HEAD, "{arguments}");
        assert!(reply.distance(&control) * 10.0 < approximate.distance(&control));
        if arguments.is_empty() {
            reply.assert_equals(&control);
        }
    }
}

#[test]
fn without_a_moved_run_shifted_reuse_is_exact_reuse() {
    let launch = launch("plain");
    let cache = Cache::default();
    let prefix = words(1, 400);
    let stock = launch.stock();
    for (seed, computed) in [(2, 409), (3, 9)] {
        let server = shifted(&launch, &cache);
        let prompt = then(&prefix, seed, 9);
        let reply = server.complete(&prompt);
        assert_eq!(reply.computed, computed);
        reply.assert_equals(&stock.complete(&prompt));
        server.stop();
    }
    assert_eq!(["tokens_restored", "tokens_shifted"].map(|field| cache.stat(field)), [400, 0]);
}

#[test]
fn a_prompt_with_nothing_to_reuse_is_computed_and_stored_exactly_even_if_it_repeats_itself() {
    // Slow batches give the writer the time to save the text before it comes again.
    let launch = launch("plain").args("-b 256");
    let cache = Cache::default();
    fill(&launch, &cache, &[&words(1, 300)]);
    let prompt = stamped(10, &words(100, 300).repeat(4));
    let server = shifted(&launch.clone().preload(&preload("slow_decode")), &cache);
    let reply = server.complete(&prompt);
    assert_eq!(reply.computed, prompt.len());
    reply.assert_equals(&launch.stock().complete(&prompt));
    server.stop();
    assert_eq!(launch.cached(&cache).complete(&prompt).computed, 1);
}

#[test]
fn text_that_an_earlier_prompt_has_left_in_the_prefix_is_moved() {
    let launch = launch("plain");
    let cache = Cache::default();
    let text = words(100, 300);
    let first = stamped(10, &text);
    fill(&launch, &cache, &[&first]);
    let prompt = [first, stamped(20, &text)].concat();
    assert_eq!(shifted(&launch, &cache).complete(&prompt).computed, 20 + HEAD + TAIL);
}

#[test]
fn an_exact_prompt_stays_exact_where_a_few_more_tokens_could_be_moved() {
    let launch = launch("plain");
    let cache = Cache::default();
    let text = words(100, 300);
    let question = words(1, 10);
    fill(&launch, &cache, &[&stamped(10, &[&text[..], &question].concat()), &stamped(20, &text)]);
    let prompt = then(&stamped(20, &[text, question].concat()), 2, 60);
    let server = shifted(&launch, &cache);
    assert_eq!(server.complete(&prompt).computed, 70);
    assert_eq!(server.logged("more, which are approximate"), 0);
}

#[test]
fn a_run_stays_with_its_adapter_its_namespace_and_its_model() {
    let cache = Cache::default();
    let text = words(100, 300);
    let adapted = launch("plain").path("--lora", &model("plain-lora"));
    let server = shifted(&adapted, &cache);
    for (line, (scale, computed)) in
        (10..).zip([(1.0, 300), (0.5, 300), (0.0, 300), (0.5, HEAD + TAIL)])
    {
        let fields = json!({"lora": [{"id": 0, "scale": scale}]});
        assert_eq!(server.complete_with(&stamped(line, &text), fields).computed, line + computed);
    }
    server.stop();
    let elsewhere = launch("plain").cached_with(&cache, &format!("{SHIFTED} --namespace other"));
    assert_eq!(elsewhere.complete(&stamped(20, &text)).computed, 320);
    fill(&launch("plain"), &cache, &[&stamped(21, &text)]);
    assert_eq!(shifted(&launch("plain-other"), &cache).complete(&stamped(22, &text)).computed, 322);
}
