//! A disk that is slow or hangs costs a request one deadline at most, since the server's own threads
//! make no call on the folder's files.

use std::fs;
use std::time::{Duration, Instant};

use kvkeep_tests::{Cache, Launch, Reply, Server, Token, preload, then, wait_until, words};
use serde_json::{Value, json};

use crate::fill;

/// The default, which the other tests replace by a long one.
const DEADLINE: &str = "--disk-deadline 500ms";
/// A busy machine may hold up any one request.
const ATTEMPTS: usize = 3;

/// A folder whose file calls are listed, and can be delayed.
#[derive(Default)]
struct Disk(Cache);

/// A call's thread, its kind and its path.
type Call = [String; 3];

impl Disk {
    fn start(&self, launch: &Launch, options: &str) -> Server {
        let launch = launch.clone().preload(&preload("file_calls"));
        let launch = launch.env("WATCHED_DIR", self.0.dir());
        let launch = launch.env("CALL_LOG", self.0.scratch().join("calls"));
        launch.env("DELAY_FILE", self.0.scratch().join("delay")).cached_with(&self.0, options)
    }

    /// `tests/c/file_calls.c` has the syntax.
    fn delay(&self, calls: &str) {
        fs::write(self.0.scratch().join("delay"), calls).unwrap();
    }

    fn calls(&self) -> Vec<Call> {
        let log = fs::read_to_string(self.0.scratch().join("calls")).unwrap();
        let call = |line: &str| Vec::from_iter(line.splitn(3, ' ').map(String::from)).try_into();
        log.lines().filter_map(|line| call(line).ok()).collect()
    }
}

fn timed(server: &Server, prompt: &[Token], fields: Value) -> (Reply, Duration) {
    let began = Instant::now();
    (server.complete_with(prompt, fields), began.elapsed())
}

/// Whether a request gets stock's answer within 1.5 times stock's time and a second.
fn is_in_time(launch: &Launch, server: &Server, prompt: &[Token], fields: Value) -> bool {
    let (control, stock) = timed(&launch.stock(), prompt, fields.clone());
    let (reply, ours) = timed(server, prompt, fields);
    reply.assert_close_to(&control);
    println!("{} tokens computed in {ours:?}, and by stock in {stock:?}", reply.computed);
    ours <= stock.mul_f64(1.5) + Duration::from_secs(1)
}

/// The folder has `stored`, and gets slow once a server has started on it.
#[track_caller]
fn assert_in_time(model: &str, stored: &[&[Token]], delay: &str, prompt: &[Token]) {
    let launch = Launch::new(model);
    let attempt = |_| {
        let disk = Disk::default();
        fill(&launch, &disk.0, stored);
        let server = disk.start(&launch, DEADLINE);
        disk.delay(delay);
        is_in_time(&launch, &server, prompt, json!({}))
    };
    assert!((0..ATTEMPTS).any(attempt));
}

#[test]
fn slow_writes_hold_up_no_miss() {
    assert_in_time("plain", &[&words(1, 20)], "write 3000 *", &words(2, 600));
}

#[test]
fn slow_opens_hold_up_no_miss() {
    assert_in_time("plain", &[&words(1, 20)], "open 2000 *", &words(2, 600));
}

#[test]
fn slow_reads_hold_up_no_hit() {
    assert_in_time("plain", &[&words(1, 1500)], "read 1000 *", &words(1, 1500));
}

#[test]
fn opens_that_are_a_little_slow_hold_up_no_hybrids_hit() {
    // The checkpoint lies 500 tokens before the end of the known rows.
    let first = words(1, 300);
    let second = then(&first, 2, 520);
    assert_in_time("hybrid", &[&first, &second], "open 10 *", &then(&second[..800], 3, 20));
}

#[test]
fn a_read_that_hangs_holds_up_neither_its_own_request_nor_another_slot() {
    let launch = Launch::new("plain").args("-np 2");
    let stored = words(1, 700);
    let attempt = |_| {
        let disk = Disk::default();
        fill(&launch, &disk.0, &[&stored]);
        let server = disk.start(&launch, DEADLINE);
        disk.delay("read 30000 -256.kv");
        is_in_time(&launch, &server, &stored, json!({"id_slot": 0}))
            && is_in_time(&launch, &server, &words(2, 20), json!({"id_slot": 1}))
            && server.logged("the cache folder is too slow") == 1
    };
    assert!((0..ATTEMPTS).any(attempt));
}

