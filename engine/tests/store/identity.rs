//! A file is known by its content.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use kvkeep_engine::folder::Folder;
use kvkeep_engine::{Key, WatchedFile};

/// More than one segment.
const SIZE: u64 = 40 << 20;

fn watch(path: &Path) -> WatchedFile {
    WatchedFile::new(File::open(path).unwrap()).unwrap()
}

fn identity(dir: &Path, name: &str) -> Key {
    watch(&dir.join(name)).identity(&Folder::open(&dir.join("cache"), 0).unwrap()).unwrap()
}

#[test]
fn a_copy_is_the_same_and_one_changed_byte_is_not_even_with_the_old_time() {
    let dir = tempfile::tempdir().unwrap();
    let file = File::create(dir.path().join("model")).unwrap();
    file.set_len(SIZE).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    let mut seen = vec![identity(dir.path(), "model")];
    fs::copy(dir.path().join("model"), dir.path().join("copy")).unwrap();
    assert_eq!(identity(dir.path(), "copy"), seen[0]);

    for offset in [0, 12_345_678, 32 << 20, SIZE - 1] {
        file.write_all_at(&[1], offset).unwrap();
        file.set_modified(modified).unwrap();
        let changed = identity(dir.path(), "model");
        assert!(!seen.contains(&changed), "byte {offset}");
        seen.push(changed);
    }
}

#[test]
fn a_file_that_changes_after_it_was_opened_has_no_identity() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("model");
    fs::write(&path, "weights").unwrap();
    let watched = watch(&path);
    fs::rename(&path, dir.path().join("renamed")).unwrap();
    assert!(!watched.was_written());

    fs::write(dir.path().join("renamed"), "other weights").unwrap();
    assert!(watched.was_written());
    assert!(watched.identity(&Folder::open(&dir.path().join("cache"), 0).unwrap()).is_err());
}

#[test]
fn a_damaged_note_is_not_believed() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("model"), "weights").unwrap();
    let first = identity(dir.path(), "model");
    let note = fs::read_dir(dir.path().join("cache/notes")).unwrap().next().unwrap().unwrap();
    let mut bytes = fs::read(note.path()).unwrap();
    bytes[40] ^= 1;
    fs::write(note.path(), bytes).unwrap();
    assert_eq!(identity(dir.path(), "model"), first);
}
