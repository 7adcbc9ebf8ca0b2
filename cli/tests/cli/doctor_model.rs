//! `kvkeep doctor`'s verdict on a command's models, from two versions of llama.cpp.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use kvkeep_tests::wait_until;
use serde_json::{Value, json};

use crate::doctor::check;
use crate::sandbox::{Sandbox, dependency, finish, llama_server, model};

pub fn servers() -> [PathBuf; 2] {
    [llama_server(), dependency("llama-9222/bin/llama-server")]
}

/// `doctor` with these options, for `program` with the arguments in `words`. A word `@NAME` is the
/// path of a test model.
pub fn doctor(sandbox: &Sandbox, options: &str, program: &Path, words: &str) -> Command {
    let mut doctor = sandbox.kvkeep(&format!("doctor --json {options} --"));
    let argument = |word: &str| word.strip_prefix('@').map_or(word.into(), model);
    doctor.arg(program).args(words.split_whitespace().map(argument));
    doctor
}

#[track_caller]
pub fn assert_says(doctor: &mut Command, will_attach: Option<bool>, detail: &str) -> Value {
    let report = finish(doctor).exits(i32::from(will_attach == Some(false))).json();
    assert_eq!(report["will_attach"].as_bool(), will_attach, "{report:#}");
    assert!(check(&report, "model")["detail"].as_str().unwrap().contains(detail), "{report:#}");
    report
}

/// Puts a test model into llama.cpp's cache of downloads, as `repository:Q8_0`.
fn download(sandbox: &Sandbox, repository: &str, name: &str) {
    let commit = "a".repeat(40);
    let hub = sandbox.path("home/.cache/huggingface/hub");
    let dir = hub.join(format!("models--{}", repository.replace('/', "--")));
    let snapshot = dir.join("snapshots").join(&commit);
    fs::create_dir_all(&snapshot).unwrap();
    fs::create_dir_all(dir.join("refs")).unwrap();
    fs::write(dir.join("refs/main"), commit).unwrap();
    symlink(model(name), snapshot.join("model-Q8_0.gguf")).unwrap();
}

#[test]
fn both_versions_tell_what_is_cached_and_why_the_rest_is_not() {
    let sandbox = Sandbox::new();
    for server in servers() {
        for (words, is_cached, detail) in [
            ("-m @plain", true, "will be cached: 1536 bytes a token"),
            ("-m @hybrid --no-warmup", true, "checkpoints of"),
            ("-m @uncached-encoder --no-warmup", false, "passes through"),
            ("-m @uncached-non-causal", false, "passes through: attention is not causal"),
            ("-m @plain --embeddings", false, "computes embeddings"),
        ] {
            let report =
                assert_says(&mut doctor(&sandbox, "", &server, words), Some(is_cached), detail);
            assert_eq!(check(&report, "model")["status"], if is_cached { "ok" } else { "failed" });
            let counts = match (is_cached, server == llama_server()) {
                (true, true) => "replies count restored tokens as cached",
                (true, false) => "not corrected, as this server does not show us single requests;",
                (false, _) => "cannot tell",
            };
            assert!(check(&report, "counts")["detail"].to_string().contains(counts), "{report:#}");
        }
    }
}

#[test]
fn with_a_draft_model_the_verdict_is_the_targets() {
    let sandbox = Sandbox::new();
    for server in servers() {
        let pair =
            |models| doctor(&sandbox, "", &server, &format!("{models} --spec-type draft-simple"));
        assert_says(&mut pair("-m @uncached-non-causal -md @plain"), Some(false), "not causal");
        assert_says(&mut pair("-m @plain -md @uncached-non-causal"), Some(true), "will be cached");
    }
}

#[test]
fn variables_count_as_in_llama_cpp() {
    let sandbox = Sandbox::new();
    let with = |name, value: &str, words| {
        let mut doctor = doctor(&sandbox, "", &llama_server(), words);
        doctor.env("LLAMA_ARG_MODEL", model("uncached-pooled")).env(name, value);
        doctor
    };
    assert_says(&mut with("LLAMA_ARG_POOLING", "none", ""), Some(true), "will be cached");
    assert_says(&mut with("LLAMA_ARG_POOLING", "none", "--pooling cls"), Some(false), "embeddings");
    let mut uncached = with("LLAMA_ARG_CACHE_PROMPT", "0", "-m @plain");
    assert_says(&mut uncached, Some(false), "not to be cached");
}

