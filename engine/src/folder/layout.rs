//! Which file of the folder is where, and which names are ours.
//!
//! | Path | Content |
//! |---|---|
//! | `blocks/KEY-START.kv`, `.state` | A [block or checkpoint](super::block_file). Its time of modification is its [stamp](super::stamp). |
//! | `drafts/` | Files being written, each locked by its writer |
//! | `leases/` | [Leases](super::leases) |
//! | `notes/` | [Notes](super::notes) |
//! | `pins/` | [Pins](super::pins). It is made with the first. |
//! | `processes/` | [Status files](super::status). It is made with the first. |
//! | `kvkeep.ledger` | [Sums, and the eviction policy's clock and history](super::ledger) |
//! | `CACHEDIR.TAG` | For backup programs, while the folder [holds nothing else](super::ownership) |
//!
//! There is no index of blocks. Anyone may delete any file at any time, and need tell nobody.
//!
//! Each of our names has a key or a time in nanoseconds in it, which no person's file has by chance.
//! A file of any other name is never changed or removed.

use std::fs::{self, DirEntry, File, Metadata, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::OFlags;

use crate::{BlockId, BlockKind, Key};

const BLOCKS: &str = "blocks";
const TEMP_FILES: &str = "drafts";
const LEASES: &str = "leases";
const NOTES: &str = "notes";
const PINS: &str = "pins";
const PROCESSES: &str = "processes";
pub(super) const LEDGER: &str = "kvkeep.ledger";
/// The extension of a checkpoint's file.
pub(super) const CHECKPOINT: &str = "state";
pub(super) const FINGERPRINT: &str = "fingerprint";
pub(super) const LABEL: &str = "label";
pub(super) const MISSES: &str = "misses";
pub(super) const PACE: &str = "pace";
pub(super) const RECEIPT: &str = "receipt";
pub(super) const VERDICT: &str = "verdict";
/// The kinds of notes. Each is the extension of its files.
pub(super) const NOTE_KINDS: [&str; 7] =
    ["identity", RECEIPT, LABEL, PACE, FINGERPRINT, VERDICT, MISSES];
/// The unit in which file systems allocate.
pub(super) const SECTOR_BYTES: u64 = 4096;

/// The digits of the time in a [`unique_name`].
const TIME_DIGITS: usize = 19;

#[derive(Clone, Copy)]
pub(super) enum Subfolder {
    Blocks,
    TempFiles,
    Leases,
    Notes,
    Pins,
    Processes,
}

impl Subfolder {
    /// Those that a cache has from its start.
    pub const ALWAYS: [Self; 4] = [Self::Blocks, Self::TempFiles, Self::Leases, Self::Notes];
    pub const ALL: [Self; 6] =
        [Self::Blocks, Self::TempFiles, Self::Leases, Self::Notes, Self::Pins, Self::Processes];

    pub fn name(self) -> &'static str {
        match self {
            Self::Blocks => BLOCKS,
            Self::TempFiles => TEMP_FILES,
            Self::Leases => LEASES,
            Self::Notes => NOTES,
            Self::Pins => PINS,
            Self::Processes => PROCESSES,
        }
    }

    /// Whether one of its entries has a name that we give.
    pub fn owns(self, entry: &DirEntry) -> bool {
        entry.file_name().to_str().is_some_and(|name| match self {
            Self::Blocks => parse_block_name(name).is_some(),
            Self::TempFiles => name.strip_suffix(".draft").is_some_and(is_unique_name),
            Self::Leases => name
                .strip_suffix(".lease")
                .and_then(|stem| stem.rsplit_once('-'))
                .is_some_and(|(holder, serial)| is_unique_name(holder) && is_number(serial)),
            Self::Notes => parse_note_name(name).is_some(),
            Self::Pins => parse_pin_name(name).is_some(),
            Self::Processes => name.strip_suffix(".status").is_some_and(is_unique_name),
        })
    }
}

/// The paths of a folder.
#[derive(Clone)]
pub(super) struct Layout {
    dir: PathBuf,
    /// The names of our own leases begin with this.
    holder: String,
}

/// A block's file, as a listing shows it.
pub(super) struct Listed {
    pub id: BlockId,
    pub bytes: u64,
    /// Its [stamp](super::stamp), whose seconds are those of its last use.
    pub used: SystemTime,
}

