//! A server whose store fails starts, answers and exits all the same.

use kvkeep_tests::{Cache, Launch, Signal, Valkey, preload, then, wait_until, words};

use super::{share, sharing};

/// Has a server compute a prompt and restore it from its folder. Returns its warnings.
#[track_caller]
pub fn warnings_of(launch: &Launch, options: &str) -> Vec<String> {
    let cache = Cache::default();
    let launch = launch.clone().args("-np 1");
    let server = launch.cached_with(&cache, options);
    let computed = [1, 2, 1].map(|seed| server.complete(&words(seed, 600)).computed);
    assert_eq!(computed, [600, 600, 1]);
    wait_until("warn", || server.logged("warning") > 0);
    assert!(!server.log().contains("hunter2"));
    let warnings = server.lines().into_iter().filter(|line| line.contains("warning")).collect();
    server.stop();
    warnings
}

#[test]
fn a_wrong_password_gets_one_warning_and_the_local_tiers_go_on() {
    let valkey = Valkey::start("--requirepass right");
    let options = sharing(&format!("redis://:hunter2@{}", valkey.address()), "");
    let expected = format!(
        "warning: cannot use the remote store {}: authentication failed: wrong user or password; \
         going on with the local tiers",
        valkey.url()
    );
    assert_eq!(warnings_of(&Launch::new("plain"), &options), [expected]);
}

#[test]
fn a_store_that_refuses_is_frozen_or_is_full_gets_one_warning() {
    let mut refusing = Valkey::start("");
    let frozen = Valkey::start("");
    let full = Valkey::start("--maxmemory 1");
    let launch = Launch::new("plain");
    refusing.kill();
    frozen.signal(Signal::STOP);
    for (options, why) in [
        (sharing(&refusing.url(), ""), "refused"),
        (format!("--remote {}", frozen.url()), "missed the deadline"),
        (sharing(&full.url(), ""), "it is full"),
    ] {
        let warnings = warnings_of(&launch, &options);
        assert!(matches!(&warnings[..], [only] if only.contains(why)), "{warnings:?}");
    }
}

#[test]
fn a_name_that_never_resolves_holds_nothing_up() {
    let launch = Launch::new("plain").preload(&preload("slow_names"));
    let warnings = warnings_of(&launch, "--remote redis://slow.invalid");
    assert!(
        matches!(&warnings[..], [only] if only.contains("missed the deadline")),
        "{warnings:?}"
    );
}

#[test]
fn a_server_outlives_a_store_that_dies_and_exits_beside_one_that_freezes() {
    let mut valkey = Valkey::start("");
    let launch = Launch::new("plain");
    let cache = Cache::default();
    let server = launch.cached_with(&cache, &format!("--remote {}", valkey.url()));
    server.complete(&words(1, 600));
    wait_until("share", || !valkey.keys("kv").is_empty());
    valkey.kill();
    assert_eq!(server.complete(&words(2, 600)).computed, 600);

    valkey.restart();
    wait_until("catch up", || valkey.keys("kv").len() >= 3);
    valkey.signal(Signal::STOP);
    assert_eq!(server.complete(&words(3, 600)).computed, 600);
    server.stop();
}

#[test]
fn a_damaged_value_is_computed_and_replaced() {
    let valkey = Valkey::start("");
    let launch = Launch::new("plain");
    let shared = words(1, 700);
    let options = sharing(&valkey.url(), "");
    share(&launch, &options, &shared);
    valkey.ask::<()>(&format!("SETRANGE {} 2000 xxxx", valkey.keys("kv")[1]));
    for (seed, computed) in [(2, 700 - 256 + 9), (3, 9)] {
        let cache = Cache::default();
        let prompt = then(&shared, seed, 9);
        let server = launch.cached_with(&cache, &options);
        let reply = server.complete(&prompt);
        assert_eq!((reply.computed, server.logged("damaged")), (computed, usize::from(seed == 2)));
        reply.assert_close_to(&launch.stock().complete(&prompt));
        server.stop();
    }
}
