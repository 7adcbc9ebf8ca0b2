//! Matching to the token, deduplication, and plans across tiers.

use kvkeep_engine::{Cursor, Prefix, folder};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::support::*;

/// Each prompt cuts an earlier one somewhere and goes on by itself, with few distinct tokens.
fn branching_prompts() -> impl Strategy<Value = Vec<Prefix>> {
    let branch = (any::<usize>(), any::<usize>(), vec(0..3, 1..400));
    vec(branch, 1..8).prop_map(|branches| {
        let mut prompts = vec![prefix([])];
        for (parent, cut, tokens) in branches {
            let mut prompt = prompts[parent % prompts.len()].clone();
            prompt.truncate(cut % (prompt.len() + 1));
            prompt.extend(&tokens);
            prompts.push(prompt);
        }
        prompts.split_off(1)
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn exactly_the_longest_saved_prefix_is_restored_whatever_the_block_sizes_and_batches(
        prompts in branching_prompts(),
        block_sizes in vec(prop_oneof![5..70_usize, Just(256), Just(1000)], 2),
        batch in 30..500_usize,
    ) {
        let dir = tempfile::tempdir().unwrap();
        let stores = [0, 1].map(|index| store(dir.path(), |config| {
            config.block_size = block_sizes[index];
config.ram = Some((index as u64) << 22);
        }));
        for (index, prompt) in prompts.iter().enumerate() {
            let shared = prompts[..index].iter().map(|p| p.shared_len(prompt)).max().unwrap_or(0);
            let store = &stores[index % 2];
            let mut cursor = Cursor::default();
            for from in (0..prompt.len()).step_by(batch) {
                let mut so_far = prompt.clone();
                so_far.truncate(from + batch);
                let end = restore_from(store, &so_far, from, &mut cursor);
                prop_assert_eq!(end, shared.clamp(from, so_far.len()));
            }
            save(store, prompt);
        }
    }
}

#[test]
fn no_row_is_stored_twice() {
    let dir = tempfile::tempdir().unwrap();
    let store = store(dir.path(), |_| {});
    for question in 0..10 {
        save(&store, &prefix((0..1000).chain([5000 + question; 20])));
    }
    save(&store, &prefix(0..900));

    let stats = folder::stats(dir.path()).unwrap();
    let rows = (1000 + 10 * 20) * (TOKEN_BYTES + 4) as u64;
    assert_eq!(stats.blocks, 4 + 9);
    assert!((rows..rows + stats.blocks * 200).contains(&stats.disk_bytes), "{stats:?}");
}

#[test]
fn the_faster_tier_supplies_what_it_has_and_the_folder_the_rest() {
    let dir = tempfile::tempdir().unwrap();
    let ours = store(dir.path(), |config| config.ram = Some(1 << 20));
    save(&ours, &prefix(0..100));
    save(&store(dir.path(), |_| {}), &prefix(0..300));

    let plan = ours.look_up(&prefix(0..400), 10, &mut Cursor::default());
    let pieces =
        Vec::from_iter(plan.pieces.iter().map(|piece| (piece.tier, piece.positions.clone())));
    assert_eq!(pieces, [("ram", 10..100), ("disk", 100..256), ("disk", 256..300)]);
}

#[test]
fn a_prefix_larger_than_the_budget_keeps_its_start() {
    let dir = tempfile::tempdir().unwrap();
    let ram_only = store(dir.path(), |config| (config.disk, config.ram) = (Some(0), Some(60_000)));
    save(&ram_only, &prefix(0..5000));
    assert_eq!(restore(&ram_only, &prefix(0..5000)), 768);
    assert_eq!(folder::stats(dir.path()).unwrap().blocks, 0);
}

#[test]
fn rows_without_their_parents_are_not_stored() {
    let dir = tempfile::tempdir().unwrap();
    save_from(&store(dir.path(), |_| {}), &prefix(0..600), 256);
    assert_eq!(folder::stats(dir.path()).unwrap().blocks, 0);
}

#[test]
fn extending_a_prefix_counts_as_a_use_of_all_of_it() {
    let dir = tempfile::tempdir().unwrap();
    let store = store(dir.path(), |config| config.disk = Some(166_000));
    let old = prefix(0..512);
    let other = prefix(1000..1512);
    let new = prefix(2000..2512);
    save(&store, &old);
    save(&store, &other);
    save_from(&store, &prefix(0..520), 512);
    save(&store, &new);
    assert_eq!([&old, &other, &new].map(|prompt| restore(&store, prompt)), [512, 256, 512]);
}
