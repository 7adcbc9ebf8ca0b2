//! Checkpoints in the store, and where they are placed.

use std::fs;

use kvkeep_engine::{Checkpoint, CheckpointChain, Prefix, Role, Spacing, Store, folder};

use crate::support::{prefix, restore, save, store};

fn checkpoint(prompt: &Prefix, position: usize, bytes: usize) -> Checkpoint {
    let mut prefix = prompt.clone();
    let mut chain = CheckpointChain::default();
    prefix.truncate(position);
    chain.push(position / 2, Role::Lasting);
    chain.push(position, Role::Idle);
    Checkpoint::new(prefix, vec![position as u8; bytes], &chain)
}

/// The position and the tier of the latest checkpoint, whose content is checked.
fn latest(store: &Store, prompt: &Prefix) -> Option<(usize, &'static str)> {
    let found = store.find_checkpoint(prompt, 0..=prompt.len())?;
    let mut staging = Vec::new();
    let (state, chain) = CheckpointChain::split_off(found.read(&mut staging)?).unwrap();
    assert!(state.iter().all(|byte| *byte == found.position as u8));
    assert_eq!(chain.last(), Some((found.position, Role::Idle)));
    Some((found.position, found.tier))
}

#[test]
fn the_latest_checkpoint_on_a_prompts_own_path_is_found() {
    for (disk, ram, tier) in [(1 << 20, 0, "disk"), (0, 1 << 20, "ram"), (1 << 20, 1 << 20, "ram")]
    {
        let dir = tempfile::tempdir().unwrap();
        let store = store(dir.path(), |config| (config.disk, config.ram) = (Some(disk), Some(ram)));
        let prompt = prefix(0..700);
        for at in [100, 256, 600] {
            store.save_checkpoint(&checkpoint(&prompt, at, 999));
        }
        assert_eq!(latest(&store, &prompt), Some((600, tier)));
        assert_eq!(latest(&store, &prefix((0..599).chain(0..100))), Some((256, tier)));
        assert_eq!(latest(&store, &prefix(0..99)), None);
        assert_eq!(latest(&store, &prefix([7].into_iter().chain(1..700))), None);
        store.remove_checkpoint(prompt.checkpoint_at(600));
        assert_eq!(latest(&store, &prompt), Some((256, tier)));
    }
}

#[test]
fn a_checkpoint_never_displaces_its_rows_and_its_removal_frees_its_room() {
    let dir = tempfile::tempdir().unwrap();
    let store = store(dir.path(), |config| config.disk = Some(216_000));
    let prompt = prefix(0..700);
    save(&store, &prompt);
    store.save_checkpoint(&checkpoint(&prompt, 700, 150_000));
    assert_eq!((latest(&store, &prompt), restore(&store, &prompt)), (None, 700));
    for position in 690..700 {
        store.remove_checkpoint(prompt.checkpoint_at(position - 1));
        store.save_checkpoint(&checkpoint(&prompt, position, 90_000));
    }
    assert_eq!((latest(&store, &prompt), restore(&store, &prompt)), (Some((699, "disk")), 700));
    let stats = folder::stats(dir.path()).unwrap();
    assert_eq!((stats.blocks, stats.checkpoints), (3, 1));
}

#[test]
fn a_flipped_byte_anywhere_in_a_checkpoint_is_a_miss() {
    let dir = tempfile::tempdir().unwrap();
    let store = store(dir.path(), |_| {});
    let prompt = prefix(0..10);
    let path = dir.path().join(format!("blocks/{}-10.state", prompt.key(10)));
    for at in 0..200 {
        store.save_checkpoint(&checkpoint(&prompt, 10, 48));
        let mut bytes = fs::read(&path).unwrap();
        assert_eq!(bytes.len(), 256);
        bytes[at] ^= 1;
        fs::write(&path, bytes).unwrap();
        assert_eq!((latest(&store, &prompt), path.exists()), (None, false), "byte {at}");
    }
}

/// A failure here means that stored caches no longer open: raise the version, and migrate.
#[test]
fn the_format_of_a_checkpoint_is_fixed() {
    let dir = tempfile::tempdir().unwrap();
    store(dir.path(), |_| {}).save_checkpoint(&checkpoint(&prefix(0..400), 300, 1000));
    let file = fs::read_dir(dir.path().join("blocks")).unwrap().next().unwrap().unwrap();
    let content = blake3::hash(&fs::read(file.path()).unwrap());
    assert_eq!(
        [file.file_name().to_str().unwrap(), content.to_hex().as_str()],
        [
            "ac13ee8e87a4dccd96aa4ebca195678686879a9bfd998fc71a32d95ef32412c4-300.state",
            "fbb14030a750fe35ebfbf893b2d033e2b9dc5ddd6daac69de56f370a26ebbb7c"
        ]
    );
}

#[test]
fn a_conversation_keeps_no_more_than_half_its_rows_and_four_checkpoints() {
    let checkpoint_bytes = 50 << 20;
    let token_bytes = 32 << 10;
    let spacing = Spacing::new(checkpoint_bytes, token_bytes);
    for turn_tokens in [20, 200, 3000] {
        let mut chain = CheckpointChain::default();
        let mut kept = 0;
        for end in (1..=200).map(|turn| turn * turn_tokens) {
            let prompt = end - 10;
            let periodic = spacing.next_periodic(&chain);
            let mut take = |chain: &mut CheckpointChain, at, role| {
                chain.push(at, role);
                kept = kept + 1 - chain.remove_superseded(None).len();
            };
            if periodic < prompt {
                take(&mut chain, periodic, Role::Lasting);
            }
            let role = spacing.role_of_prompt(&chain, prompt);
            take(&mut chain, prompt, role);
            take(&mut chain, end, Role::Idle);
            assert!(kept * checkpoint_bytes <= end * token_bytes / 2 + 4 * checkpoint_bytes);
        }
    }
}

#[test]
fn a_branch_gets_one_checkpoint_that_lasts_unless_only_a_reply_has_changed() {
    let spacing = Spacing::new(1 << 20, 1 << 10);
    let mut chain = CheckpointChain::default();
    assert_eq!(spacing.for_branch(&chain, 32), None);
    assert_eq!(spacing.for_branch(&chain, 1000), Some((984, Role::Lasting)));
    chain.push(984, Role::Lasting);
    assert_eq!([984, 1016].map(|branch| spacing.for_branch(&chain, branch)), [None; 2]);
    chain.push(1100, Role::Prompt);
    assert_eq!(spacing.for_branch(&chain, 1200), Some((1184, Role::Idle)));
    assert_eq!(spacing.for_branch(&chain, 2000), Some((1984, Role::Lasting)));
}
