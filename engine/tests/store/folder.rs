//! The folder under damage, other writers and people's own hands.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::thread;

use kvkeep_engine::folder::{self, Counters};

use crate::support::*;

fn size_of_tree(dir: &Path) -> u64 {
    tree(dir).iter().map(|(_, metadata)| metadata.len()).sum()
}

#[test]
fn any_flipped_byte_is_a_miss_and_the_block_is_replaced() {
    let dir = tempfile::tempdir().unwrap();
    let store = store(dir.path(), |config| config.block_size = 4);
    let prompt = prefix(0..12);
    save(&store, &prompt);
    let path = block_file(dir.path(), &prompt, 4);
    let whole = fs::read(&path).unwrap();
    for index in 0..whole.len() {
        let mut damaged = whole.clone();
        damaged[index] ^= 1 << (index % 8);
        fs::write(&path, damaged).unwrap();
        assert_eq!(restore(&store, &prompt), 4, "byte {index}");
        save(&store, &prompt);
        assert_eq!(fs::read(&path).unwrap(), whole, "byte {index}");
    }
}

#[test]
fn the_pages_before_a_damaged_one_are_still_restored() {
    let dir = tempfile::tempdir().unwrap();
    let store = store(dir.path(), |_| {});
    let prompt = prefix(0..256);
    save(&store, &prompt);
    let path = block_file(dir.path(), &prompt, 0);
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&path, bytes).unwrap();
    assert_eq!(restore(&store, &prompt), 192);
}

#[test]
fn whatever_else_takes_the_place_of_a_block_is_a_miss_and_is_replaced() {
    let dir = tempfile::tempdir().unwrap();
    let store = store(dir.path(), |_| {});
    let prompt = prefix(0..768);
    save(&store, &prompt);
    let path = block_file(dir.path(), &prompt, 256);
    let other = block_file(dir.path(), &prompt, 0);
    let whole = fs::read(&path).unwrap();
    let pipe = || rustix::fs::mkfifoat(rustix::fs::CWD, &path, 0o600.into()).unwrap();
    let impostors: [(&str, &dyn Fn()); 7] = [
        ("nothing in it", &|| fs::write(&path, []).unwrap()),
        ("a byte short", &|| fs::write(&path, &whole[..whole.len() - 1]).unwrap()),
        ("a byte long", &|| fs::write(&path, [&whole[..], &[0]].concat()).unwrap()),
        ("another block", &|| _ = fs::copy(&other, &path).unwrap()),
        ("a link", &|| symlink(&other, &path).unwrap()),
        ("a folder", &|| fs::create_dir(&path).unwrap()),
        ("a pipe", &pipe),
    ];
    for (name, plant) in impostors {
        fs::remove_file(&path).unwrap();
        plant();
        assert_eq!(restore(&store, &prompt), 256, "{name}");
        save(&store, &prompt);
        assert_eq!(restore(&store, &prompt), 768, "{name}");
    }
}

#[test]
fn the_budget_holds_across_writers_while_readers_get_only_right_rows() {
    const BUDGET: u64 = 300_000;
    let dir = tempfile::tempdir().unwrap();
    let work = |writer: i32| {
        let store = store(dir.path(), |config| config.disk = Some(BUDGET));
        let restored = (0..60).map(|turn| {
            let prompt = prefix((0..300).chain([turn % 7; 100]).chain([writer + turn; 300]));
            let restored = restore(&store, &prompt);
            save(&store, &prompt);
            // Under the writers' lock, since a listing is no snapshot.
            let ledger = File::open(dir.path().join("kvkeep.ledger")).unwrap();
            ledger.lock().unwrap();
            assert!(size_of_tree(dir.path()) <= BUDGET);
            restored
        });
        assert!(restored.sum::<usize>() > 50 * 300, "the common start should stay");
    };
    thread::scope(|scope| (0..4).for_each(|writer| _ = scope.spawn(move || work(writer * 1000))));
    assert!(size_of_tree(dir.path()) > BUDGET / 2);
}

#[test]
fn a_smaller_budget_shrinks_the_folder() {
    let dir = tempfile::tempdir().unwrap();
    save(&store(dir.path(), |_| {}), &prefix(0..5000));
    let smaller = store(dir.path(), |config| config.disk = Some(124_000));
    assert!(smaller.folder().trim().unwrap() > 250_000);
    assert!(size_of_tree(dir.path()) <= 124_000);
    assert_eq!(restore(&smaller, &prefix(0..5000)), 768);
}

#[test]
fn a_folder_that_is_turned_off_is_left_as_it_is() {
    let dir = tempfile::tempdir().unwrap();
    save(&store(dir.path(), |_| {}), &prefix(0..300));
    let off = store(dir.path(), |config| (config.disk, config.ram) = (Some(0), Some(1 << 20)));
    fit_budget(&off);
    assert_eq!(restore(&off, &prefix(0..300)), 0);
    assert_eq!(folder::stats(dir.path()).unwrap().blocks, 2);
}

