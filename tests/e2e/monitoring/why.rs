//! `kvkeep why`, mostly after the servers have stopped.

use std::fs;
use std::path::PathBuf;

use kvkeep_tests::{Cache, Launch, Server, succeed, wait_until, words};
use serde_json::{Value, json};

use crate::fill;

/// It has a chat template and a token for each pair of letters, and is a hybrid.
fn agent() -> Launch {
    Launch::new("agent").args("-np 1")
}

fn chat(server: &Server, mut request: Value) -> Value {
    request["max_tokens"] = json!(1);
    let reply = server.request("/v1/chat/completions", Some(&request));
    assert!(reply["error"].is_null(), "{reply}");
    reply
}

fn with_system(text: &str) -> Value {
    let system = format!("{text} {}", "Follow the rules. ".repeat(30));
    json!({"messages": [{"role": "system", "content": system}, {"role": "user", "content": "Hi"}]})
}

/// Sends each request to a new server, and returns the replies.
fn restarting(cache: &Cache, options: &str, requests: &[Value]) -> Vec<Value> {
    let ask = |request: &Value| {
        let server = agent().cached_with(cache, options);
        let reply = chat(&server, request.clone());
        server.stop();
        reply
    };
    requests.iter().map(ask).collect()
}

fn misses(cache: &Cache) -> Vec<Value> {
    cache.report("why")["misses"].as_array().unwrap().clone()
}

fn notes(cache: &Cache) -> Vec<PathBuf> {
    let mut files = cache.all_files();
    files.retain(|file| file.extension().is_some_and(|it| it == "misses"));
    files
}

#[track_caller]
fn assert_contains(text: &Value, part: &str) {
    assert!(text.as_str().unwrap_or_default().contains(part), "{text} lacks {part:?}");
}

#[test]
fn a_date_is_shown_old_beside_new_with_what_it_has_cost_over_restarts() {
    let cache = Cache::default();
    let days = ["Monday", "Thursday", "Friday"];
    let requests = days.map(|day| with_system(&format!("You help. Today is {day}.")));
    let replies = restarting(&cache, "", &requests);
    let [cold, second, third] =
        [0, 1, 2].map(|at| replies[at]["timings"]["prompt_n"].as_u64().unwrap());

    let report = cache.report("why");
    let [miss] = &misses(&cache)[..] else { panic!("{report:#}") };
    assert_eq!(
        [&miss["reason"], &miss["cause"], &miss["model"]],
        ["diverged", "date", "agent.gguf"]
    );
    assert_eq!([&miss["requests"], &miss["tokens"]], [2, second + third]);
    assert_eq!([&report["new_text"]["requests"], &report["new_text"]["tokens"]], [1, cold]);
    let waited: f64 = replies.iter().map(|it| it["timings"]["prompt_ms"].as_f64().unwrap()).sum();
    assert!((1e-6..waited / 1e3).contains(&miss["time_s"].as_f64().unwrap()), "{report:#}");
    assert_contains(
        &miss["difference"]["old"],
        "<|im_start|>system\nYou help. Today is Monday. Follow",
    );
    assert_contains(
        &miss["difference"]["new"],
        "<|im_start|>system\nYou help. Today is Friday. Follow",
    );

    let text = succeed(&mut cache.kvkeep("why"));
    let place = format!("lost, all at token {}\n", miss["first_token"]);
    let lines = Vec::from_iter(text.lines());
    assert!(text.starts_with("diverged: 2 requests, ") && text.contains(&place), "{text}");
    assert_eq!(
        [lines[2].find("Monday"), lines[3].find("Friday")],
        [lines[4].find('^'); 2],
        "{text}"
    );
}

#[test]
fn the_causes_of_agents_have_their_remedies_and_the_costliest_comes_first() {
    let cache = Cache::default();
    let server = agent().cached(&cache);
    for build in ["e51", "07a", "c3d"] {
        let system = format!("x-anthropic-billing-header: cc_version=2.1.9.{build}; cch=a5145;");
        let mut request = with_system("");
        request["system"] = json!(system);
        request["max_tokens"] = json!(1);
        request["messages"] = json!([{"role": "user", "content": "Go on. ".repeat(100)}]);
        assert!(server.request("/v1/messages", Some(&request))["error"].is_null());
    }
    let function = |name| json!({"name": name, "description": "Does so.", "parameters": {}});
    for names in [["list", "read"], ["read", "list"]] {
        let tools = names.map(|name| json!({"type": "function", "function": function(name)}));
        chat(&server, json!({"messages": [{"role": "user", "content": "Hi"}], "tools": tools}));
    }
    let mut messages = vec![json!({"role": "user", "content": "Why?"})];
    chat(&server, json!({"messages": messages}));
    messages.push(json!({"role": "assistant", "reasoning_content": "Hm.", "content": "Because."}));
    messages.push(json!({"role": "user", "content": "Really?"}));
    chat(&server, json!({"messages": messages}));

    server.stop();

    let known = Vec::from_iter(misses(&cache).into_iter().filter(|it| !it["cause"].is_null()));
    assert_eq!(known.len(), 3, "{:#}", cache.report("why"));
    for (miss, (cause, requests, remedy)) in known.iter().zip([
        ("attribution_header", 2, "CLAUDE_CODE_ATTRIBUTION_HEADER=0"),
        ("tools", 1, "in the same order"),
        ("dropped_reasoning", 1, "--reasoning-preserve"),
    ]) {
        assert_eq!(
            (&miss["cause"], &miss["requests"]),
            (&json!(cause), &json!(requests)),
            "{known:#?}"
        );
        assert_contains(&miss["remedy"], remedy);
    }
}