impl Listed {
    /// `None` for a file of another name, which is none of our business.
    pub fn of(entry: &DirEntry, metadata: &Metadata) -> Option<Self> {
        let id = parse_block_name(entry.file_name().to_str()?)?;
        Some(Self { id, bytes: metadata.len(), used: metadata.modified().ok()? })
    }
}

impl Layout {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.into(), holder: unique_name() }
    }

    pub fn path_of(&self, subfolder: Subfolder) -> PathBuf {
        self.dir.join(subfolder.name())
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn ledger_path(&self) -> PathBuf {
        self.dir.join(LEDGER)
    }

    pub fn blocks_dir(&self) -> PathBuf {
        self.dir.join(BLOCKS)
    }

    pub fn pin_path(&self, key: Key) -> PathBuf {
        self.dir.join(format!("{PINS}/{key}.pin"))
    }

    pub fn notes_dir(&self) -> PathBuf {
        self.dir.join(NOTES)
    }

    pub fn block_path(&self, id: BlockId) -> PathBuf {
        self.dir.join(format!("{BLOCKS}/{}-{}.{}", id.key, id.start, extension(id.kind)))
    }

    pub fn new_temp_file_path(&self) -> PathBuf {
        self.dir.join(format!("{TEMP_FILES}/{}.draft", unique_name()))
    }

    /// Writes a small file, which gets its name only once it is whole.
    pub fn write_file(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        let temp_file = self.new_temp_file_path();
        let mut file = create_temp_file(&temp_file, content.len() as u64)?;
        let written = file.write_all(content).and_then(|()| fs::rename(&temp_file, path));
        written.inspect_err(|_| _ = fs::remove_file(&temp_file))
    }

    pub fn new_lease_path(&self) -> PathBuf {
        self.dir.join(format!("{LEASES}/{}-{}.lease", self.holder, serial()))
    }

    pub fn own_status_path(&self) -> PathBuf {
        self.dir.join(format!("{PROCESSES}/{}.status", self.holder))
    }

    pub fn subfolders(&self) -> [PathBuf; 6] {
        Subfolder::ALL.map(|subfolder| self.path_of(subfolder))
    }

    /// All blocks.
    pub fn list_blocks(&self) -> io::Result<Vec<Listed>> {
        self.blocks()?.collect()
    }

    /// All blocks, one at a time.
    pub fn blocks(&self) -> io::Result<impl Iterator<Item = io::Result<Listed>>> {
        let block = |entry: DirEntry| Listed::of(&entry, &entry.metadata().ok()?);
        Ok(entries(&self.blocks_dir())?.filter_map(move |entry| entry.map(block).transpose()))
    }

    /// The keys of the pins, in order.
    pub fn list_pins(&self) -> io::Result<Vec<Key>> {
        let key = |entry: DirEntry| parse_pin_name(entry.file_name().to_str()?);
        let keys = entries(&self.dir.join(PINS))?.filter_map(|entry| entry.map(key).transpose());
        let mut keys = keys.collect::<io::Result<Vec<_>>>()?;
        keys.sort_unstable();
        Ok(keys)
    }

    /// What the temp files, leases and status files take.
    pub fn transient_bytes(&self) -> io::Result<u64> {
        let sizes = |subfolder| {
            let entries = self.own_entries(subfolder)?.into_iter();
            io::Result::Ok(entries.filter_map(|entry| Some(entry.metadata().ok()?.len())))
        };
        let statuses = sizes(Subfolder::Processes).into_iter().flatten();
        let statuses = Vec::from_iter(statuses.map(charge));
        let their_folder = statuses.first().map(|_| SECTOR_BYTES);
        let all = sizes(Subfolder::TempFiles)?.map(charge).chain(sizes(Subfolder::Leases)?);
        Ok(all.chain(statuses).chain(their_folder).fold(0, u64::saturating_add))
    }

    /// The status files, also those of processes that have died.
    pub fn list_statuses(&self) -> io::Result<Vec<PathBuf>> {
        Ok(self.own_entries(Subfolder::Processes)?.iter().map(DirEntry::path).collect())
    }

    /// The files that are being written, or were when their writer died.
    pub fn list_temp_files(&self) -> io::Result<Vec<PathBuf>> {
        Ok(self.own_entries(Subfolder::TempFiles)?.iter().map(DirEntry::path).collect())
    }

    /// The leases of other processes. If they cannot be listed, there are none to wait for.
    pub fn list_foreign_leases(&self) -> Vec<PathBuf> {
        let mut all = self.own_entries(Subfolder::Leases).unwrap_or_default();
        all.retain(|entry| !entry.file_name().to_string_lossy().starts_with(&self.holder));
        all.iter().map(DirEntry::path).collect()
    }

    fn own_entries(&self, subfolder: Subfolder) -> io::Result<Vec<DirEntry>> {
        let mut all = entries(&self.path_of(subfolder))?.collect::<io::Result<Vec<_>>>()?;
        all.retain(|entry| subfolder.owns(entry));
        Ok(all)
    }
}

