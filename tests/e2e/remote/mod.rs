//! Servers with folders of their own, which share through a real store.

mod faults;
mod mooncake;

use kvkeep_tests::{Cache, Launch, Reply, Server, Token, Valkey, then, words};

use crate::shifted::{ONE_LAYER, SHIFTED};

/// No healthy store misses this deadline, and its slack makes every fetch worth while.
fn sharing(url: &str, options: &str) -> String {
    format!("--remote {url} --remote-deadline 10m {options}")
}

/// Computes a prompt on a host that then exits.
fn share(launch: &Launch, options: &str, prompt: &[Token]) {
    let cache = Cache::default();
    let server = launch.cached_with(&cache, options);
    assert_eq!((server.complete(prompt).computed, server.logged("warning")), (prompt.len(), 0));
    server.stop();
}

/// The main promise: with an empty folder, a host computes only what lies behind the shared prefix,
/// and answers exactly as a stock server does that has the prefix in its slot.
#[track_caller]
fn assert_shares(launch: &Launch, options: [&str; 2], cache: &Cache) -> Server {
    let shared = words(1, 1500);
    let first = then(&shared, 2, 30);
    let second = then(&shared, 3, 9);
    let stock = launch.stock();
    stock.complete(&first);
    share(launch, options[0], &first);
    let server = launch.cached_with(cache, options[1]);
    let reply = server.complete(&second);
    assert_eq!((reply.computed, server.logged("warning")), (9, 0));
    assert_eq!(server.logged("restored 1500 of 1509 tokens from remote in"), 1);
    reply.assert_equals(&stock.complete(&second));
    server
}

#[test]
fn a_second_host_computes_only_its_own_tokens_and_keeps_what_it_has_fetched() {
    let valkey = Valkey::start("");
    let cache = Cache::default();
    let launch = Launch::new("plain").args("-b 500");
    let options = [sharing(&valkey.url(), "--block-size 100"), sharing(&valkey.url(), "")];
    assert_shares(&launch, [&options[0], &options[1]], &cache).stop();
    assert_eq!(launch.cached(&cache).complete(&then(&words(1, 1500), 4, 7)).computed, 7);
}

#[test]
fn hosts_without_any_local_tier_share_through_a_cluster() {
    let nodes = Valkey::cluster(false);
    let options = [0, 1].map(|node| sharing(&nodes[node].url(), "--disk 0 --ram 0"));
    assert_shares(&Launch::new("plain"), [&options[0], &options[1]], &Cache::default());
}

#[test]
fn tls_and_a_password_from_a_variable_stay_out_of_the_log() {
    let (valkey, address) = Valkey::with_tls("--requirepass hunter2");
    let launch = Launch::new("plain").env("KVKEEP_REMOTE_PASSWORD", "hunter2");
    // This is how the system's certificates are named.
    let launch = launch.env("SSL_CERT_FILE", valkey.ca());
    let url = format!("valkeys://{address}");
    let cache = Cache::default();
    let private = sharing(&url, &format!("--remote-ca {}", valkey.ca().display()));
    let server = assert_shares(&launch, [&private, &sharing(&url, "")], &cache);
    assert!(!server.log().contains("hunter2"));
}

/// The same for a model with checkpoints. Returns the second host's prompt and its reply.
#[track_caller]
fn assert_resumes(launch: &Launch, options: &str, caches: &[Cache; 2]) -> (Vec<Token>, Reply) {
    let first = launch.cached_with(&caches[0], options);
    let prompt = words(1, 1500);
    let reply = first.complete_with(&prompt, serde_json::json!({"n_predict": 20}));
    first.stop();

    let next_turn = then(&[&prompt[..], &reply.tokens].concat(), 2, 40);
    let second = launch.cached_with(&caches[1], options);
    let resumed = second.complete(&next_turn);
    // The last token of a reply is not decoded.
    assert_eq!((resumed.computed, second.logged("from remote in")), (41, 1));
    resumed.assert_close_to(&launch.stock().complete(&next_turn));
    second.stop();
    (next_turn, resumed)
}

#[test]
fn a_second_host_resumes_from_the_first_ones_checkpoint() {
    for (model, options) in [("hybrid", ""), ("swa", "--disk 0"), ("recurrent", "")] {
        let valkey = Valkey::start("");
        let launch = Launch::new(model).args("-b 256 -fa off");
        let caches = [(); 2].map(|()| Cache::default());
        let (next_turn, resumed) =
            assert_resumes(&launch, &sharing(&valkey.url(), options), &caches);
        if model == "hybrid" {
            resumed.assert_equals(&launch.cached(&caches[0]).complete(&next_turn));
            let again = launch.cached(&caches[1]).complete(&next_turn);
            assert_eq!(again.computed, 4, "the rows that were fetched are in the folder");
        }
    }
}

#[test]
fn a_second_host_shifts_what_the_first_has_computed_behind_another_line() {
    let valkey = Valkey::start("");
    let cache = Cache::default();
    let text = words(100, 900);
    let launch = Launch::new(ONE_LAYER).args("-b 256 -fa off");
    let options = sharing(&valkey.url(), SHIFTED);
    let [first, second] = [10, 47].map(|line| [words(line, line as usize), text.clone()].concat());
    share(&launch, &options, &first);
    let reply = launch.cached_with(&cache, &options).complete(&second);
    // The new line, a head and the tail.
    assert_eq!(reply.computed, 47 + 16 + 32);
    reply.assert_close_to(&launch.stock().complete(&second));
}

#[test]
fn hosts_share_wherever_their_model_lies_and_only_where_rows_are_the_same() {
    let valkey = Valkey::start("");
    let elsewhere = Cache::default();
    let prompt = words(1, 600);
    let copy = elsewhere.scratch().join("another name.gguf");
    std::fs::copy(kvkeep_tests::model("plain"), &copy).unwrap();
    let plain = Launch::new("plain");
    share(&plain, &sharing(&valkey.url(), ""), &prompt);
    for (launch, options, computed) in [
        (plain.clone().model(&copy).args("-c 2048 -np 2 -ub 128"), "", 1),
        (plain.clone().args("--rope-freq-base 5000"), "", 600),
        (plain.clone(), "--namespace other", 600),
        (plain.clone(), "--store-type q8_0", 600),
        (plain.clone(), "--store-type q8_0", 1),
    ] {
        let cache = Cache::default();
        let server = launch.cached_with(&cache, &sharing(&valkey.url(), options));
        assert_eq!(server.complete(&prompt).computed, computed, "{options}");
        server.stop();
        assert!(cache.blocks().len() >= 3, "{options}");
    }
}
