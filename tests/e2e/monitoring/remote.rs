//! What the metrics and `kvkeep top` say of the remote tier.

use kvkeep_tests::{Cache, Launch, Mooncake, Proxy, Valkey, wait_until, words};

use super::{Address, miss_of};

#[test]
fn its_hits_and_its_state_are_shown_and_its_password_is_not() {
    let mut valkey = Valkey::start("--requirepass hunter2");
    assert_is_shown(&format!("redis://:hunter2@{}", valkey.address()), || valkey.kill());
    let mut mooncake = Mooncake::start();
    assert_is_shown(&mooncake.url(), || mooncake.kill());
}

fn assert_is_shown(url: &str, kill: impl FnOnce()) {
    let prompt = words(1, 600);
    let launch = Launch::new("plain").env("PATH", Mooncake::path());
    let address = Address::new();
    let remote = format!("--remote {url} --remote-deadline 10m --mooncake-memory 0");
    let [first, second] = [(); 2].map(|()| Cache::default());
    let server = launch.cached_with(&first, &remote);
    server.complete(&prompt);
    server.stop();

    let server = launch.cached_with(&second, &format!("{remote} {}", address.option()));
    assert_eq!(miss_of(&second, &server, &prompt), "hit");
    let expected = [("hits_total:remote", 1), ("restored_bytes_total:remote", 599 * 1536)];
    address.scrape_at("remote_up", 1.0).assert(&expected);
    kill();
    server.complete(&words(2, 300));
    address.scrape_at("errors_total:remote", 1.0);
    wait_until("show the loss", || second.report("top")["remote_up"] == false);
    let page = address.exchange(b"GET / HTTP/1.0\n\n").unwrap();
    assert!(page.contains("kvkeep_remote_up 0\n"));
    assert!(!(page + &second.report("top").to_string()).contains("hunter2"));
}

#[test]
fn behind_a_slow_link_a_prompt_misses_because_computing_is_faster() {
    for name in ["plain", "hybrid"] {
        let valkey = Valkey::start("");
        let launch = Launch::new(name).args("-np 1");
        let prompts = [1, 2].map(|seed| words(seed, 300));
        let cache = Cache::default();
        let server =
            launch.cached_with(&cache, &format!("--remote {} --remote-deadline 10m", valkey.url()));
        prompts.iter().for_each(|prompt| _ = server.complete(prompt));
        server.stop();

        let proxy = Proxy::to(valkey.address());
        let cache = Cache::default();
        proxy.throttle(Some(100_000));
        // The link is timed with ten deadlines to spare, which a busy machine must not use up.
        let options = format!("--remote {} --remote-deadline 3s --disk 0", proxy.url());
        let server = launch.cached_with(&cache, &options);
        // It has to time the link and itself first.
        server.complete(&words(3, 300));
        let mut prompts = prompts.iter().cycle();
        wait_until("prefer computing", || {
            miss_of(&cache, &server, prompts.next().unwrap()) == "computing_faster at 0"
        });
    }
}