#[test]
fn the_budgets_count_also_if_the_folder_only_remembers_one() {
    let sandbox = Sandbox::new();
    let swa = |options| doctor(&sandbox, options, &llama_server(), "-m @swa");
    assert_says(&mut swa("--disk 0 --ram 0"), Some(false), "are all 0");
    assert_says(&mut swa("--disk 0 --ram 100M"), Some(true), "will be cached");
    kvkeep_engine::folder::Folder::open(&sandbox.path("small"), 150_000).unwrap();
    assert_says(&mut swa("--dir small"), Some(false), "holds a checkpoint");
}

#[test]
fn a_self_test_that_the_folder_remembers_counts_and_is_not_run_again() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.kvkeep("run --dir cache --");
    run.arg(llama_server()).args(["--host", "server.sock", "-m"]).arg(model("plain"));
    let log = sandbox.path("log");
    let mut server = run.stderr(fs::File::create(&log).unwrap()).spawn().unwrap();
    wait_until("the self-test", || fs::read_to_string(&log).unwrap().contains("caching in"));
    let beside = finish(&mut doctor(&sandbox, "--dir cache", &llama_server(), "-m @plain"));
    server.kill().unwrap();
    server.wait().unwrap();
    let report = beside.exits(0).stdout;
    assert!(report.contains("tested with 8 tokens"), "{report}");
}

#[test]
fn a_downloaded_model_is_tried_and_another_is_unknown() {
    let sandbox = Sandbox::new();
    download(&sandbox, "maker/here", "plain");
    for server in servers() {
        let says = |words, will_attach, detail| {
            let mut doctor = doctor(&sandbox, "", &server, words);
            assert_says(doctor.env("MODEL_ENDPOINT", "http://127.0.0.1:1/"), will_attach, detail);
        };
        says("-hf maker/here", Some(true), "will be cached");
        says("-hf maker/elsewhere", None, "not downloaded yet");
        says("-m @plain -hfd maker/elsewhere", None, "not downloaded yet");
    }
}

#[test]
fn a_router_gets_a_verdict_for_each_model() {
    let sandbox = Sandbox::new();
    download(&sandbox, "maker/here", "plain");
    fs::create_dir(sandbox.path("models")).unwrap();
    for name in ["chat", "embedder"] {
        symlink(model("plain"), sandbox.path(&format!("models/{name}.gguf"))).unwrap();
    }
    let presets = "[chat]\nload-on-startup = true\nlog-file = chat.log\n\
                   [embedder]\nembeddings = true\n[empty]\nc = 512\n";
    fs::write(sandbox.path("presets.ini"), presets).unwrap();
    for server in servers() {
        let mut router = doctor(&sandbox, "", &server, "--models-dir models");
        router.env("LLAMA_ARG_MODELS_PRESET", "presets.ini");
        let report = assert_says(&mut router, Some(true), "4 models, and 2 will be cached");
        let models = report["models"].as_array().unwrap();
        assert_eq!(
            Value::from_iter(models.iter().map(|it| json!([it["name"], it["cached"]]))),
            json!([
                ["chat", true],
                ["embedder", false],
                ["empty", null],
                ["maker/here:Q8_0", true]
            ])
        );
        assert!(!sandbox.path("chat.log").exists());
    }
}

#[test]
fn a_router_fails_if_it_caches_nothing_and_its_names_stay_text() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("models")).unwrap();
    symlink(model("uncached-pooled"), sandbox.path("models/a\x1b[2J\u{202e}.gguf")).unwrap();
    let mut router = sandbox.kvkeep("doctor --");
    let text = finish(router.arg(llama_server()).args(["--models-dir", "models"])).exits(1).stdout;
    assert!(text.contains("a\u{fffd}[2J\u{fffd}: passes through"), "{text}");
}

#[test]
fn of_a_server_that_does_not_start_it_cannot_tell() {
    let sandbox = Sandbox::new();
    let whole = fs::read(model("plain")).unwrap();
    fs::write(sandbox.path("short.gguf"), &whole[..whole.len() - 1000]).unwrap();
    for (words, detail) in [
        ("-m short.gguf", "error loading model"),
        ("-m missing.gguf", "No such file"),
        ("-m @plain --nonsense", "invalid argument: --nonsense"),
        ("--models-preset missing.ini", "cannot read missing.ini"),
    ] {
        let report = assert_says(&mut doctor(&sandbox, "", &llama_server(), words), None, detail);
        assert_eq!(check(&report, "model")["status"], "note");
    }
}
