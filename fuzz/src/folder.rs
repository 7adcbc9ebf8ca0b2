//! The folder's files and their names. Each input is put into a real folder, and read as a server
//! and the command would.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use kvkeep_engine::config::Config;
use kvkeep_engine::folder::upkeep::{self, Fault};
use kvkeep_engine::folder::{self, Counters, Folder, Label, Lease, Record};
use kvkeep_engine::tier::{Access, Block, Tier};
use kvkeep_engine::{Key, KvCache, PAGE_ROWS, Prefix, Store, checksum};
use tempfile::TempDir;

use crate::{Parser, resealed, scratch};

pub const PARSERS: &[Parser] = &[
    Parser { name: "block", seeds: || seeds("kv"), run: read_block },
    Parser { name: "note", seeds: || seeds("label"), run: read_note },
    Parser { name: "lease", seeds: || seeds("lease"), run: read_lease },
    Parser { name: "ledger", seeds: || seeds("ledger"), run: read_ledger },
    Parser { name: "pin", seeds: || seeds("pin"), run: read_pin },
    Parser { name: "file_name", seeds: names, run: read_name },
];

const ROOT: Key = Key([1; 32]);
const ROWS: usize = 70;
const BUDGET: u64 = 100_000;

/// A folder with a file of each kind.
struct Specimen {
    dir: TempDir,
    folder: Folder,
    prefix: Prefix,
    files: Vec<(PathBuf, Vec<u8>)>,
    _lease: Lease,
}

thread_local!(static SPECIMEN: Specimen = Specimen::new());

impl Specimen {
    fn new() -> Self {
        let dir = scratch();
        let prefix = prefix(5);
        let [folder, other] = [(); 2].map(|()| Folder::open(dir.path(), BUDGET).unwrap());
        let text = || "text".into();
        let label = Label {
            model_identity: ROOT,
            namespace_key: ROOT,
            model_path: text(),
            model_name: text(),
            namespace: text(),
            store_type: text(),
            cache_type: text(),
            llama_version: text(),
            record: Some(Record::new(ROOT, ROOT, ROOT)),
        };
        other.label(ROOT, &label);
        put(&other, &prefix);
        let store = Store::open(&Config::new(dir.path().into())).unwrap();
        store.pin(&prefix, &KvCache::without_planes()).unwrap();
        let _lease = other.lease(&prefix, 0..ROWS).unwrap();
        Self { files: files_in(dir.path()), dir, folder, prefix, _lease }
    }

    fn file(&self, extension: &str) -> &(PathBuf, Vec<u8>) {
        self.files.iter().find(|(path, _)| path.extension().unwrap() == extension).unwrap()
    }

    fn has_damage(&self, path: &Path) -> bool {
        let findings =
            upkeep::verify(self.dir.path(), true, &|_, _, _| true, &|_, _| {}).unwrap().findings;
        findings.iter().any(|finding| finding.path == path && finding.fault == Fault::Damaged)
    }

    fn contents(&self) -> upkeep::Contents {
        upkeep::list(self.dir.path(), &|_, _| {}).unwrap()
    }
}

fn prefix(token: i32) -> Prefix {
    let mut prefix = Prefix::new(ROOT);
    prefix.extend(&[token; ROWS]);
    prefix
}

/// A ledger of a later format refuses it.
fn put(folder: &Folder, prefix: &Prefix) {
    let id = prefix.block_at(0);
    let tokens = prefix.tokens();
    let block =
        Block { root: ROOT, id, parent_link: Default::default(), tokens, payload: &[3; 2 * ROWS] };
    let _ = folder.put(&block, &Access::at(UNIX_EPOCH));
}

fn files_in(dir: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let mut paths = Vec::from_iter(fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()));
    paths.sort();
    let files = |path: PathBuf| match fs::read(&path) {
        Ok(content) => vec![(path, content)],
        Err(_) => files_in(&path),
    };
    paths.into_iter().flat_map(files).collect()
}

fn seeds(extension: &str) -> Vec<Vec<u8>> {
    SPECIMEN.with(|specimen| vec![specimen.file(extension).1.clone()])
}

/// Runs `read` with each of these in the place of a file. True if any was accepted.
fn planted(extension: &str, contents: &[&[u8]], read: fn(&Specimen, &Path) -> bool) -> bool {
    SPECIMEN.with(|specimen| {
        let (path, original) = specimen.file(extension);
        let mut accepted = false;
        for content in contents {
            fs::write(path, content).unwrap();
            accepted |= read(specimen, path);
        }
        fs::write(path, original).unwrap();
        accepted
    })
}

