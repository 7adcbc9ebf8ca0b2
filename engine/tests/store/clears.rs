//! What a running store does when its folder is cleared.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use kvkeep_engine::folder::upkeep::{self, Selection};
use kvkeep_engine::folder::{self, Label};
use kvkeep_engine::{Checkpoint, CheckpointChain, Key, Prefix, Store};

use crate::support::*;

/// With a pool, and with or without blocks in the folder.
fn for_each_store(test: impl Fn(&Store, &Path)) {
    for disk in [None, Some(0)] {
        let dir = tempfile::tempdir().unwrap();
        let store = store(dir.path(), |config| (config.disk, config.ram) = (disk, Some(1 << 22)));
        test(&store, dir.path());
    }
}

fn keep(store: &Store, prompt: &Prefix) {
    save(store, prompt);
    store.save_checkpoint(&Checkpoint::new(
        prompt.clone(),
        vec![7; 100],
        &CheckpointChain::default(),
    ));
}

/// The rows that are restored, and whether there is a checkpoint.
fn kept(store: &Store, prompt: &Prefix) -> (usize, bool) {
    (restore(store, prompt), store.find_checkpoint(prompt, 1..=prompt.len()).is_some())
}

fn clear_some(dir: &Path, selection: Selection, dry_run: bool) {
    upkeep::clear(dir, selection, dry_run, &|_, _| {}).unwrap();
}

fn in_namespace(store: &Store, namespace: &str) -> Prefix {
    let key = Label::key_of_namespace(namespace);
    let label = Label {
        model_identity: key,
        namespace_key: key,
        model_path: String::new(),
        model_name: String::new(),
        namespace: namespace.into(),
        store_type: String::new(),
        cache_type: String::new(),
        llama_version: String::new(),
        record: None,
    };
    store.folder().label(key, &label);
    let mut prompt = Prefix::new(key);
    prompt.extend(&[5; 300]);
    prompt
}

/// A folder's figures without the totals of its writes, which outlast a clear.
fn stored(dir: &Path) -> folder::Stats {
    folder::Stats { bytes_written: 0, checkpoints_written: 0, ..folder::stats(dir).unwrap() }
}

#[test]
fn a_cleared_prompt_leaves_the_pool_and_is_refused_until_it_is_sent_again() {
    for_each_store(|store, dir| {
        let mut prompt = prefix(0..600);
        keep(store, &prompt);
        pin(store, &prompt).unwrap();
        clear_some(dir, Selection::default(), true);
        assert_eq!(kept(store, &prompt), (600, true));

        clear(dir);
        assert_eq!(kept(store, &prompt), (0, false));
        prompt.extend(&[1; 10]);
        keep(store, &prompt);
        assert_eq!(kept(store, &prompt), (0, false));
        assert_eq!(stored(dir), folder::Stats::default());

        prompt.renew();
        keep(store, &prompt);
        assert_eq!(kept(store, &prompt), (610, true));
    });
}

#[test]
fn a_clear_of_one_namespace_leaves_the_others_in_the_pool_and_lets_them_be_saved() {
    for_each_store(|store, dir| {
        let mut prompts = ["a", "b"].map(|namespace| in_namespace(store, namespace));
        for prompt in prompts.iter() {
            keep(store, prompt);
        }
        let is_a = |root: Option<(Key, &Label)>| root.is_some_and(|(_, it)| it.namespace == "a");
        clear_some(dir, Selection { roots: Some(&is_a), idle_for: None }, false);
        let plan = store.look_up(&prompts[1], 0, &mut Default::default());
        assert_eq!(Vec::from_iter(plan.pieces.iter().map(|piece| piece.tier)), ["ram"; 2]);
        for prompt in &mut prompts {
            prompt.extend(&[6; 10]);
            keep(store, prompt);
        }
        assert_eq!(prompts.map(|prompt| kept(store, &prompt)), [(0, false), (310, true)]);
    });
}

#[test]
fn a_clear_by_age_leaves_what_is_recent_or_pinned_in_the_pool() {
    for_each_store(|store, dir| {
        let [old, pinned] = [1, 2].map(|token| prefix([token; 300]));
        pin(store, &pinned).unwrap();
        keep(store, &old);
        keep(store, &pinned);
        let older_than = |age| Selection { roots: None, idle_for: Some(age) };
        clear_some(dir, older_than(Duration::from_secs(3600)), false);
        assert_eq!(kept(store, &old), (300, true));
        clear_some(dir, older_than(Duration::ZERO), false);
        assert_eq!([kept(store, &old), kept(store, &pinned)], [(0, false), (300, true)]);
    });
}

#[test]
fn an_idle_store_empties_its_pool_and_then_rests() {
    for_each_store(|store, dir| {
        keep(store, &prefix(0..600));
        let soon = Instant::now() + Duration::from_secs(5);
        assert!(store.maintain(Instant::now()).is_some_and(|next| next < soon));
        clear(dir);
        assert!(store.maintain(Instant::now()).is_none_or(|next| next > soon));
    });
}

#[test]
fn a_clear_that_meets_writes_leaves_none_of_them() {
    for turn in 0..20 {
        let dir = tempfile::tempdir().unwrap();
        let store = store(dir.path(), |config| (config.block_size, config.pin) = (4, 100));
        let prompts = Vec::from_iter((0..50).map(|token| prefix([token; 12])));
        thread::scope(|scope| {
            scope.spawn(|| prompts.iter().for_each(|prompt| keep(&store, prompt)));
            thread::sleep(Duration::from_micros(turn * 500));
            clear(dir.path());
        });
        assert_eq!(stored(dir.path()), folder::Stats::default(), "turn {turn}");
    }
}
