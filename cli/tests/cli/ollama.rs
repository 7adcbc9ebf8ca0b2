//! `kvkeep run -- ollama serve`, with our llama-server in the place of the one that Ollama ships.

use std::process::Command;

use kvkeep_tests::{Launch, Server, Signal, then, words};
use serde_json::json;

use crate::sandbox::{KVKEEP, Sandbox, dependency, finish, model};

const DROP_IN: &str = include_str!("../../../install/ollama.conf");

/// Treats a server as Ollama does: it lies beside its libraries, is a child with the whole
/// environment, gets these flags and a model named by its hash, and is unloaded with SIGKILL.
const OLLAMA: &str = r#"#!/bin/sh
[ "$1" = serve ] && shift || exit 2
lib=$(dirname "$0")/../lib/ollama
LD_LIBRARY_PATH=$lib LLAMA_MEDIA_MARKER="<__ollama_media_$$__>" "$lib/llama-server" "$@" \
    --model "$HOME"/.ollama/models/blobs/sha256-* --no-webui --offline -np 1 --log-verbosity 4 \
    --no-log-prefix --no-log-timestamps --no-jinja --chat-template chatml --flash-attn auto \
    -b 512 -ub 512 --context-shift --keep 4 &
trap 'kill -KILL $!; wait; exit 0' TERM
wait
"#;

fn install(name: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let [llama, model] = [dependency("llama"), model(name)];
    sandbox.shell(&format!(
        "mkdir -p bin lib/ollama home/.ollama/models/blobs
         ln -s {KVKEEP:?} bin/kvkeep
         cp {llama:?}/bin/llama-server lib/ollama
         ln -s {llama:?}/lib/*.so* lib/ollama
         cp {model:?} home/.ollama/models/blobs/sha256-$(sha256sum <{model:?} | cut -c -64)"
    ));
    sandbox.install("bin/ollama", OLLAMA);
    sandbox
}

/// The service's command, as the drop-in has it.
fn service(sandbox: &Sandbox) -> Command {
    let drop_in = DROP_IN.replace("%C", sandbox.path("caches").to_str().unwrap());
    let last = |key| drop_in.lines().rev().find_map(|line| line.strip_prefix(key)).unwrap();
    let mut command = sandbox.command("env");
    command.arg(format!("PATH={}:/usr/bin:/bin", sandbox.path("bin").display()));
    // A busy machine must not turn a hit into a miss.
    command.args(["KVKEEP_DISK_DEADLINE=10m", last("Environment=")]);
    command.args(last("ExecStart=").split(' '));
    command
}

/// The stand-in must end its child, also when a test fails.
struct Loaded(Server);

impl Drop for Loaded {
    fn drop(&mut self) {
        self.0.signal(Signal::TERM);
        self.0.wait_until("unload", |server| server.try_request("/health", None).is_err());
    }
}

#[test]
fn a_model_that_was_killed_when_idle_restores_its_prompt() {
    // A hybrid's last checkpoint lies 4 tokens before the prompt's end.
    for (name, kept, files) in [("plain", 600, "*-512.kv"), ("hybrid", 596, "*-512.kv *-596.state")]
    {
        let sandbox = install(name);
        let launch = Launch::new(name);
        let load = || Loaded(launch.clone().without_model().start(|_| service(&sandbox)));
        let first = words(1, 600);
        let second = then(&first[..kept], 2, 30);

        let mut loaded = load();
        assert_eq!(loaded.0.complete_with(&first, json!({ "n_predict": 1 })).computed, 600);
        let script = format!("cd caches/kvkeep-ollama/blocks && ls {files}");
        let is_saved = || finish(sandbox.command("sh").args(["-c", &script])).code == Some(0);
        loaded.0.wait_until("save", |_| is_saved());
        drop(loaded);

        let loaded = load();
        let reply = loaded.0.complete(&second);
        assert_eq!(reply.computed, 30, "{name}");
        reply.assert_close_to(&launch.stock().complete(&second));
        assert_eq!(loaded.0.logged("uncached") + loaded.0.logged("warning"), 0);
    }
}

#[test]
fn an_ollama_with_llama_cpp_inside_it_runs_and_is_told_which_version_is_cached() {
    let sandbox = Sandbox::new();
    let source = "#include <stdio.h>\nint main(void) { puts(\"llama_model_loader\"); return 7; }";
    sandbox.compile("ollama", source, "");
    finish(&mut sandbox.kvkeep("run -- ./ollama serve")).exits(7).says("needs Ollama 0.30");
}