#[test]
fn a_reply_that_returns_without_its_reasoning_diverges_where_its_prompt_ended() {
    let cache = Cache::default();
    let launch = Launch::new("plain");
    let prompt = "Question? Answer:";
    let grammar = r#"root ::= "<think>Hm.</think>Yes.""#;
    for request in [
        json!({"prompt": prompt, "grammar": grammar, "n_predict": 40}),
        json!({"prompt": format!("{prompt}Yes. Another question?"), "n_predict": 1}),
    ] {
        let server = launch.cached(&cache);
        server.request("/completion", Some(&request));
        server.stop();
    }
    let [miss] = &misses(&cache)[..] else { panic!("{:#}", cache.report("why")) };
    assert_eq!(miss["cause"], "dropped_reasoning");
    assert_contains(&miss["difference"]["old"], "Answer:<think>Hm.</think>Yes");
}

#[test]
fn a_budget_below_one_conversation_and_other_settings_are_named() {
    let cache = Cache::default();
    let launch = Launch::new("plain");
    let prompt = words(1, 1500);
    let ask = |options| {
        let server = launch.cached_with(&cache, options);
        server.complete(&prompt);
        server.stop();
    };
    ask("--disk 1M");
    ask("");
    let sizes = cache.all_files().into_iter().map(|it| it.metadata().unwrap().len());
    let bytes: u64 = sizes.map(|size| size.next_multiple_of(4096)).sum();
    assert!(bytes <= 1_000_000, "{bytes}");
    ask("--namespace other --disk 100M");
    let [settings, budget] = &misses(&cache)[..] else { panic!("{:#}", cache.report("why")) };
    assert_eq!([&settings["reason"], &settings["detail"]], ["other_settings", "namespace"]);
    assert!(succeed(&mut cache.kvkeep("why")).contains("\n  detail  namespace\n"));
    assert_eq!(budget["cause"], "budget");
    assert_contains(&budget["remedy"], "takes 2.2 MiB. Give --disk");
}

#[test]
fn no_character_of_a_prompt_commands_the_terminal() {
    let cache = Cache::default();
    let texts = ["\x1b]0;a\x07\u{202e} \r\u{9b}2J", "\x1b]0;a\x07\u{202e} \x7f\u{2066}\x08"];
    restarting(&cache, "", &texts.map(with_system));
    for format in [&[][..], &["--json"]] {
        let text = succeed(cache.kvkeep("why").args(format));
        assert!(text.chars().all(|it| it == '\n' || (' '..='~').contains(&it)), "{text:?}");
        assert!(
            ["u{1b}]0;a", "u{202e}", "u{9b}2J", "u{2066}"].iter().all(|it| text.contains(it)),
            "{text}"
        );
    }
}

#[test]
fn text_is_shown_only_while_the_folder_holds_its_tokens() {
    let cache = Cache::default();
    // The difference lies at the edge of the fourth block.
    let requests = ["Ann", "Bob"].map(|name| with_system(&format!("The password of {name}")));
    restarting(&cache, "--block-size 4", &requests);
    let difference = || misses(&cache)[0]["difference"].clone();
    assert_contains(&difference()["old"], "The password of Ann Follow the");
    for note in notes(&cache) {
        assert!(!String::from_utf8_lossy(&fs::read(note).unwrap()).contains("password"));
    }

    let start = format!("-{}.kv", misses(&cache)[0]["first_token"]);
    let blocks = cache.blocks().into_iter().filter(|it| it.to_str().unwrap().ends_with(&start));
    fs::remove_file(blocks.max_by_key(|it| it.metadata().unwrap().created().unwrap()).unwrap())
        .unwrap();
    assert_contains(&difference()["old"], "The password of Ann");
    assert_eq!(difference()["new"], Value::Null);
    cache.blocks().iter().for_each(|block| fs::remove_file(block).unwrap());
    assert_eq!(difference(), Value::Null);
}

#[test]
fn nothing_is_shown_of_a_private_prompt_on_either_side() {
    let cache = Cache::default();
    let server = agent().cached(&cache);
    for (name, is_cached) in [("Ann", true), ("Secret", false), ("Bob", true)] {
        let mut request = with_system(&format!("The password of {name}"));
        request["cache_prompt"] = json!(is_cached);
        chat(&server, request);
    }
    server.stop();
    let report = cache.report("why").to_string();
    let shown = ["Ann", "Bob", "ask not to be cached", "Secret"].map(|it| report.contains(it));
    assert_eq!(shown, [true, true, true, false], "{report}");
}

#[test]
fn clear_removes_what_it_covers_and_a_running_server_does_not_bring_that_back() {
    let cache = Cache::default();
    let recorded = || cache.report("why")["new_text"]["tokens"].as_u64().unwrap();
    fill(&Launch::new("plain-other"), &cache, &[&words(1, 100)]);
    let server = Launch::new("plain").cached(&cache);
    server.complete(&words(2, 200));
    wait_until("record its miss", || recorded() == 300);
    cache.report("clear --older-than 1h");
    assert_eq!((recorded(), notes(&cache).len()), (300, 2));
    cache.report("clear --model plain-other");
    assert_eq!((recorded(), notes(&cache).len()), (200, 1));
    cache.report("clear --older-than 0s");
    assert_eq!((recorded(), notes(&cache).len()), (0, 0));
    server.complete(&words(3, 50));
    server.stop();
    assert_eq!((recorded(), cache.report("verify")["problems"].clone()), (50, json!([])));
    cache.report("clear");
    assert_eq!((recorded(), notes(&cache).len()), (0, 0));
}
