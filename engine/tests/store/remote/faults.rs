//! A store that refuses, freezes, trickles, fills up or restarts. A call that waited for it without
//! a deadline would never return here.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::thread;
use std::time::Duration;

use kvkeep_engine::remote_tier::examine;
use kvkeep_tests::{Proxy, Signal, Valkey, wait_until};

use super::{Host, settings};
use crate::support::{prefix, restore, restore_plan, save};

const HASTY: Duration = Duration::from_millis(300);

#[test]
fn a_store_that_is_down_at_the_start_gets_all_that_was_saved_once_it_is_up() {
    let mut valkey = Valkey::start("");
    let prompts = [prefix(0..700), prefix(1..700)];
    valkey.kill();
    let host = Host::on(&valkey.url());
    assert_eq!(host.fetch(&prompts[0]), 0);
    for prompt in prompts.iter() {
        save(&host, prompt);
    }
    assert_eq!((host.flush_remote(), restore(&host, &prompts[0])), (false, 700));
    valkey.restart();
    let other = Host::on(&valkey.url());
    for prompt in prompts.iter() {
        other.wait_to_fetch(prompt);
    }
}

#[test]
fn a_restart_between_two_calls_costs_nothing_and_the_next_use_refills_the_store() {
    let mut valkey = Valkey::start("");
    let prompt = prefix(0..700);
    let host = Host::on(&valkey.url());
    host.share(&prompt);
    let plan = host.find(&prompt, 0);
    valkey.restart();
    host.share(&prompt);
    assert_eq!(restore_plan(&host, &prompt, &plan), 700);
    valkey.restart();
    assert_eq!(restore_plan(&host, &prompt, &plan), 0);
}

#[test]
fn a_frozen_store_is_a_miss_is_then_left_alone_and_is_used_again_when_it_thaws() {
    let valkey = Valkey::start("");
    let prompt = prefix(0..700);
    Host::on(&valkey.url()).share(&prompt);
    let host = Host::hasty(&valkey.url(), HASTY);
    host.wait_to_fetch(&prompt);
    valkey.signal(Signal::STOP);
    // With a deadline for each, these would take an hour.
    for token in 1..12_000 {
        assert_eq!(host.fetch(&prefix([token, 0])), 0);
    }
    save(&host, &prefix(5..700));
    assert!(!host.flush_remote());
    let newcomer = Host::hasty(&valkey.url(), HASTY);
    assert_eq!(newcomer.fetch(&prompt), 0);

    valkey.signal(Signal::CONT);
    host.wait_to_fetch(&prompt);
    newcomer.wait_to_fetch(&prefix(5..700));
}

#[test]
fn a_fetch_that_trickles_is_cut_short() {
    let valkey = Valkey::start("");
    let prompt = prefix(0..20_000);
    Host::on(&valkey.url()).share(&prompt);
    let proxy = Proxy::to(valkey.address());
    let host = Host::hasty(&proxy.url(), HASTY);
    let mut plan = host.find(&prompt, 0);
    wait_until("answer", || {
        plan = host.find(&prompt, 0);
        plan.positions.end == prompt.len()
    });
    // No read would ever time out, and the whole would take half an hour.
    proxy.throttle(Some(100));
    assert_eq!(restore_plan(&host, &prompt, &plan), 0);
    assert!(host.find(&prompt, 0).pieces.is_empty());
    proxy.throttle(None);
    host.wait_to_fetch(&prompt);
}

#[test]
fn a_link_is_used_only_while_it_is_faster_than_computing() {
    let valkey = Valkey::start("");
    let prompt = prefix(0..16_384);
    Host::on(&valkey.url()).share(&prompt);
    let proxy = Proxy::to(valkey.address());
    let host = Host::hasty(&proxy.url(), Duration::from_secs(3));
    let compute_in = |time| (0..20).for_each(|_| host.record_prefill(prompt.len(), time));
    compute_in(Duration::from_secs(1000));
    // Eight connections need more than a second for the rows.
    proxy.throttle(Some(120_000));
    host.wait_to_fetch(&prompt);

    compute_in(Duration::from_millis(100));
    wait_until("lose to computing", || host.find(&prompt, 0).is_declined);
    assert_eq!(host.fetch(&prompt), 0);
    proxy.throttle(None);
    host.wait_to_fetch(&prompt);
}

#[test]
fn a_full_store_is_still_read_and_takes_writes_again_when_it_has_room() {
    let valkey = Valkey::start("");
    let old = prefix(0..700);
    let new = prefix(1..700);
    let host = Host::on(&valkey.url());
    host.share(&old);
    valkey.ask::<()>("CONFIG SET maxmemory 1");
    host.share(&new);
    assert_eq!([host.fetch(&old), host.fetch(&new), restore(&host, &new)], [700, 0, 699]);
    valkey.ask::<()>("CONFIG SET maxmemory 0");
    host.share(&new);
    assert_eq!(Host::on(&valkey.url()).fetch(&new), 699);
}

#[test]
fn a_store_that_evicts_gives_right_rows_or_none() {
    let valkey = Valkey::start("--maxmemory-policy allkeys-random");
    valkey.ask::<()>(&format!("CONFIG SET maxmemory {}", valkey.figure("used_memory") + 600_000));
    let writer = Host::on(&valkey.url());
    let reader = Host::on(&valkey.url());
    let prompts = Vec::from_iter((0..30).map(|first| prefix(first..1000)));
    for prompt in prompts.iter() {
        writer.share(prompt);
    }
    let fetched: usize = prompts.iter().map(|prompt| reader.fetch(prompt)).sum();
    assert!(valkey.figure("evicted_keys") > 0 && fetched < 20_000);
}

#[test]
fn a_server_that_is_no_store_is_refused_however_much_it_sends() {
    for start in ["HTTP/1.1 400 Bad Request\r\n", "$999999999999\r\n", "*999999999999\r\n", "+"] {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let url = format!("redis://:hunter2@{}", listener.local_addr().unwrap());
        let server = thread::spawn(move || {
            let mut socket = listener.accept().unwrap().0;
            let mut request = [0; 100];
            let count = socket.read(&mut request).unwrap();
            _ = socket.write_all(&[start.as_bytes(), &request[..count]].concat());
            while socket.write_all(&[b'1'; 4096]).is_ok() {}
        });
        let error = examine(&settings(&url)).unwrap_err().to_string();
        assert!(!error.contains("hunter2"), "{error}");
        server.join().unwrap();
    }
}

#[test]
fn what_waits_for_a_store_that_is_down_is_not_sent_after_a_clear() {
    let mut valkey = Valkey::start("");
    valkey.kill();
    let host = Host::with(settings(&valkey.url()), |config| config.disk = Some(0));
    let [cleared, mut sent_again] = [1, 2].map(|token| prefix([token; 300]));
    save(&host, &cleared);
    host.save_checkpoint(&super::checkpoint(&cleared, 300, 1000));
    crate::support::clear(host.dir.path());
    valkey.restart();
    kvkeep_tests::wait_until("empty the queue", || host.flush_remote());
    assert_eq!(valkey.keys("kv").len() + valkey.keys("state").len(), 0);

    valkey.kill();
    save(&host, &sent_again);
    crate::support::clear(host.dir.path());
    sent_again.renew();
    save(&host, &sent_again);
    valkey.restart();
    Host::on(&valkey.url()).wait_to_fetch(&sent_again);
}
