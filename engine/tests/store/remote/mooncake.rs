//! What is Mooncake's own: its bridge, the memory that hosts give it, and the ways in which it fails.

use std::time::Duration;

use kvkeep_engine::config::RemoteConfig;
use kvkeep_engine::remote_tier::examine;
use kvkeep_engine::remote_tier::value::HEADER_BYTES;
use kvkeep_tests::{Mooncake, Signal, wait_until};

use super::{Host, checkpoint, settings};
use crate::support::{TOKEN_BYTES, prefix, restore, restore_plan, save};

const HASTY: Duration = Duration::from_millis(300);

fn giving(mooncake: &Mooncake, deadline: Duration) -> Host {
    let remote = RemoteConfig { mooncake_memory: 64 << 20, deadline, ..settings(&mooncake.url()) };
    Host::with(remote, |_| ())
}

#[test]
fn a_frozen_master_bridge_or_holder_is_a_miss_is_then_left_alone_and_is_used_again() {
    let mooncake = Mooncake::start();
    let prompt = prefix(0..700);
    Host::on(&mooncake.url()).share(&prompt);
    wait_until("end its bridge", || mooncake.bridges().is_empty());
    let host = Host::hasty(&mooncake.url(), HASTY);
    for signal in [Mooncake::signal_master, Mooncake::signal_bridges, Mooncake::signal_holders] {
        host.wait_to_fetch(&prompt);
        signal(&mooncake, Signal::STOP);
        // With a deadline for each, these would take an hour.
        for _ in 0..12_000 {
            assert_eq!(host.fetch(&prompt), 0);
        }
        signal(&mooncake, Signal::CONT);
    }
    host.wait_to_fetch(&prompt);
}

#[test]
fn a_bridge_that_is_killed_or_stays_frozen_is_replaced() {
    let mooncake = Mooncake::start();
    let prompt = prefix(0..700);
    let host = Host::hasty(&mooncake.url(), Duration::from_millis(150));
    save(&host, &prompt);
    for signal in [Signal::KILL, Signal::STOP] {
        host.wait_to_fetch(&prompt);
        let before = mooncake.bridges();
        mooncake.signal_bridges(signal);
        assert_eq!(host.fetch(&prompt), 0);
        host.wait_to_fetch(&prompt);
        assert!(mooncake.bridges().iter().all(|bridge| !before.contains(bridge)));
    }
}

#[test]
fn a_master_that_starts_late_or_restarts_gets_what_was_saved_meanwhile() {
    let mut mooncake = Mooncake::master("");
    mooncake.kill();
    let host = giving(&mooncake, Duration::from_secs(1));
    for first in [0, 1] {
        let prompt = prefix(first..700);
        mooncake.kill();
        save(&host, &prompt);
        assert_eq!((host.fetch(&prompt), host.flush_remote()), (0, false));
        mooncake.restart();
        host.wait_to_fetch(&prompt);
    }
}

#[test]
fn what_a_host_holds_serves_others_and_leaves_the_store_with_it() {
    // The master itself would not miss a host for an hour.
    let mooncake = Mooncake::master("--client_ttl=3600");
    let prompt = prefix(0..700);
    let giver = giving(&mooncake, super::PATIENT);
    let other = Host::on(&mooncake.url());
    giver.share(&prompt);
    let plan = other.find(&prompt, 0);
    assert_eq!(restore_plan(&other, &prompt, &plan), 700);
    drop(giver);
    wait_until("end its bridge", || mooncake.bridges().len() == 1);
    assert_eq!((mooncake.keys("kv").len(), restore_plan(&other, &prompt, &plan)), (0, 0));
}

#[test]
fn a_holder_that_is_killed_is_a_miss() {
    let mooncake = Mooncake::start();
    let prompt = prefix(0..9000);
    let host = Host::hasty(&mooncake.url(), HASTY);
    save(&host, &prompt);
    host.wait_to_fetch(&prompt);
    mooncake.signal_holders(Signal::KILL);
    wait_until("die", || host.fetch(&prompt) == 0);
    assert!((0..12_000).all(|_| host.fetch(&prompt) == 0));
}

