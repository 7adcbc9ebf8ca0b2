//! Eviction through the store: the tree's order, history, pins, holds and expiry.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use kvkeep_engine::config::Config;
use kvkeep_engine::eviction::PinError;
use kvkeep_engine::tier::Tier;
use kvkeep_engine::{Checkpoint, CheckpointChain, Prefix, Store, folder};

use crate::support::*;

/// Room for some 50 blocks.
const BUDGET: u64 = 1 << 20;
const DAY: Duration = Duration::from_secs(86_400);

fn on_disk(dir: &Path) -> Store {
    store(dir, |config| config.disk = Some(BUDGET))
}

fn on_every_tier(change: fn(&mut Config), test: impl Fn(&Store)) {
    for (disk, ram) in [(BUDGET, 0), (0, BUDGET)] {
        let dir = tempfile::tempdir().unwrap();
        test(&store(dir.path(), |config| {
            config.disk = Some(disk);
            config.ram = Some(ram);
            change(config);
        }));
    }
}

/// Saves a prompt of two blocks for each number.
fn scan(store: &Store, numbers: std::ops::Range<i32>) {
    for number in numbers {
        save(store, &prefix([-number - 1; 512]));
    }
}

fn checkpoint(store: &Store, prompt: &Prefix) {
    store.save_checkpoint(&Checkpoint::new(
        prompt.clone(),
        vec![7; 30_000],
        &CheckpointChain::default(),
    ));
}

fn has_checkpoint(store: &Store, prompt: &Prefix) -> bool {
    store.find_checkpoint(prompt, prompt.len()..=prompt.len()).is_some()
}

#[test]
fn no_block_or_checkpoint_outlives_its_parent_among_several_writers() {
    let dir = tempfile::tempdir().unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let stores = [100, 256, 300].map(|size| {
        store(dir.path(), |config| (config.disk, config.block_size) = (Some(BUDGET), size))
    });
    let mut prompts = vec![prefix([])];
    for step in 0..300 {
        let store = &stores[step % 3];
        let mut prompt = random.choice(&prompts).unwrap().clone();
        if random.u8(..3) > 0 {
            prompt.truncate(random.usize(..=prompt.len().min(2000)));
            prompt.extend(&vec![step as i32; random.usize(1..600)]);
        }
        save(store, &prompt);
        if step % 5 == 0 && !prompt.is_empty() {
            checkpoint(store, &prompt);
        }
        prompts.push(prompt);
        if step % 20 == 19 {
            let mut reached = std::collections::HashSet::new();
            for prompt in &prompts {
                let plan = store.look_up(prompt, 0, &mut Default::default());
                reached.extend(plan.pieces.iter().map(|piece| piece.block));
                let end = prompt.checkpoint_at(prompt.len());
                reached.extend(
                    store
                        .folder()
                        .open(end)
                        .filter(|_| plan.positions.end == prompt.len())
                        .map(|_| end),
                );
            }
            let stats = folder::stats(dir.path()).unwrap();
            assert_eq!(reached.len() as u64, stats.blocks + stats.checkpoints, "step {step}");
        }
    }
}

#[test]
fn a_prompt_that_keeps_coming_back_outlasts_a_scan_across_restarts() {
    let dir = tempfile::tempdir().unwrap();
    let prompt = prefix(0..512);
    let kept = Vec::from_iter((0..6).map(|round| {
        save(&on_disk(dir.path()), &prompt);
        scan(&on_disk(dir.path()), round * 35..round * 35 + 35);
        restore(&on_disk(dir.path()), &prompt)
    }));
    assert_eq!((kept[0], &kept[3..]), (0, &[512; 3][..]));
}

#[test]
fn the_many_accesses_of_one_request_earn_nothing() {
    on_every_tier(
        |_| {},
        |store| {
            for batch in 1..=40 {
                save(store, &prefix(0..batch * 64));
            }
            scan(store, 0..35);
            assert_eq!(restore(store, &prefix(0..2560)), 0);
        },
    );
}

#[test]
fn a_new_prompt_gets_into_a_cache_full_of_favourites_and_hits_on_its_next_turn() {
    on_every_tier(
        |_| {},
        |store| {
            for _ in 0..5 {
                scan(store, 0..35);
            }
            for batch in 1..=5 {
                save(store, &prefix(0..batch * 1000));
            }
            save(store, &prefix(9000..9200));
            assert_eq!(restore(store, &prefix(0..5100)), 5000);
        },
    );
}

