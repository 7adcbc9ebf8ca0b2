//! `--remote` in `run`, `doctor` and `bench agents`. None of them ever shows a password.

use std::ffi::OsStr;

use kvkeep_tests::{Mooncake, Valkey, wait_until};

use crate::bench::{bench, of_agents};
use crate::sandbox::{Finished, Sandbox, dependency, finish};

#[track_caller]
fn discreet(finished: Finished) -> Finished {
    assert!(!finished.stdout.contains("hunter2") && !finished.stderr.contains("hunter2"));
    finished
}

#[test]
fn a_malformed_url_is_refused_with_the_accepted_forms() {
    let sandbox = Sandbox::new();
    let forms = "expected redis://[[USER]:PASSWORD@]HOST[:PORT]";
    for url in [
        "localhost:6379",
        "http://:hunter2@store",
        "redis://:hunter2@store:port",
        "mooncake://:hunter2@master",
    ] {
        for words in [
            "run --remote URL -- true",
            "doctor --remote=URL",
            "bench agents --model /dev/null --remote URL",
        ] {
            discreet(finish(&mut sandbox.kvkeep(&words.replace("URL", url)))).exits(2).says(forms);
        }
        let inherited = finish(sandbox.kvkeep("run -- true").env("KVKEEP_REMOTE", url));
        discreet(inherited).exits(2).says("KVKEEP_REMOTE").says(forms);
    }
}

#[test]
fn a_url_in_the_wrong_place_is_refused_without_its_password() {
    for words in ["URL", "doctor URL", "run URL -- true", "run --metrics=URL -- true"] {
        let words = words.replace("URL", "redis://me:hunter2@store");
        discreet(finish(&mut Sandbox::new().kvkeep(&words))).exits(2).says("redis://***@store");
    }
}

#[test]
fn the_other_options_are_checked_and_handed_over() {
    let sandbox = Sandbox::new();
    for (options, why) in [
        ("--replicas 1", "--replicas needs --remote"),
        ("--replicas -1", "expected a number of replicas"),
        ("--remote-deadline 500", "such as 500ms"),
        ("--mooncake-protocol udp", "expected tcp or rdma"),
        ("--remote-ca missing.pem", "cannot read --remote-ca missing.pem"),
    ] {
        finish(&mut sandbox.kvkeep(&format!("run {options} -- true"))).exits(2).says(why);
    }
    // A program without llama.cpp never connects.
    let words = "run --remote valkey://:a@127.0.0.1:1 --replicas 2 --remote-deadline 2s -- \
                 printenv KVKEEP_REMOTE KVKEEP_REPLICAS KVKEEP_REMOTE_DEADLINE";
    assert_eq!(
        finish(&mut sandbox.kvkeep(words)).exits(0).stdout,
        "valkey://:a@127.0.0.1:1\n2\n2s\n"
    );
}

#[test]
fn doctor_tells_whether_the_store_can_be_used() {
    let sandbox = Sandbox::new();
    let valkey = Valkey::start("--requirepass hunter2 --maxmemory 9mb");
    let check = |password: &str, code| {
        let url = format!("redis://:{password}@{}", valkey.address());
        let words = format!("doctor --json --remote {url} --remote-deadline 1m");
        let report = discreet(finish(&mut sandbox.kvkeep(&words))).exits(code).json();
        assert_ne!(report["will_attach"], false);
        report["checks"].as_array().unwrap().last().unwrap()["detail"].to_string()
    };
    assert!(check("hunter2", 0).contains("a single node; once full it will refuse writes"));
    assert!(check("hunter22", 1).contains("wrong user or password"));
    let words = format!("doctor --remote {} --remote-deadline 1m", valkey.url());
    let text = finish(&mut sandbox.kvkeep(&words)).exits(1).stdout;
    assert!(text.contains("Only the local tiers are ready"), "{text}");
}

#[test]
fn agents_on_servers_with_folders_of_their_own_share_through_the_store() {
    let sandbox = Sandbox::new();
    let valkey = Valkey::start("--requirepass hunter2");
    let url = format!("redis://:hunter2@{}", valkey.address());
    let options = format!("--json --remote {url} --remote-deadline 1m --agents 3 --ctx-tokens 600");
    // The second run finds nothing of the first.
    for _ in 0..2 {
        let report = discreet(finish(&mut bench(&sandbox, "", &options))).exits(0).json();
        assert_eq!(of_agents(&report, "decision"), ["miss", "remote", "disk"]);
        assert_eq!(of_agents(&report, "prompt_n"), [612, 12, 12]);
        assert_eq!(report["config"]["remote"], valkey.url());
    }
}

#[test]
fn doctor_tells_what_mooncake_lacks() {
    let sandbox = Sandbox::new();
    let check = |path: &OsStr, url: &str, options: &str, code| {
        let words = format!("doctor --json --remote {url} --remote-deadline 1m {options}");
        let report = finish(sandbox.kvkeep(&words).env("PATH", path)).exits(code).json();
        report["checks"].as_array().unwrap().last().unwrap()["detail"].to_string()
    };
    let path = &Mooncake::path();
    let mooncake = Mooncake::master("");
    let url = &mooncake.url();
    assert!(check(sandbox.path("home").as_ref(), url, "", 1).contains("cannot run python3"));
    assert!(check(dependency("venv/bin").as_ref(), url, "", 1).contains("pip install"));
    assert!(check(path, url, "", 0).contains("no other process has room"));
    assert!(check(path, url, "--mooncake-memory 0", 0).contains("it has no free memory"));
    let mut mooncake = mooncake.with_holder(16 << 20);
    assert!(check(path, url, "", 0).ends_with("is a Mooncake master\""));
    assert_eq!(mooncake.keys("probe").len(), 0);
    mooncake.kill();
    assert!(check(path, url, "", 1).contains("refused"));
    assert!(mooncake.bridges().is_empty());
}

#[test]
fn agents_share_through_a_mooncake_that_has_only_their_servers_memory() {
    let sandbox = Sandbox::new();
    let mooncake = Mooncake::master("");
    let url = mooncake.url();
    let options = format!("--json --remote {url} --remote-deadline 1m --agents 3 --ctx-tokens 600");
    let report =
        finish(bench(&sandbox, "", &options).env("PATH", Mooncake::path())).exits(0).json();
    assert_eq!(of_agents(&report, "decision"), ["miss", "remote", "disk"]);
    assert_eq!(of_agents(&report, "prompt_n"), [612, 12, 12]);
    assert_eq!(report["config"]["remote"], url);
    wait_until("end its bridge", || mooncake.bridges().is_empty());
}