fn read_block(input: &[u8]) -> bool {
    let forged = with_right_checksums(input).unwrap_or_default();
    planted("kv", &[input, &forged], |specimen, path| {
        let file = fs::read(path).unwrap();
        let is_damaged = specimen.has_damage(path);
        let is_newer = specimen.contents().newer > 0;
        let payload = specimen.folder.open(specimen.prefix.block_at(0)).and_then(|block| {
            assert_eq!(block.tokens().len(), block.shape().rows);
            block.read(0..block.shape().pages(), &mut Vec::new()).map(<[u8]>::to_vec)
        });
        assert!(payload.iter().all(|payload| file.ends_with(payload)));
        assert_eq!((is_damaged, path.exists()), (payload.is_none() && !is_newer, !is_damaged));
        payload.is_some()
    })
}

/// A block's file with the checksums that `docs/format.md` asks for, whatever its fields say.
fn with_right_checksums(file: &[u8]) -> Option<Vec<u8>> {
    let rows = u32::from_le_bytes(*file.get(12..)?.first_chunk()?) as usize;
    let token_bytes = usize::from_le_bytes(*file.get(24..)?.first_chunk()?);
    let pages = rows.div_ceil(PAGE_ROWS);
    let tokens_end = 152 + 4 * rows;
    let payload = file.get(tokens_end + 16 * (pages + 1)..)?;
    let content = payload.chunks(token_bytes.saturating_mul(PAGE_ROWS).max(1));
    let sums = content.chain(std::iter::repeat(&[][..])).take(pages).flat_map(checksum);
    let header = Vec::from_iter(file[..tokens_end].iter().copied().chain(sums));
    Some([&kvkeep_engine::seal(&header), payload].concat())
}

fn read_note(input: &[u8]) -> bool {
    planted("label", &[input, &resealed(input)], |specimen, path| {
        let is_read = specimen.folder.notes("label").get(ROOT).is_some();
        assert!(!(is_read && specimen.has_damage(path)));
        specimen.contents().usages[0].label.is_some()
    })
}

fn read_lease(input: &[u8]) -> bool {
    SPECIMEN.with(|specimen| {
        // A lease of its own for each input, since one that is swept away loses its lock.
        let path = specimen.dir.path().join("leases/1-0-1800000000000000000-0.lease");
        let holder = fs::write(&path, input).and_then(|()| fs::File::open(&path)).unwrap();
        holder.lock().unwrap();
        let _ = fs::remove_file(&specimen.file("lease").0);
        let leases = specimen.folder.peer_leases(&specimen.prefix);
        assert!(leases.iter().all(|lease| lease.end <= ROWS.min(lease.batch_end)));
        let _ = fs::remove_file(path);
        !leases.is_empty()
    })
}

fn read_ledger(input: &[u8]) -> bool {
    planted("ledger", &[input, &resealed(input)], |specimen, path| {
        let is_damaged = specimen.has_damage(path);
        let other = prefix(6);
        folder::stats(specimen.dir.path()).unwrap();
        let _ =
            specimen.folder.count(Counters { tokens_restored: 1, hits: 1, ..Counters::default() });
        put(&specimen.folder, &other);
        let _ = specimen.folder.remove(other.block_at(0));
        assert!(!specimen.has_damage(path));
        // A size that is too large costs blocks.
        let (block, content) = specimen.file("kv");
        fs::write(block, content).unwrap();
        !is_damaged
    })
}

fn read_pin(input: &[u8]) -> bool {
    planted("pin", &[input, &resealed(input)], |specimen, path| {
        let is_pinned = specimen.contents().usages[0].pinned_bytes > 0;
        assert!(!(is_pinned && specimen.has_damage(path)));
        is_pinned
    })
}

fn names() -> Vec<Vec<u8>> {
    let other = prefix(6).key(1);
    let names = ["-0.kv", "-9.state", ".receipt", ".pin"].map(|ending| format!("{other}{ending}"));
    let transient = [".draft", "-3.lease"].map(|ending| format!("1-2-1800000000000000000{ending}"));
    names.into_iter().chain(transient).map(Vec::from).collect()
}

/// A name is accepted if `verify` takes a file of that name for ours, in any subfolder.
fn read_name(input: &[u8]) -> bool {
    SPECIMEN.with(|specimen| {
        let dirs = ["blocks", "drafts", "leases", "notes", "pins"]
            .map(|dir| specimen.dir.path().join(dir));
        let mut paths = Vec::from(dirs.map(|dir| dir.join(OsStr::from_bytes(input))));
        paths.retain(|path| {
            !input.contains(&b'/') && !path.exists() && fs::write(path, "?").is_ok()
        });
        let findings = upkeep::verify(specimen.dir.path(), true, &|_, _, _| true, &|_, _| {})
            .unwrap()
            .findings;
        assert_eq!(specimen.contents().usages[0].blocks, 1);
        for path in paths.iter() {
            fs::remove_file(path).unwrap();
        }
        findings.iter().any(|finding| paths.contains(&finding.path))
    })
}