/// A name that no other writer uses, even one with our process id in another container.
fn unique_name() -> String {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    format!("{}-{}-{now:0TIME_DIGITS$}", process::id(), serial())
}

/// Whether [`unique_name`] could have made it. A date or a count is somebody else's.
fn is_unique_name(name: &str) -> bool {
    let [pid, serial, time] = Vec::from_iter(name.split('-'))[..] else { return false };
    let is_time = time.len() == TIME_DIGITS && time.bytes().all(|byte| byte.is_ascii_digit());
    is_number(pid) && is_number(serial) && is_time
}

/// Whether it is a number as we write them.
fn is_number(text: &str) -> bool {
    text.parse::<u64>().is_ok() && (text == "0" || !text.starts_with(['0', '+']))
}

fn serial() -> u64 {
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    SERIAL.fetch_add(1, Ordering::Relaxed)
}

fn extension(kind: BlockKind) -> &'static str {
    match kind {
        BlockKind::Rows => "kv",
        BlockKind::Checkpoint => CHECKPOINT,
    }
}

pub(super) fn parse_block_name(name: &str) -> Option<BlockId> {
    let (stem, ending) = name.split_once('.')?;
    let mut kinds = [BlockKind::Rows, BlockKind::Checkpoint].into_iter();
    let kind = kinds.find(|kind| extension(*kind) == ending)?;
    let (key, start) = stem.split_once('-')?;
    let id = BlockId { key: parse_key(key)?, start: start.parse().ok()?, kind };
    is_number(start).then_some(id)
}

/// The key and the kind of the note with this name.
pub(super) fn parse_note_name(name: &str) -> Option<(Key, &'static str)> {
    let (stem, extension) = name.split_once('.')?;
    Some((parse_key(stem)?, NOTE_KINDS.into_iter().find(|kind| *kind == extension)?))
}

fn parse_pin_name(name: &str) -> Option<Key> {
    parse_key(name.strip_suffix(".pin")?)
}

fn parse_key(hex: &str) -> Option<Key> {
    let key = Key(blake3::Hash::from_hex(hex).ok()?.into());
    (!hex.bytes().any(|digit| digit.is_ascii_uppercase())).then_some(key)
}

/// What a file takes on disk, with its entry in the folder.
pub(super) fn charge(bytes: u64) -> u64 {
    if bytes == 0 { 0 } else { (bytes + 256).next_multiple_of(SECTOR_BYTES) }
}

/// A folder's entries. One that does not exist has none.
pub(super) fn entries(
    dir: &Path,
) -> io::Result<impl Iterator<Item = io::Result<DirEntry>> + use<>> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        entries => Some(entries?),
    };
    Ok(entries.into_iter().flatten())
}

/// As [`entries`], with their metadata.
pub(super) fn list(dir: &Path) -> io::Result<Vec<(DirEntry, Metadata)>> {
    let entries = entries(dir)?.collect::<io::Result<Vec<_>>>()?;
    // An entry may be gone by the time that we look at it.
    Ok(entries.into_iter().filter_map(|e| e.metadata().ok().map(|data| (e, data))).collect())
}

/// Options that make private files, follow no link and do not wait on a pipe.
pub(super) fn options() -> OpenOptions {
    let mut options = File::options();
    options.read(true).mode(0o600);
    options.custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed());
    options
}

/// Makes a temp file at its full size, so that others count it, and locked while its writer lives.
pub(super) fn create_temp_file(path: &Path, bytes: u64) -> io::Result<File> {
    let file = options().write(true).create_new(true).open(path)?;
    let prepared = file.try_lock().map_err(io::Error::from).and_then(|()| file.set_len(bytes));
    prepared.inspect_err(|_| drop(fs::remove_file(path)))?;
    Ok(file)
}