#[test]
fn a_read_that_was_abandoned_writes_no_cell_and_the_folder_is_used_again_after_it() {
    let launch = Launch::new("plain").args("-np 2");
    let disk = Disk::default();
    let [stored, other] = [1, 2].map(|seed| words(seed, 300));
    fill(&launch, &disk.0, &[&stored]);
    let server = disk.start(&launch, DEADLINE);
    let in_slot =
        |slot: u32, prompt: &[Token]| server.complete_with(prompt, json!({"id_slot": slot}));
    let is_restored_in = |slot| {
        in_slot(slot, &words(3, 2));
        in_slot(slot, &stored).computed == 1
    };
    // Lookups know the headers from here on, so it is the restore that hangs.
    wait_until("use the folder", || is_restored_in(0));
    disk.delay("read 600000 -0.kv");
    assert!(!is_restored_in(0));
    in_slot(0, &other);
    disk.delay("");
    wait_until("use the folder again", || is_restored_in(1));

    let longer = then(&other, 4, 5);
    let reply = in_slot(0, &longer);
    assert_eq!(reply.computed, 5);
    reply.assert_close_to(&launch.stock().complete(&longer));
}

#[test]
fn the_servers_own_threads_make_no_call_on_the_folder() {
    for (model, options) in
        [("plain", "--reuse shifted --ram 64M --pin 30"), ("hybrid", "--expire 1d")]
    {
        let disk = Disk::default();
        let launch = Launch::new(model).args("-np 1").path("--slot-save-path", disk.0.scratch());
        let stored = words(1, 700);
        fill(&launch, &disk.0, &[&stored]);
        let server = disk.start(&launch, options);
        assert!(server.complete(&stored).computed <= 8);
        for action in ["save", "restore"] {
            server.request(&format!("/slots/0?action={action}"), Some(&json!({"filename": "a"})));
        }
        server.complete(&[&words(2, 50)[..], &stored].concat());
        disk.0.report("clear");
        server.complete(&words(3, 100));
        server.stop();

        let calls = disk.calls();
        let foreign = Vec::from_iter(calls.iter().filter(|[it, ..]| !it.starts_with("kvkeep")));
        assert!(foreign.is_empty(), "{model}: {foreign:#?}");
        for ending in [".kv", ".lease", ".receipt", ".fingerprint", ".ledger", ".status"] {
            assert!(calls.iter().any(|[.., path]| path.ends_with(ending)), "{model}: {ending}");
        }
    }
}

#[test]
fn a_checkpoint_far_before_the_end_of_the_known_rows_is_found_in_a_few_calls() {
    let launch = Launch::new("hybrid");
    let disk = Disk::default();
    let first = words(1, 300);
    let second = then(&first, 2, 200);
    fill(&launch, &disk.0, &[&first, &second]);
    let server = disk.start(&launch, "");
    assert!(server.complete(&then(&second[..490], 3, 20)).computed <= 510 - 290);
    let is_search = |[thread, kind, path]: &&Call| {
        thread == "kvkeep-io" && kind == "open" && path.ends_with(".state")
    };
    let searches = disk.calls().iter().filter(is_search).count();
    assert!((1..=20).contains(&searches), "{searches}");
}

#[test]
fn a_prompts_last_files_are_opened_before_its_first_batch_is_done() {
    let launch = Launch::new("plain").args("-b 256 -ub 256");
    let disk = Disk::default();
    let stored = words(1, 1500);
    fill(&launch, &disk.0, &[&stored]);
    let server = disk.start(&launch, "");
    // A restore reads a file more often than a read ahead does, and so falls far behind it.
    disk.delay("read 100 -0.kv");
    assert_eq!(server.complete(&stored).computed, 1);
    let calls = disk.calls();
    let first_ahead = calls.iter().position(|[.., path]| path.ends_with("-1280.kv"));
    let last_read =
        calls.iter().rposition(|[_, kind, path]| kind == "read" && path.ends_with("-0.kv"));
    assert!(first_ahead.unwrap() < last_read.unwrap());
}
