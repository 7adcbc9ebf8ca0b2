//! A cluster of three primaries, and replicas.

use kvkeep_engine::config::RemoteConfig;
use kvkeep_engine::remote_tier::examine;
use kvkeep_tests::{Valkey, wait_until};

use super::{Host, checkpoint, settings};
use crate::support::{prefix, save};

#[test]
fn any_node_of_a_cluster_leads_to_all() {
    let nodes = Valkey::cluster(false);
    let prompt = prefix(0..6000);
    assert!(examine(&settings(&nodes[1].url())).unwrap().contains("a cluster of 3 shards"));
    let writer = Host::on(&nodes[0].url());
    let reader = Host::on(&nodes[2].url());
    writer.save_checkpoint(&checkpoint(&prompt, 5000, 999));
    writer.share(&prompt);
    assert!(nodes.iter().all(|node| !node.keys("kv").is_empty()));
    assert_eq!((reader.fetch(&prompt), reader.latest(&prompt)), (6000, Some((5000, "remote"))));
}

#[test]
fn what_has_reached_a_replica_outlives_its_primary_even_if_that_is_the_one_in_the_url() {
    let mut nodes = Valkey::cluster(true);
    let prompt = prefix(0..6000);
    let writer = Host::with(RemoteConfig { replicas: 1, ..settings(&nodes[0].url()) }, |_| ());
    let reader = Host::on(&nodes[0].url());
    assert_eq!(reader.fetch(&prefix([7])), 0);
    writer.share(&prompt);
    nodes[0].kill();
    assert_eq!(reader.fetch(&prompt), 0);
    nodes[3].ask::<()>("CLUSTER FAILOVER TAKEOVER");
    reader.wait_to_fetch(&prompt);
    let newcomer = Host::on(&nodes[1].url());
    save(&newcomer, &prefix(1..6000));
    reader.wait_to_fetch(&prefix(1..6000));
}

#[test]
fn writes_go_on_when_replicas_are_missing() {
    let valkey = Valkey::start("");
    let prompt = prefix(0..3000);
    let deadline = std::time::Duration::from_secs(1);
    let wanting = RemoteConfig { replicas: 2, deadline, ..settings(&valkey.url()) };
    let advice = examine(&RemoteConfig { replicas: 2, ..settings(&valkey.url()) }).unwrap();
    assert!(advice.contains("0 replicas, fewer than --replicas"), "{advice}");
    let host = Host::with(wanting, |_| ());
    save(&host, &prompt);
    wait_until("get all blocks", || valkey.keys("kv").len() == 12);
    valkey.wait_for("INFO commandstats", "cmdstat_wait");
}
