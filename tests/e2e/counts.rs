//! The server tells its clients the tokens that were really computed, and counts the rest as cached.

use kvkeep_tests::{Cache, Launch, Reply, Server, dependency, model, preload, then, words};
use serde_json::{Value, json};

use crate::fill;
use crate::shifted::SHIFTED;

/// Its prompts come in several batches, and its one slot forgets a prompt with the next.
fn launch(name: &str) -> Launch {
    Launch::new(name).args("-np 1 -b 128")
}

/// A reply's own account of its prompt: the cached tokens, and the computed ones.
fn counts(reply: &Value) -> [usize; 2] {
    ["cache_n", "prompt_n"].map(|field| reply["timings"][field].as_u64().unwrap() as usize)
}

#[track_caller]
pub fn assert_counts_truly(reply: &Reply) {
    let total = reply.json["tokens_evaluated"].as_u64().unwrap() as usize;
    assert_eq!(counts(&reply.json), [total - reply.computed, reply.computed]);
}

/// The numbers that a field of this name has anywhere in some JSON.
fn all(value: &Value, name: &str) -> Vec<f64> {
    let own = value.get(name).and_then(Value::as_f64);
    let members = value.as_object().into_iter().flat_map(|object| object.values());
    let children = members.chain(value.as_array().into_iter().flatten());
    own.into_iter().chain(children.flat_map(|child| all(child, name))).collect()
}

#[test]
fn on_every_endpoint_streamed_or_not() {
    let fim = ["pre", "suf", "mid"].iter().zip(300..).map(|(name, token)| {
        format!("--override-kv tokenizer.ggml.fim_{name}_token_id=int:{token} ")
    });
    let cache = Cache::default();
    let launch = launch("plain").args("--chat-template chatml").args(&String::from_iter(fim));
    let server = launch.cached(&cache);
    // It looks like what is corrected.
    let text = r#"{"timings":{"cache_n":0,"prompt_n":7},"cached_tokens":0} "#.repeat(5);
    let messages = json!([{"role": "user", "content": text}]);
    for (path, mut body, fields) in [
        ("/completion", json!({"prompt": text}), "cache_n"),
        ("/infill", json!({"input_prefix": text, "input_suffix": "b"}), "cache_n"),
        ("/v1/completions", json!({"prompt": text}), "cache_n cached_tokens"),
        ("/v1/chat/completions", json!({"messages": messages}), "cache_n cached_tokens"),
        ("/v1/responses", json!({"input": text, "max_output_tokens": 1}), "cached_tokens"),
        ("/v1/messages", json!({"messages": messages}), "cache_read_input_tokens"),
    ] {
        body["max_tokens"] = json!(1);
        body["stream_options"] = json!({"include_usage": true});
        body["timings_per_token"] = json!(true);
        // Its first token is a whole character, without which some streams lack their start.
        body["logit_bias"] = json!([[300, 100]]);
        body["temperature"] = json!(0);
        let mut ask = |stream: bool| {
            body["stream"] = json!(stream);
            server.request("/completion", Some(&json!({"prompt": [258, 257], "n_predict": 1})));
            let before = server.counted();
            (json!(server.events(path, &body)), (server.counted() - before) as f64)
        };
        let (cold, computed) = ask(false);
        let total = computed + all(&cold, fields.split(' ').next().unwrap())[0];
        for stream in [false, true] {
            let (events, computed) = ask(stream);
            assert!(computed == 1.0 && total > 90.0, "{path}: {computed} of {total}");
            for field in fields.split(' ') {
                let mut cached = all(&events, field);
                cached.dedup();
                assert_eq!(cached, [total - 1.0], "{path}: {events}");
            }
            let uncached = if path == "/v1/messages" { 1.0 } else { total };
            assert!(all(&events, "input_tokens").iter().all(|it| *it == uncached), "{events}");
            assert!(all(&events, "prompt_tokens").iter().all(|it| *it == total), "{events}");
            assert!(all(&events, "prompt_n").iter().all(|it| *it == 1.0), "{events}");
            assert_eq!(all(&events, "prompt_per_token_ms"), all(&events, "prompt_ms"));
            assert_eq!(
                events[0]["prompt"],
                if stream { Value::Null } else { cold[0]["prompt"].clone() }
            );
        }
    }
}

