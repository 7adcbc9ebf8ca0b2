//! Which tokens of a prompt are moved and which are computed, however the server cuts it up.

use kvkeep_tests::{Cache, Reply, Server, preload, then, words};
use serde_json::{Value, json};

use super::{HEAD, ONE_LAYER, TAIL, assert_moves, assert_same, launch, shifted, stamped};
use crate::cuda::on_a_gpu;
use crate::fill;

#[test]
fn a_changed_timestamp_atop_866_tokens_costs_its_line_a_head_and_the_tail() {
    let launch = launch(ONE_LAYER);
    let cache = Cache::default();
    let text = words(100, 841);
    let prompt = |time| [&words(1, 20)[..], &[time; 5], &text].concat();
    let stock = launch.clone().args("--cache-reuse 16").stock();
    let [_, control] = [3, 4].map(|time| stock.complete(&prompt(time)));
    assert_eq!(control.computed, 846, "the control");

    let server = shifted(&launch, &cache);
    let [_, reply] = [3, 4].map(|time| server.complete(&prompt(time)));
    assert_eq!(reply.computed, 5 + HEAD + TAIL);
    assert_same(&reply, &control);
    assert_eq!((server.logged("restored"), server.logged("shifted 793 more")), (1, 1));
    server.stop();
    let counters = ["tokens_restored", "tokens_shifted", "tokens_computed", "hits"];
    assert_eq!(counters.map(|field| cache.stat(field)), [0, 793, 866 + 53, 1]);
}

#[test]
fn a_run_has_one_head_and_the_whole_tail_wherever_batches_end() {
    let stock = launch(ONE_LAYER).stock();
    let cache = Cache::default();
    let server = shifted(&launch(ONE_LAYER).args("-b 128"), &cache);
    // The last batch has one token, a few, the tail but one, the tail, and all that it can hold.
    for (seed, last) in (100..).zip([1, 3, TAIL - 1, TAIL, 128]) {
        let text = words(seed + 100, 3 * 128 + last - 20);
        server.complete(&stamped(seed as usize, &text));
        let prompt = [&words(seed + 50, 19)[..], &[3], &text].concat();
        let reply = server.complete(&prompt);
        assert_eq!(reply.computed, 20 + HEAD + TAIL, "{last} in the last batch");
        assert_same(&reply, &stock.complete(&prompt));
        let line = format!("shifted {} more", text.len() - HEAD - TAIL);
        assert_eq!(server.logged(&line), 1, "{last} in the last batch");
    }
}

#[test]
fn a_slot_that_has_served_several_completions_still_gets_the_whole_tail() {
    let launch = launch(ONE_LAYER).args("-np 2 -kvu -b 128");
    let cache = Cache::default();
    let server = shifted(&launch, &cache);
    let text = words(100, 3 * 128 + 3 - 20);
    server.complete_with(&stamped(10, &text), json!({"id_slot": 0}));
    let twice = Server::completion(json!(words(1, 50)), json!({"id_slot": 0, "n_cmpl": 2}));
    assert!(server.request("/completion", Some(&twice)).is_array());
    let reply = server.complete_with(&stamped(20, &text), json!({"id_slot": 0}));
    assert_eq!(reply.computed, 20 + HEAD + TAIL);
    assert_same(&reply, &launch.stock().complete(&stamped(20, &text)));
}

#[test]
fn the_log_says_that_the_servers_own_reuse_is_in_the_way() {
    let launch = launch(ONE_LAYER).args("--cache-reuse 64");
    let cache = Cache::default();
    let [a, b, c] = [10, 11, 12].map(|line| stamped(line, &words(line as u64 + 50, 200)));
    let server = shifted(&launch, &cache);
    let stock = launch.stock();
    for prompt in [[&a[..], &b, &c].concat(), [&a[..], &c, &b].concat()] {
        assert_same(&server.complete(&prompt), &stock.complete(&prompt));
    }
    assert_eq!(server.logged("Leave out the server's --cache-reuse"), 1);
}

#[test]
fn documents_are_found_in_any_order_and_as_often_as_they_occur() {
    let launch = launch(ONE_LAYER);
    let cache = Cache::default();
    let [a, b, c] =
        [10, 11, 12].map(|line| stamped(line, &stamped(line + 10, &words(line as u64 + 50, 200))));
    // An exact server has written them.
    fill(&launch, &cache, &[&then(&[&words(1, 30), &a[..], &b, &c].concat(), 2, 40)]);
    let prompt = then(&[&words(1, 30), &c[..], &a, &c, &b].concat(), 3, 40);
    let reply = shifted(&launch, &cache).complete(&prompt);
    assert_eq!(reply.computed, 4 * HEAD + 40);
    assert_same(&reply, &launch.stock().complete(&prompt));
}

#[test]
fn behind_documents_that_have_changed_places_the_tail_grows_to_8_percent_of_the_prompt() {
    let [a, b] =
        [10, 11].map(|line| stamped(line, &stamped(line + 10, &words(line as u64 + 50, 1000))));
    let prompt = [&words(1, 30), &b[..], &a].concat();
    // With the second size, the tail begins in the last batch but one.
    for batch in [4096, 512] {
        let launch = launch(ONE_LAYER).args(&format!("-b {batch}"));
        let cache = Cache::default();
        fill(&launch, &cache, &[&[&words(1, 30), &a[..], &b].concat()]);
        let reply = shifted(&launch, &cache).complete(&prompt);
        assert_eq!(reply.computed, HEAD + prompt.len() * 8 / 100, "{batch}");
        assert_same(&reply, &launch.stock().complete(&prompt));
    }
}

