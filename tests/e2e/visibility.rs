//! When other slots and other processes get to see what was computed.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;
use std::{fs, thread};

use kvkeep_tests::{Cache, Launch, Server, Token, preload, then, words};
use serde_json::{Value, json};

const PROMISED: Duration = Duration::from_secs(1);

/// Has a conversation's first turn, and returns its second, of which 11 tokens are new.
fn first_turn(server: &Server) -> Vec<Token> {
    let prompt = words(1, 333);
    let reply = server.complete_with(&prompt, json!({"n_predict": 20}));
    then(&[prompt, reply.tokens].concat(), 2, 10)
}

/// Sends a request without waiting for it. Dropping the connection cancels it.
pub fn send(server: &Server, prompt: &[Token], fields: Value) -> TcpStream {
    let body = Server::completion(json!(prompt), fields).to_string();
    let mut stream = TcpStream::connect(("127.0.0.1", server.port())).unwrap();
    let length = body.len();
    let head = format!("Host: 127.0.0.1\r\nContent-Length: {length}");
    write!(stream, "POST /completion HTTP/1.1\r\n{head}\r\n\r\n{body}").unwrap();
    stream
}

#[test]
fn a_running_server_sees_what_an_idle_one_computed_a_second_ago() {
    let launch = Launch::new("plain");
    let cache = Cache::default();
    let first = launch.cached(&cache);
    let second = launch.cached(&cache);
    let next = first_turn(&first);
    thread::sleep(PROMISED);
    assert_eq!(second.complete(&next).computed, 11);
}

#[test]
fn a_server_that_is_killed_a_second_after_its_reply_loses_nothing() {
    let launch = Launch::new("plain");
    let cache = Cache::default();
    let server = launch.cached(&cache);
    let next = first_turn(&server);
    thread::sleep(PROMISED);
    drop(server);
    assert_eq!(cache.stat("tokens_computed"), 333);
    assert_eq!(launch.cached(&cache).complete(&next).computed, 11);
}

#[test]
fn a_reply_is_published_while_another_slot_is_in_a_long_prefill() {
    assert_published_during_a_prefill(Launch::new("plain"));
}

pub fn assert_published_during_a_prefill(launch: Launch) {
    let launch = launch.args("-c 32768 -b 32768");
    let cache = Cache::default();
    let server = launch.cached(&cache);
    let next = first_turn(&server);
    let _busy = send(&server, &words(3, 30_000), json!({}));
    thread::sleep(PROMISED);
    assert!((400..30_000).contains(&server.counted()), "the prefill should be under way");
    drop(server);
    assert_eq!(launch.cached(&cache).complete(&next).computed, 11);
}

#[test]
fn a_swap_to_another_model_and_back_hits_at_once() {
    let launch = Launch::new("plain");
    let cache = Cache::default();
    let server = launch.cached(&cache);
    let next = first_turn(&server);
    server.stop();
    crate::fill(&Launch::new("mla"), &cache, &[&next]);
    assert_eq!(launch.cached(&cache).complete(&next).computed, 11);
}

#[test]
fn a_server_that_went_to_sleep_hits_when_it_wakes() {
    let cache = Cache::default();
    let mut server = Launch::new("plain").args("--sleep-idle-seconds 1").cached(&cache);
    let next = first_turn(&server);
    server.wait_until("sleep", |server| server.request("/props", None)["is_sleeping"] == true);
    server.complete(&next);
    assert_eq!((server.logged("caching in"), server.logged("restored 352 of 363")), (2, 1));
}

#[test]
fn a_retry_resumes_where_a_prefill_was_given_up() {
    assert_a_retry_resumes(Launch::new("smollm2"));
}

pub fn assert_a_retry_resumes(launch: Launch) {
    let launch = launch.args("-b 64 -np 1");
    let cache = Cache::default();
    let mut server = launch.cached(&cache);
    let prompt = words(1, 4000);
    let before = server.counted();
    let impatient = send(&server, &prompt, json!({}));
    server.wait_until("compute", |server| server.counted() > before + 100);
    drop(impatient);
    server.wait_until("give up", |server| {
        server.request("/slots", None)[0]["is_processing"] == false
    });
    let done = server.counted() - before;
    thread::sleep(PROMISED);
    drop(server);

    assert!(done < 3900, "the prefill was not given up");
    assert_eq!(launch.cached(&cache).complete(&prompt[..done + 5]).computed, 5);
}

#[test]
fn a_stalled_disk_holds_up_no_reply_and_loses_no_prefix() {
    let cache = Cache::default();
    let stall = cache.scratch().join("stall");
    let launch = Launch::new("plain").args("-np 2 -fa off");
    let server =
        launch.clone().preload(&preload("slow_disk")).env("STALL_FILE", &stall).cached(&cache);
    fs::write(&stall, []).unwrap();
    let stock = launch.stock();
    let prompts = [1, 2].map(|seed| words(seed, 600));

    // The first prompt's cells are taken over, while the second stays in its slot.
    for prompt in &prompts {
        server.complete_with(prompt, json!({"id_slot": 0}));
    }
    for prompt in &prompts {
        let reply = server.complete_with(prompt, json!({"id_slot": 1}));
        assert_eq!(reply.computed, 1);
        reply.assert_close_to(&stock.complete(prompt));
    }
    assert_eq!((server.logged("from slot"), cache.stat("blocks")), (2, 0));

    fs::remove_file(&stall).unwrap();
    server.stop();
    let server = launch.cached(&cache);
    for prompt in &prompts {
        let reply = server.complete(prompt);
        assert_eq!(reply.computed, 1);
        reply.assert_close_to(&stock.complete(prompt));
    }
}

#[test]
fn a_disk_that_hangs_for_good_does_not_keep_the_server_from_exiting() {
    let cache = Cache::default();
    let launch =
        Launch::new("plain").preload(&preload("slow_disk")).env("STALL_FILE", cache.scratch());
    let server = launch.cached(&cache);
    first_turn(&server);
    server.stop();
    assert_eq!(cache.stat("blocks"), 0);
}