#[test]
fn a_budget_without_its_unit_does_not_empty_the_folder() {
    let dir = tempfile::tempdir().unwrap();
    save(&store(dir.path(), |_| {}), &prefix(0..300));
    let tiny = store(dir.path(), |config| config.disk = Some(20));
    fit_budget(&tiny);
    save(&tiny, &prefix(1000..1300));
    assert_eq!(restore(&tiny, &prefix(0..300)), 300);
}

#[test]
fn notes_count_against_the_budget() {
    let dir = tempfile::tempdir().unwrap();
    let store = store(dir.path(), |config| config.disk = Some(1 << 20));
    for index in 0..100 {
        save(&store, &prefix([index; 256]));
        store.folder().notes("receipt").put(prefix([index]).key(1), b"a fact");
    }
    let files = tree(dir.path()).into_iter().filter(|(_, metadata)| metadata.is_file());
    assert!(files.map(|(_, file)| file.len().next_multiple_of(4096)).sum::<u64>() <= 1 << 20);
}

#[test]
fn a_dead_writers_temp_file_is_removed_and_a_live_ones_is_not() {
    let dir = tempfile::tempdir().unwrap();
    let store = store(dir.path(), |_| {});
    let [dead, live] =
        [1, 2].map(|pid| dir.path().join(format!("drafts/{pid}-0-1800000000000000000.draft")));
    fs::write(&dead, "half a block").unwrap();
    let writer = File::create(&live).unwrap();
    writer.lock().unwrap();
    fit_budget(&store);
    assert_eq!((dead.exists(), live.exists()), (false, true));
}

#[test]
fn deleting_the_folder_under_a_store_only_empties_it() {
    let dir = tempfile::tempdir().unwrap();
    let store = store(dir.path(), |_| {});
    let prompt = prefix(0..300);
    for doomed in ["", "blocks", "drafts"] {
        save(&store, &prefix(1000..1300));
        fs::remove_dir_all(dir.path().join(doomed)).unwrap();
        save(&store, &prompt);
        assert_eq!(restore(&store, &prompt), 300, "{doomed}");
        fs::remove_file(block_file(dir.path(), &prompt, 0)).unwrap();
    }
}

#[test]
fn a_damaged_ledger_loses_the_counters_but_not_the_budget() {
    let dir = tempfile::tempdir().unwrap();
    let store = store(dir.path(), |config| config.disk = Some(100_000));
    let counters = Counters { tokens_restored: 5, tokens_computed: 7, tokens_shifted: 0, hits: 1 };
    store.count(counters);
    store.count(counters);
    assert_eq!(folder::stats(dir.path()).unwrap().tokens_computed, 14);

    save(&store, &prefix(0..768));
    fs::write(dir.path().join("kvkeep.ledger"), [0xff; 56]).unwrap();
    save(&store, &prefix(1000..1768));
    assert!(size_of_tree(dir.path()) <= 100_000);
    assert_eq!(folder::stats(dir.path()).unwrap().tokens_computed, 0);
}

#[test]
fn only_the_owner_can_read_the_folder() {
    let dir = tempfile::tempdir().unwrap();
    fs::set_permissions(dir.path(), Permissions::from_mode(0o755)).unwrap();
    save(&store(dir.path(), |_| {}), &prefix(0..300));
    assert_eq!(fs::metadata(dir.path()).unwrap().mode() & 0o777, 0o700);
    for (path, metadata) in tree(dir.path()) {
        assert_eq!(metadata.mode() & 0o077, 0, "{}", path.display());
    }
}

#[test]
fn the_statistics_of_a_missing_folder_are_zeros_and_do_not_make_it() {
    let dir = tempfile::tempdir().unwrap().path().join("none");
    assert_eq!(folder::stats(&dir).unwrap(), folder::Stats::default());
    assert!(!dir.exists());
}

/// A failure here means that stored caches no longer open: raise the version, and migrate.
#[test]
fn the_format_of_version_1_is_fixed() {
    let dir = tempfile::tempdir().unwrap();
    let prompt = prefix(0..400);
    save(&store(dir.path(), |_| {}), &prompt);
    let name = "blocks/5e96e434ed79c760ae801c4d65aa4393ff6d1a0ca3c68a396118c3fbc9a9a215-256.kv";
    assert_eq!(block_file(dir.path(), &prompt, 256), dir.path().join(name));
    let content = blake3::hash(&fs::read(dir.path().join(name)).unwrap());
    assert_eq!(
        content.to_hex().as_str(),
        "275a78ad90cf65f1c31048545da9b9a1bd8b0abc5ce6899ccbc1f72ee272610b"
    );
}