#[test]
fn the_head_and_the_tail_are_settings() {
    let launch = launch(ONE_LAYER);
    let cache = Cache::default();
    let text = words(100, 400);
    fill(&launch, &cache, &[&stamped(10, &text)]);
    let stock = launch.stock();
    for (line, (head, tail, computed)) in
        (20..).zip([(0, 0, 1), (100, 7, 107), (9999, 0, 400), (0, 9999, 400)])
    {
        let options = format!("--reuse shifted --reuse-head {head} --reuse-tail {tail} --disk 1G");
        let reply = launch.cached_with(&cache, &options).complete(&stamped(line, &text));
        assert_eq!(reply.computed, line + computed, "{options}");
        assert_same(&reply, &stock.complete(&stamped(line, &text)));
    }
}

#[test]
fn runs_come_from_every_tier() {
    let on_a_gpu = on_a_gpu(ONE_LAYER).args("-np 1");
    for (launch, options, tier) in [
        (launch(ONE_LAYER), "--block-size 50", "disk"),
        (launch(ONE_LAYER), "--disk 0 --ram 16M", "ram"),
        (on_a_gpu.clone(), "--disk 0 --ram 16M", "ram"),
        (on_a_gpu, "--disk 0 --ram 0 --gpu 16M", "gpu"),
    ] {
        assert_eq!(assert_moves(&launch, options, 600).logged(&format!("from {tier} in")), 1);
    }
}

#[test]
fn prompts_that_share_batches_each_get_their_runs_and_their_own_answer() {
    for arguments in ["-np 3 -kvu -b 256", "-np 3 -no-kvu"] {
        let launch = launch(ONE_LAYER).args(arguments);
        let cache = Cache::default();
        let text = words(100, 300);
        let news = words(101, 100);
        fill(&launch, &cache, &[&stamped(10, &text)]);
        let both = stamped(20, &[text.clone(), news].concat());
        let prompts = json!([then(&both, 3, 9), words(2, 50), then(&both, 1, 5)]);
        let ask = |server: &Server| {
            let request = Server::completion(prompts.clone(), json!({"n_predict": 1}));
            let Value::Array(all) = server.request("/completion", Some(&request)) else { panic!() };
            Vec::from_iter(all.into_iter().map(|json| Reply::new(json, 0)))
        };
        let server = shifted(&launch, &cache);
        let before = server.counted();
        let replies = ask(&server);
        let controls = ask(&launch.stock());
        replies.iter().zip(&controls).for_each(|(reply, control)| assert_same(reply, control));
        assert_eq!(server.counted() - before, 20 + HEAD + 100 + 5 + 50 + 9, "{arguments}");
    }
}

#[test]
fn what_lies_behind_a_damaged_block_is_computed() {
    let launch = launch(ONE_LAYER);
    let cache = Cache::default();
    let text = words(100, 700);
    fill(&launch, &cache, &[&stamped(10, &text)]);
    let block = &cache.blocks()[1];
    let mut bytes = std::fs::read(block).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(block, bytes).unwrap();
    let reply = shifted(&launch, &cache).complete(&stamped(20, &text));
    assert!((20 + HEAD + 200..20 + HEAD + 455).contains(&reply.computed), "{}", reply.computed);
    assert_same(&reply, &launch.stock().complete(&stamped(20, &text)));
}

#[test]
fn a_prompt_whose_source_is_stuck_on_its_way_to_the_disk_is_computed() {
    let launch = launch(ONE_LAYER);
    let cache = Cache::default();
    let text = words(100, 300);
    let stalled = launch.clone().preload(&preload("slow_disk")).env("STALL_FILE", cache.scratch());
    let server = shifted(&stalled, &cache);
    let stock = launch.stock();
    for line in [10, 20, 30] {
        let reply = server.complete(&stamped(line, &text));
        assert_eq!(reply.computed, line + 300);
        reply.assert_equals(&stock.complete(&stamped(line, &text)));
    }
}

#[test]
fn runs_that_save_less_than_a_decode_costs_are_computed_once_that_is_measured() {
    let launch = launch(ONE_LAYER);
    let cache = Cache::default();
    let documents = Vec::from_iter((0..20).map(|seed| stamped(20 + seed, &words(seed as u64, 40))));
    let prompt = |line, step: usize| {
        let order = (0..20).map(|index| &documents[index * step % 20][..]);
        stamped(line, &Vec::from_iter(order).concat())
    };
    let server = shifted(&launch.clone().preload(&preload("slow_decode")), &cache);
    server.complete(&prompt(10, 1));
    // Four runs are moved and timed.
    let first = prompt(11, 19);
    assert!((1..4 * 80).contains(&(first.len() - server.complete(&first).computed)));
    let second = prompt(12, 7);
    let reply = server.complete(&second);
    assert_eq!(reply.computed, second.len());
    reply.assert_equals(&launch.stock().complete(&second));
    // A long run still pays.
    assert_eq!(server.complete(&prompt(13, 1)).computed, 13 + HEAD + TAIL);
}