#[test]
fn a_pinned_or_held_prefix_stays_with_its_checkpoint_until_it_is_let_go() {
    on_every_tier(
        |_| {},
        |store| {
            let pinned = prefix(0..700);
            let held = prefix(1000..1700);
            pin(store, &pinned).unwrap();
            let hold = store.eviction_guards().guard(held.clone());
            for prompt in [&pinned, &held] {
                save(store, prompt);
                checkpoint(store, prompt);
            }
            let kept =
                || [&pinned, &held].map(|it| (restore(store, it), has_checkpoint(store, it)));
            scan(store, 0..100);
            assert_eq!(kept(), [(700, true); 2]);
            assert_eq!([(); 2].map(|()| store.unpin(&pinned).unwrap()), [true, false]);
            drop(hold);
            scan(store, 100..250);
            assert_eq!(kept(), [(0, false); 2]);
        },
    );
}

#[test]
fn pins_bind_other_processes_and_take_no_more_than_half_a_budget() {
    let dir = tempfile::tempdir().unwrap();
    let other = on_disk(dir.path());
    let long = prefix(0..6000);
    save(&other, &long);
    pin(&on_disk(dir.path()), &long).unwrap();
    pin(&other, &prefix(0..6100)).unwrap();
    assert!(matches!(pin(&other, &prefix(9000..12_000)), Err(PinError::TooLarge { .. })));
    scan(&other, 0..100);
    assert!(restore(&other, &long) > 5000);

    let smaller = store(dir.path(), |config| config.disk = Some(BUDGET / 2));
    scan(&smaller, 100..150);
    assert!((1000..3500).contains(&restore(&smaller, &long)));
    assert_eq!(restore(&smaller, &prefix([-150; 512])), 512);
    assert!(tree(dir.path()).iter().map(|it| it.1.len()).sum::<u64>() <= BUDGET / 2);
    assert_eq!(folder::unpin_all(dir.path()).unwrap(), 2);
}

#[test]
fn the_setting_pins_the_start_of_what_is_saved() {
    on_every_tier(
        |config| config.pin = 512,
        |store| {
            for batch in 1..=4 {
                save(store, &prefix(0..batch * 256));
            }
            // These have one start, or their own pins would fill the tier.
            let other = |number| prefix([[-1000; 512], [number; 512]].concat());
            for number in 0..150 {
                save(store, &other(number));
            }
            assert_eq!(restore(store, &prefix(0..1024)), 512);
            assert_eq!([0, 149].map(|number| restore(store, &other(number))), [512, 1024]);
        },
    );
}

#[test]
fn an_expired_block_is_never_served_and_is_deleted_unless_it_is_pinned() {
    let dir = tempfile::tempdir().unwrap();
    let store = store(dir.path(), |config| config.expire = Some(7 * DAY));
    let [young, old, ahead, unasked, pinned] = [1, 2, 3, 4, 5].map(|token| prefix([token; 100]));
    let now = SystemTime::now();
    let times = [now - 6 * DAY, now - 8 * DAY, now + 8 * DAY, now - 8 * DAY, now - 8 * DAY];
    for (prompt, time) in [&young, &old, &ahead, &unasked, &pinned].into_iter().zip(times) {
        save(&store, prompt);
        File::open(block_file(dir.path(), prompt, 0)).unwrap().set_modified(time).unwrap();
    }
    pin(&on_disk(dir.path()), &pinned).unwrap();
    assert_eq!([&young, &old, &ahead, &pinned].map(|it| restore(&store, it)), [100, 0, 0, 100]);
    store.maintain(Instant::now());
    assert_eq!(fs::read_dir(dir.path().join("blocks")).unwrap().count(), 2);
    save(&store, &old);
    assert_eq!(restore(&store, &old), 100);
}

#[test]
fn a_block_expires_in_a_pool_too() {
    on_every_tier(
        |config| config.expire = Some(Duration::from_millis(1)),
        |store| {
            let prompt = prefix(0..100);
            let deadline = Instant::now() + Duration::from_secs(60);
            let hold = store.eviction_guards().guard(prompt.clone());
            save(store, &prompt);
            assert_eq!(restore(store, &prompt), 100);
            drop(hold);
            while restore(store, &prompt) > 0 {
                assert!(Instant::now() < deadline);
                std::thread::sleep(Duration::from_millis(10));
            }
        },
    );
}