#[test]
fn in_progress_reports_chosen_fields_and_several_completions() {
    let cache = Cache::default();
    let launch = launch("plain").args("-np 2 -no-kvu");
    let [first, second, third] = [1, 2, 3].map(|seed| words(seed, 300));
    fill(&launch, &cache, &[&first, &second, &third]);
    let server = launch.cached(&cache);

    let fields = json!({"stream": true, "return_progress": true, "timings_per_token": true});
    let events =
        server.events("/completion", &Server::completion(json!(then(&first, 4, 100)), fields));
    assert_eq!(all(&json!(events), "cache"), [0.0, 128.0, 256.0, 300.0, 300.0]);
    let progress = Vec::from_iter(events[..5].iter().map(counts));
    assert_eq!(progress, [[0, 0], [128, 0], [256, 0], [300, 84], [300, 100]]);

    let fields = json!({"response_fields": ["timings/cache_n", "timings/prompt_n"]});
    let reply = server.request("/completion", Some(&Server::completion(json!(second), fields)));
    assert_eq!(reply, json!({"timings/cache_n": 299, "timings/prompt_n": 1}));

    let request = Server::completion(json!(then(&third, 5, 7)), json!({"n_cmpl": 2}));
    let replies = server.request("/completion", Some(&request));
    assert_eq!([counts(&replies[0]), counts(&replies[1])], [[300, 7]; 2]);
}

#[test]
fn for_slots_that_share_their_batches() {
    for name in ["plain", "hybrid"] {
        let cache = Cache::default();
        let launch = Launch::new(name).args("-np 4 -kvu -b 256");
        let [long, short] = [words(1, 500), words(2, 200)];
        fill(&launch, &cache, &[&long, &short]);
        let server = launch.cached(&cache);
        let prompts = [then(&long, 3, 20), words(4, 230), then(&short, 5, 30)];
        let request = Server::completion(json!(prompts), json!({"n_predict": 1}));
        let before = server.counted();
        let replies = server.request("/completion", Some(&request));
        let counts = [0, 1, 2].map(|index| counts(&replies[index]));
        let tail = if name == "plain" { 0 } else { 4 };
        assert_eq!(counts, [[500 - tail, 20 + tail], [0, 230], [200 - tail, 30 + tail]], "{name}");
        assert_eq!(server.counted() - before, 280 + 2 * tail);
    }
}

#[test]
fn with_deferred_tokens_and_with_drafts() {
    let draft = launch("plain").path("--model-draft", &model("plain-other"));
    for launch in [
        launch("hybrid"),
        launch("swa"),
        // The last batch is a full one, whose output is deferred too.
        launch("hybrid").args("--ctx-checkpoints 0"),
        launch("draft-hybrid").args("--spec-type draft-mtp"),
        draft.args("--spec-type draft-simple"),
    ] {
        let cache = Cache::default();
        let prompt = words(1, 512);
        fill(&launch, &cache, &[&prompt[..511]]);
        let server = launch.cached(&cache);
        let reply = server.complete_with(&prompt, json!({"n_predict": 1}));
        let [cached, computed] = counts(&reply.json);
        let restored = format!("restored {cached} of 512 tokens");
        assert!(
            server.logged(&restored) > 0 && computed == 512 - cached && computed <= 8,
            "{reply:?}"
        );
        // What the slot has kept is not counted twice.
        let [cached, computed] = counts(&server.complete(&then(&prompt, 2, 30)).json);
        assert!((30..=38).contains(&computed) && cached == 542 - computed, "{cached} {computed}");
    }
}

#[test]
fn with_moved_text_and_behind_a_request_that_was_cancelled() {
    let cache = Cache::default();
    let text = words(1, 700);
    let mut server = launch("plain").preload(&preload("pause")).cached_with(&cache, SHIFTED);
    assert_counts_truly(&server.complete(&[&words(2, 20), &text[..]].concat()));
    let moved = server.complete(&[&words(3, 50), &text[..]].concat());
    assert!(moved.computed < 200);
    assert_counts_truly(&moved);

    let again = [&words(2, 20), &text[..]].concat();
    server.hang_up(&Server::completion(json!(again), json!({})), 2).unwrap();
    server.wait_until_idle().unwrap();
    assert_eq!(counts(&server.complete(&again).json), [719, 1]);
}

#[test]
fn a_server_that_reads_its_counts_otherwise_keeps_its_own_and_doctor_says_so() {
    let cache = Cache::default();
    let prompt = words(1, 300);
    fill(&launch("plain"), &cache, &[&prompt]);
    let other = preload("other_stats");
    let server = launch("plain").preload(&other).cached(&cache);
    let reply = server.complete(&prompt);
    assert_eq!((reply.computed, counts(&reply.json)), (1, [300, 0]));
    assert_eq!(server.logged("its replies count our hits as computed"), 1);

    let mut doctor = cache.kvkeep("doctor");
    doctor.arg("--").arg(dependency("llama/bin/llama-server")).arg("-m").arg(model("plain"));
    let report =
        String::from_utf8(doctor.env("LD_PRELOAD", other).output().unwrap().stdout).unwrap();
    assert!(
        report.contains("note    counts   cache_n and cached_tokens are not corrected"),
        "{report}"
    );
}
