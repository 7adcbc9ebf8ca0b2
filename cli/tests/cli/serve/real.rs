//! The comparison, on the real llama-server.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{each, write_chats};
use crate::bench::{assert_nothing_is_left, install_server};
use crate::sandbox::{Sandbox, finish, model};

/// Four prompts of 200 tokens, of which 100 are the same.
const SHARED: &str = "--requests 4 --lengths fixed --prompt-tokens 200 --output-tokens 4 \
                      --prefix-share 0.5 --arrivals static --concurrency 1";

fn compare(sandbox: &Sandbox, prelude: &str, options: &str) -> Command {
    install_server(sandbox, prelude);
    let mut command = sandbox.kvkeep("bench serve --json --threads 1 --llama-server ./server");
    command.arg("--model").arg(model("plain")).args(options.split_whitespace());
    command
}

fn of_arms(report: &Value, field: &str) -> [Value; 3] {
    [report, &report["stock"], &report["baseline"]].map(|run| run["summary"][field].clone())
}

#[test]
fn only_kvkeep_keeps_a_prefix_over_a_restart() {
    let sandbox = Sandbox::new();
    let options = format!("{SHARED} --restart-after 2 --ram 64MiB --slots 2 -- --no-warmup");
    let report =
        finish(&mut compare(&sandbox, "echo \"$@\" >>arguments", &options)).exits(0).json();
    assert_nothing_is_left(&sandbox);
    assert_eq!(of_arms(&report, "tokens_computed"), [500, 600, 800]);
    assert_eq!(of_arms(&report, "tokens_restored"), [100, 0, 0]);
    assert_eq!(of_arms(&report, "tokens_ideal"), [500; 3]);
    for run in [&report, &report["stock"], &report["baseline"]] {
        assert_eq!(each(run, "prompt_tokens"), [200; 4]);
        assert_eq!(each(run, "output_tokens"), [4; 4]);
        assert!(run["restart_ms"][0].as_f64() < run["restart_ms"][1].as_f64());
    }
    let ram = sandbox.shell("grep -e --no-warmup arguments | grep -o -e '--cache-ram [0-9]*'");
    let ram = Vec::from_iter(ram.split_whitespace().skip(1).step_by(2));
    assert_eq!(ram, ["0", "0", "0", "64", "64", "0", "0"]);
}

#[test]
fn a_chats_later_turns_hit_and_a_reply_at_its_limit_is_truncated() {
    let sandbox = Sandbox::new();
    let chat = ["What is the first thing to know here?", "And what is the second thing to know?"];
    write_chats(&sandbox, &[&chat]);
    let options = "--dataset chats.json --multi-turn --conversations 1 --requests 2 --max-tokens 3 \
                   --skip stock,off";
    let report = finish(&mut compare(&sandbox, "", options)).exits(0).json();
    assert!(report["stock"].is_null() && report["baseline"].is_null());
    assert_eq!(each(&report, "truncated"), [true; 2]);
    assert!(
        each(&report, "cached_tokens")[1].as_u64() >= each(&report, "prompt_tokens")[0].as_u64()
    );
}

#[test]
fn prompts_that_do_not_fit_are_failures_with_the_servers_reason() {
    let sandbox = Sandbox::new();
    let options = "--requests 2 --lengths fixed --prompt-tokens 600 --output-tokens 4 \
                   --arrivals static --slot-tokens 256 --skip stock,off";
    let finished = finish(&mut compare(&sandbox, "", options)).exits(1).says("context size");
    assert_eq!(each(&finished.json(), "status"), ["failed"; 2]);
}

#[test]
fn a_kvkeep_that_is_not_there_is_no_result() {
    let sandbox = Sandbox::new();
    let finished = finish(&mut compare(&sandbox, "unset LD_PRELOAD", SHARED)).exits(1);
    assert!(finished.says("kvkeep never attached").json()["notes"].to_string().contains("never"));
    assert_nothing_is_left(&sandbox);
}

#[test]
fn ctrl_c_keeps_the_finished_arms_and_leaves_no_server() {
    let sandbox = Sandbox::new();
    // Stock's server never comes up.
    let prelude = "case \"$*\" in *'--cache-ram 64'*) exec sleep 1000;; esac";
    let mut command = compare(&sandbox, prelude, &format!("{SHARED} --ram 64MiB"));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut progress = BufReader::new(child.stderr.take().unwrap()).lines();
    progress.find(|line| line.as_ref().unwrap().contains("[stock]")).unwrap().unwrap();
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(130));
    assert_nothing_is_left(&sandbox);
    assert_eq!(each(&serde_json::from_slice(&output.stdout).unwrap(), "status"), ["ok"; 4]);
}
