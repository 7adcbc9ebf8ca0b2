//! A cluster whose slots migrate, or are served by no node.

use std::collections::BTreeSet;

use kvkeep_engine::remote_tier::{examine, value};
use kvkeep_engine::{Lookup, Prefix};
use kvkeep_tests::{Proxy, Valkey, wait_until};

use super::{Host, checkpoint, settings};
use crate::support::{prefix, restore_plan};

/// A checkpoint of this size has three values.
const LARGE: usize = 33 << 20;

fn all_keys(node: &Valkey) -> Vec<String> {
    node.ask("KEYS *")
}

fn slots_of(node: &Valkey, keys: &[String]) -> BTreeSet<u16> {
    keys.iter().map(|key| node.ask(&format!("CLUSTER KEYSLOT {key}"))).collect()
}

fn begin_migration(slots: &BTreeSet<u16>, from: &Valkey, to: &Valkey) {
    for slot in slots {
        to.ask::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", from.id()));
        from.ask::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", to.id()));
    }
}

fn move_keys(keys: &[String], from: &Valkey, to: &Valkey) {
    let target = to.address();
    for key in keys {
        from.ask::<()>(&format!("MIGRATE {} {} {key} 0 600000", target.ip(), target.port()));
    }
}

/// Moves all of a node's keys, and leaves their slots migrating.
fn migrate_all(from: &Valkey, to: &Valkey) -> BTreeSet<u16> {
    let keys = all_keys(from);
    let slots = slots_of(from, &keys);
    assert!(!keys.is_empty());
    begin_migration(&slots, from, to);
    move_keys(&keys, from, to);
    slots
}

fn finish_migration(slots: &BTreeSet<u16>, from: &Valkey, to: &Valkey) {
    for node in [to, from] {
        for slot in slots {
            node.ask::<()>(&format!("CLUSTER SETSLOT {slot} NODE {}", to.id()));
        }
    }
}

/// A cluster that holds a prompt.
fn filled() -> (Vec<Valkey>, Prefix) {
    let nodes = Valkey::cluster(false);
    let prompt = prefix(0..6000);
    Host::on(&nodes[0].url()).share(&prompt);
    (nodes, prompt)
}

/// How often the nodes have replied with an error.
fn errors(nodes: &[Valkey], code: &str) -> u64 {
    let count = |node: &Valkey| {
        let stats = node.ask::<String>("INFO errorstats");
        let (_, rest) = stats.split_once(&format!("errorstat_{code}:count="))?;
        rest.lines().next()?.parse::<u64>().ok()
    };
    nodes.iter().filter_map(count).sum()
}

/// The first row that a plan takes from one of these keys.
fn first_row_in(plan: &Lookup, keys: &[String]) -> usize {
    let is_lost = |block| keys.contains(&value::key(block));
    plan.pieces.iter().find(|piece| is_lost(piece.block)).unwrap().positions.start
}

#[test]
fn rows_and_checkpoints_are_read_while_their_slots_migrate_and_afterwards() {
    let (nodes, prompt) = filled();
    let writer = Host::on(&nodes[0].url());
    writer.save_checkpoint(&checkpoint(&prompt, 5000, LARGE));
    assert!(writer.flush_remote());
    let reader_on = |node: &Valkey| {
        let Host { store, dir } = Host::on(&node.url());
        Host { store: store.with_checkpoints_of(LARGE), dir }
    };
    let reader = reader_on(&nodes[0]);
    assert_eq!(reader.fetch(&prompt), 6000);

    // The new node is in no map, and the slot of the key that probes read migrates too.
    let new = Valkey::join(&nodes);
    let probed = slots_of(&new, &[value::KEY_START.into()]);
    let owner = [5000, 11_000].iter().filter(|last| probed.first() > Some(last)).count();
    begin_migration(&probed, &nodes[owner], &new);
    let slots = Vec::from_iter(nodes.iter().map(|node| migrate_all(node, &new)));
    let keys = all_keys(&new).len();

    let reads_all = |host: &Host| {
        assert_eq!(host.fetch(&prompt), 6000);
        // This takes only some pages of a block, by two commands at once.
        assert_eq!(restore_plan(host, &prompt, &host.find(&prompt, 400)), 6000);
        assert_eq!(host.latest(&prompt), Some((5000, "remote")));
    };
    reads_all(&reader_on(&nodes[1]));
    let moved = errors(&nodes, "MOVED");
    reads_all(&reader);
    assert!(errors(&nodes, "ASK") > 0);
    assert_eq!(errors(&nodes, "MOVED"), moved);
    assert_eq!(all_keys(&new).len(), keys);

    for (node, slots) in nodes.iter().zip(&slots) {
        finish_migration(slots, node, &new);
    }
    reads_all(&reader);
    wait_until("be asked by the new map", || {
        let moved = errors(&nodes, "MOVED");
        assert_eq!(reader.fetch(&prompt), 6000);
        errors(&nodes, "MOVED") == moved
    });
}

