//! What is not understood runs untouched, stores nothing, and gets one line that says why.

use std::path::Path;

use kvkeep_tests::{Cache, Launch, model, preload, words};
use serde_json::json;

#[track_caller]
fn assert_passes_through(launch: &Launch, reason: &str) {
    let (cache, prompt) = (Cache::default(), words(1, 300));
    let control = launch.stock().complete(&prompt);
    for _ in 0..2 {
        let server = launch.cached(&cache);
        let reply = server.complete(&prompt);
        assert_eq!(reply.computed, control.computed);
        reply.assert_equals(&control);
        server.complete(&words(2, 50));
        assert_eq!((server.logged("passing through"), server.logged(reason)), (1, 1));
        server.stop();
    }
    assert_eq!(cache.stat("disk_bytes"), 0);
}

#[test]
fn a_sliding_window_model() {
    assert_passes_through(&Launch::new("swa"), "sliding-window");
    assert_passes_through(&Launch::new("swa").args("--swa-full"), "sliding-window");
}

#[test]
fn a_hybrid_model() {
    assert_passes_through(&Launch::new("hybrid"), "hybrid");
}

#[test]
fn a_recurrent_model() {
    assert_passes_through(&Launch::new("recurrent"), "recurrent");
}

#[test]
fn a_lora_adapter() {
    assert_passes_through(&Launch::new("plain").path("--lora", &model("plain-lora")), "LoRA");
}

#[test]
fn a_control_vector() {
    let launch = Launch::new("plain").path("--control-vector", &model("plain-cvec"));
    assert_passes_through(&launch, "control vector");
}

#[test]
fn a_llama_cpp_that_fails_the_self_test() {
    assert_passes_through(&Launch::new("plain").preload(&preload("other_state")), "self-test");
}

#[test]
fn only_the_requests_with_an_adapter_when_it_changes_per_request() {
    let launch = Launch::new("plain").args("-np 1").path("--lora", &model("plain-lora"));
    let (cache, prompt) = (Cache::default(), words(1, 300));
    let (server, stock) = (launch.cached(&cache), launch.stock());
    let replies = [(1, 300), (0, 300), (1, 300), (0, 1)].map(|(scale, computed)| {
        let fields = json!({"lora": [{"id": 0, "scale": scale}]});
        let reply = server.complete_with(&prompt, fields.clone());
        assert_eq!(reply.computed, computed);
        reply.assert_close_to(&stock.complete_with(&prompt, fields));
        reply
    });
    assert!(replies[0].distance(&replies[1]) > 0.1, "the adapter should matter");
}

#[test]
fn embeddings() {
    for pooling in ["mean", "none"] {
        let (launch, cache) =
            (Launch::new("plain").args("--embeddings --pooling").args(pooling), Cache::default());
        let request = json!({"input": words(1, 100)});
        let server = launch.cached(&cache);
        let ours = server.request("/embeddings", Some(&request));
        assert!(ours[0]["embedding"].is_array(), "{ours}");
        assert!(ours == launch.stock().request("/embeddings", Some(&request)));
        assert_eq!((server.lines().len(), server.logged("computes embeddings")), (1, 1));
        server.stop();
        assert_eq!(cache.stat("disk_bytes"), 0);
    }
}

#[test]
fn a_program_that_is_not_llama_cpp_notices_nothing() {
    let cache = Cache::default();
    let mut command = cache.run("", Path::new("sh"));
    let output = command.args(["-c", "ls / >/dev/null && echo fine; exit 7"]).output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(7), &b"fine\n"[..]));
    assert!(output.stderr.is_empty() && !cache.dir().exists());
}
