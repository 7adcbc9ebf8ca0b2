//! Which file of the folder is where, and who may read it.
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
//!
//! There is no index of blocks. Anyone may delete any file at any time, and need tell nobody.

use std::fs::{self, DirBuilder, DirEntry, File, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::{Access, OFlags};
use rustix::process::geteuid;

use crate::{BlockId, BlockKind, Key};

const BLOCKS: &str = "blocks";
const DRAFTS: &str = "drafts";
const LEASES: &str = "leases";
const NOTES: &str = "notes";
const PINS: &str = "pins";
const PROCESSES: &str = "processes";
const LEDGER: &str = "kvkeep.ledger";
/// The unit in which file systems allocate.
pub(super) const SECTOR_BYTES: u64 = 4096;

/// The paths of a folder.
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

    pub fn new_draft_path(&self) -> PathBuf {
        self.dir.join(format!("{DRAFTS}/{}.draft", unique_name()))
    }

    pub fn new_lease_path(&self) -> PathBuf {
        self.dir.join(format!("{LEASES}/{}-{}.lease", self.holder, serial()))
    }

    pub fn own_status_path(&self) -> PathBuf {
        self.dir.join(format!("{PROCESSES}/{}.status", self.holder))
    }

    /// Makes the folder and its subfolders, for their owner alone.
    pub fn create(&self) -> io::Result<()> {
        [BLOCKS, DRAFTS, LEASES, NOTES].into_iter().try_for_each(|name| self.create_dir(name))?;
        // A folder that holds other things too, such as a home folder, keeps its permissions, and
        // so does a mount point that is not ours. The subfolders guard the prompts either way.
        let is_ours = |entry: &DirEntry| {
            [BLOCKS, DRAFTS, LEASES, NOTES, PINS, PROCESSES, LEDGER]
                .iter()
                .any(|name| entry.file_name() == *name)
        };
        let shared = fs::metadata(&self.dir)?.mode() & 0o1000 != 0;
        if !shared && list(&self.dir)?.iter().all(|(entry, _)| is_ours(entry)) {
            let _ = make_private(&self.dir);
        }
        Ok(())
    }

    pub fn subfolders(&self) -> [PathBuf; 6] {
        [BLOCKS, DRAFTS, LEASES, NOTES, PINS, PROCESSES].map(|name| self.dir.join(name))
    }

    /// Whether a folder that cannot be written, for this reason, is used all the same. It may give
    /// hits, and the reason may pass. But nobody else may be able to write it.
    pub fn is_usable_despite(&self, error: &io::Error) -> bool {
        use io::ErrorKind::{PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        let is_safe = |dir: Metadata| dir.uid() == geteuid().as_raw() && dir.mode() & 0o022 == 0;
        let is_worth_it = match error.kind() {
            StorageFull | QuotaExceeded | ReadOnlyFilesystem => true,
            kind => kind == PermissionDenied && fs::read_dir(self.blocks_dir()).is_ok(),
        };
        is_worth_it && self.subfolders().iter().flat_map(fs::metadata).all(is_safe)
    }

    pub fn create_pins_dir(&self) -> io::Result<()> {
        self.create_dir(PINS)
    }

    /// A folder that has been deleted is left to the next block to make again.
    pub fn create_processes_dir(&self) -> io::Result<()> {
        fs::metadata(self.blocks_dir()).and_then(|_| self.create_dir(PROCESSES))
    }

    fn create_dir(&self, name: &str) -> io::Result<()> {
        let path = self.dir.join(name);
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        make_private(&path)?;
        Ok(rustix::fs::access(&path, Access::WRITE_OK)?)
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
        let key = |entry: DirEntry| parse_key(entry.file_name().to_str()?.strip_suffix(".pin")?);
        let keys = entries(&self.dir.join(PINS))?.filter_map(|entry| entry.map(key).transpose());
        let mut keys = keys.collect::<io::Result<Vec<_>>>()?;
        keys.sort_unstable();
        Ok(keys)
    }

    /// What the drafts, leases and status files take.
    pub fn transient_bytes(&self) -> io::Result<u64> {
        let sizes =
            |name| list(&self.dir.join(name)).map(|all| all.into_iter().map(|it| it.1.len()));
        let statuses = Vec::from_iter(sizes(PROCESSES).into_iter().flatten().map(charge));
        let their_folder = statuses.first().map(|_| SECTOR_BYTES);
        let all = sizes(DRAFTS)?.map(charge).chain(sizes(LEASES)?).chain(statuses);
        Ok(all.chain(their_folder).fold(0, u64::saturating_add))
    }

    /// The status files, also those of processes that have died.
    pub fn list_statuses(&self) -> io::Result<Vec<PathBuf>> {
        let all = entries(&self.dir.join(PROCESSES))?.map_while(Result::ok).map(|it| it.path());
        Ok(all.filter(|path| is_numbered(path, "status")).collect())
    }

    /// The files that are being written, or were when their writer died, with their sizes.
    pub fn list_drafts(&self) -> io::Result<Vec<(PathBuf, u64)>> {
        let all = list(&self.dir.join(DRAFTS))?.into_iter();
        let drafts = all.map(|(entry, metadata)| (entry.path(), metadata.len()));
        Ok(drafts.filter(|(path, _)| is_numbered(path, "draft")).collect())
    }

    /// The leases of others. If they cannot be listed, there are none to wait for.
    pub fn list_foreign_leases(&self) -> Vec<PathBuf> {
        let is_foreign =
            |name: &str| is_numbered(name.as_ref(), "lease") && !name.starts_with(&self.holder);
        let all = fs::read_dir(self.dir.join(LEASES)).into_iter().flatten().map_while(Result::ok);
        all.filter(|e| e.file_name().to_str().is_some_and(is_foreign)).map(|e| e.path()).collect()
    }
}

/// A name that no other writer uses, even one with our process id in another container.
fn unique_name() -> String {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    format!("{}-{}-{now}", process::id(), serial())
}

/// Whether a file is named as a draft, a lease or a status is. A `novel.draft` is somebody else's.
fn is_numbered(path: &Path, extension: &str) -> bool {
    let is_numbers = |stem: &str| stem.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
    path.extension().is_some_and(|ending| ending == extension)
        && path.file_stem().and_then(|stem| stem.to_str()).is_some_and(is_numbers)
}

fn serial() -> u64 {
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    SERIAL.fetch_add(1, Ordering::Relaxed)
}

fn extension(kind: BlockKind) -> &'static str {
    match kind {
        BlockKind::Rows => "kv",
        BlockKind::Checkpoint => "state",
    }
}