#[test]
fn a_full_store_is_still_read_and_takes_writes_again_when_it_has_room() {
    // What has been read is leased, and is not evicted.
    let mooncake = Mooncake::master("--default_kv_lease_ttl=1h").with_holder(16 << 20);
    let [old, new] = [prefix(0..700), prefix(1..700)];
    let host = Host::on(&mooncake.url());
    host.share(&old);
    assert_eq!(host.fetch(&old), 700);
    mooncake.run(
        "config = mooncake.store.ReplicateConfig(); config.with_hard_pin = True\n\
         for n in range(20, 9, -1):\n  \
           while store.put(f'filler {os.urandom(8).hex()}', bytes(1 << n), config) == 0: pass",
    );
    host.share(&new);
    assert_eq!([host.fetch(&old), host.fetch(&new), restore(&host, &new)], [700, 0, 699]);
    mooncake.run("store.remove_by_regex('^filler', True)");
    // A write that still finds no room is dropped, and the prompt's next use offers it again.
    wait_until("take writes again", || {
        host.share(&new);
        host.fetch(&new) == new.len()
    });
}

#[test]
fn a_store_that_evicts_keeps_what_is_in_use_and_gives_right_rows_or_none() {
    let mooncake = Mooncake::master("--default_kv_lease_ttl=200ms").with_holder(16 << 20);
    let host = Host::on(&mooncake.url());
    let used = prefix(0..700);
    let unused = prefix(1..700);
    host.share(&used);
    host.share(&unused);
    for position in 1..=40 {
        host.save_checkpoint(&checkpoint(&unused, position, 1 << 20));
        host.share(&used);
        assert!(mooncake.keys("kv").len() >= 3);
    }
    host.wait_to_fetch(&used);
    assert!(host.fetch(&unused) < 699);
}

#[test]
fn a_damaged_swapped_or_evicted_value_is_a_miss_from_there_on_and_heals() {
    let mooncake = Mooncake::start();
    let prompt = prefix(0..1000);
    let host = Host::on(&mooncake.url());
    host.share(&prompt);
    let keys = mooncake.keys("kv");
    let third_page = HEADER_BYTES + 128 * TOKEN_BYTES;
    for (value, end) in [
        ("good[:500] + b'x' + good[501:]".into(), 256),
        (format!("good[:{third_page}] + b'xxxx' + good[{third_page} + 4:]"), 384),
        ("good[:-1]".into(), 256),
        ("b'x'".into(), 256),
        (format!("store.get('{}')", keys[2]), 256),
        ("None".into(), 256),
    ] {
        mooncake.run(&format!(
            "key = '{}'; good = store.get(key); bad = {value}\n\
             assert store.remove(key, True) == 0 and (bad is None or store.put(key, bad) == 0)",
            keys[1]
        ));
        assert_eq!(host.fetch(&prompt), end, "{value}");
        host.share(&prompt);
        host.wait_to_fetch(&prompt);
    }
}

#[test]
fn replicas_are_mooncakes_copies_and_too_few_are_reported() {
    let mooncake = Mooncake::start().with_holder(16 << 20).with_holder(16 << 20);
    let with = |replicas| RemoteConfig { replicas, ..settings(&mooncake.url()) };
    Host::with(with(2), |_| ()).share(&prefix(0..100));
    mooncake.run(&format!("assert len(store.get_replica_desc('{}')) == 2", mooncake.keys("kv")[0]));
    assert!(examine(&with(3)).unwrap().ends_with("is a Mooncake master"));
    assert!(examine(&with(4)).unwrap().ends_with("it has 3 replicas, fewer than --replicas"));
}

#[test]
fn a_metadata_server_and_this_hosts_address_are_handed_to_mooncake() {
    let (mooncake, mooncake_metadata) = Mooncake::with_metadata_server();
    let remote = RemoteConfig { mooncake_metadata, ..settings(&mooncake.url()) };
    let giving = RemoteConfig {
        mooncake_memory: 16 << 20,
        mooncake_host: "127.0.0.9".into(),
        ..remote.clone()
    };
    let prompt = prefix(0..100);
    let giver = Host::with(giving, |_| ());
    giver.share(&prompt);
    assert_eq!(Host::with(remote, |_| ()).fetch(&prompt), 100);
    let key = &mooncake.keys("kv")[0];
    mooncake.run(&format!(
        "place = store.get_replica_desc('{key}')[0].get_memory_descriptor().buffer_descriptor\n\
         assert place.transport_endpoint.startswith('127.0.0.9:')"
    ));
    // A client that shakes hands finds nobody who answers.
    assert!(examine(&settings(&mooncake.url())).is_err());
}