#[test]
fn a_key_that_has_not_migrated_yet_is_still_read_from_its_old_node() {
    let (nodes, prompt) = filled();
    let reader = Host::on(&nodes[2].url());
    let keys = all_keys(&nodes[0]);
    begin_migration(&slots_of(&nodes[0], &keys), &nodes[0], &nodes[1]);
    for key in keys.chunks(1) {
        let plan = reader.find(&prompt, 0);
        move_keys(key, &nodes[0], &nodes[1]);
        assert_eq!(restore_plan(&reader, &prompt, &plan), 6000);
    }
}

#[test]
fn writes_renewals_and_deletions_follow_a_migrating_slot() {
    let (nodes, prompt) = filled();
    let keys = all_keys(&nodes[0]);
    let slots = slots_of(&nodes[0], &keys);
    nodes[0].ask::<()>("FLUSHALL");
    begin_migration(&slots, &nodes[0], &nodes[1]);
    let on_target = |command: &str, key: &str| {
        let mut commands = redis::pipe();
        commands.cmd("ASKING").ignore();
        let (name, rest) = command.split_once(' ').unwrap_or((command, ""));
        commands.cmd(name).arg(key).arg(Vec::from_iter(rest.split_whitespace()));
        commands.query::<(i64,)>(&mut nodes[1].connect()).unwrap().0
    };

    Host::on(&nodes[0].url()).share(&prompt);
    assert!(all_keys(&nodes[0]).is_empty());
    let key = keys.iter().find(|key| key.ends_with(".kv")).unwrap();
    assert_eq!(on_target("EXPIRE 1000", key), 1);
    Host::on(&nodes[0].url()).share(&prompt);
    assert!(on_target("TTL", key) > 1000);

    on_target("SETRANGE 0 damaged", key);
    assert!(Host::on(&nodes[0].url()).fetch(&prompt) < 6000);
    assert_eq!(on_target("EXISTS", key), 0);
    Host::on(&nodes[0].url()).share(&prompt);
    finish_migration(&slots, &nodes[0], &nodes[1]);
    assert_eq!(Host::on(&nodes[2].url()).fetch(&prompt), 6000);
}

#[test]
fn a_redirect_may_give_a_name_or_only_a_port() {
    for (endpoint, name) in [("hostname", "localhost"), ("unknown-endpoint", ""), ("hostname", "")]
    {
        let (mut nodes, prompt) = filled();
        nodes.push(Valkey::join(&nodes));
        migrate_all(&nodes[0], &nodes[3]);
        // Behind these, all nodes are on one host. Without a name, a node announces `?`.
        let proxies = Vec::from_iter(nodes.iter().map(|node| Proxy::to(node.address())));
        for (node, proxy) in nodes.iter().zip(&proxies) {
            node.ask::<()>(&format!("CONFIG SET cluster-preferred-endpoint-type {endpoint}"));
            if (endpoint, name) != ("hostname", "") {
                node.ask::<()>(&format!("CONFIG SET cluster-announce-hostname {name}"));
                node.ask::<()>(&format!(
                    "CONFIG SET cluster-announce-client-port {}",
                    proxy.port()
                ));
            }
        }
        if (endpoint, name) == ("hostname", "") {
            // Nothing tells where a node without slots is, so it gets one.
            let first = BTreeSet::from([0]);
            begin_migration(&first, &nodes[0], &nodes[3]);
            finish_migration(&first, &nodes[0], &nodes[3]);
        }
        let reader = Host::on(&proxies[0].url());
        reader.wait_to_fetch(&prompt);
    }
}

#[test]
fn a_key_that_cannot_be_reached_is_a_miss_of_its_own_and_is_not_deleted() {
    let (nodes, prompt) = filled();
    for node in &nodes {
        node.ask::<()>("CONFIG SET cluster-require-full-coverage no");
        node.ask::<()>("ACL SETUSER old on >a ~kvkeep:* +get +getrange +unlink +cluster|slots");
    }
    let old = format!("redis://old:a@{}", nodes[0].address());
    assert!(examine(&settings(&old)).unwrap().contains("lacks +asking"));
    assert!(!examine(&settings(&nodes[0].url())).unwrap().contains("+asking"));
    let reader = Host::on(&old);
    let plan = reader.find(&prompt, 0);

    let migrating = [nodes[0].keys("kv").pop().unwrap()];
    begin_migration(&slots_of(&nodes[0], &migrating), &nodes[0], &nodes[1]);
    move_keys(&migrating, &nodes[0], &nodes[1]);
    let end = first_row_in(&plan, &migrating);
    assert_eq!(restore_plan(&reader, &prompt, &plan), end);
    assert_eq!(Host::on(&old).fetch(&prompt), end);
    assert_eq!(Host::on(&nodes[0].url()).fetch(&prompt), 6000);

    let unserved = [nodes[2].keys("kv").pop().unwrap()];
    for slot in slots_of(&nodes[2], &unserved) {
        for node in nodes.iter().rev() {
            node.ask::<()>(&format!("CLUSTER DELSLOTS {slot}"));
        }
    }
    assert_eq!(Host::on(&nodes[0].url()).fetch(&prompt), first_row_in(&plan, &unserved));
}