pub(super) fn parse_block_name(name: &str) -> Option<BlockId> {
    let (stem, ending) = name.split_once('.')?;
    let mut kinds = [BlockKind::Rows, BlockKind::Checkpoint].into_iter();
    let kind = kinds.find(|kind| extension(*kind) == ending)?;
    let (key, start) = stem.split_once('-')?;
    let id = BlockId { key: parse_key(key)?, start: start.parse().ok()?, kind };
    let is_as_we_write_it = start == "0" || !start.starts_with(['0', '+']);
    is_as_we_write_it.then_some(id)
}

pub(super) fn parse_key(hex: &str) -> Option<Key> {
    let key = Key(blake3::Hash::from_hex(hex).ok()?.into());
    (!hex.bytes().any(|digit| digit.is_ascii_uppercase())).then_some(key)
}

/// What a file takes on disk, with its entry in the folder.
pub(super) fn charge(bytes: u64) -> u64 {
    if bytes == 0 { 0 } else { (bytes + 256).next_multiple_of(SECTOR_BYTES) }
}

/// Whoever can write the folder can change answers, and whoever can read it sees prompts.
fn make_private(dir: &Path) -> io::Result<()> {
    let metadata = fs::metadata(dir)?;
    if metadata.uid() != geteuid().as_raw() {
        let problem = format!("{} belongs to another user", dir.display());
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, problem));
    }
    match metadata.mode() & 0o077 {
        0 => Ok(()),
        _ => fs::set_permissions(dir, Permissions::from_mode(metadata.mode() & 0o700)),
    }
}

/// A folder's entries. One that does not exist has none.
fn entries(dir: &Path) -> io::Result<impl Iterator<Item = io::Result<DirEntry>> + use<>> {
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
