//! Which file of the folder is where, and who may read it.

use std::fs::{self, DirBuilder, DirEntry, File, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::{Access, OFlags};

use crate::{BlockId, BlockKind, Key};

const BLOCKS: &str = "blocks";
const DRAFTS: &str = "drafts";
const LEASES: &str = "leases";
const NOTES: &str = "notes";
const LEDGER: &str = "kvkeep.ledger";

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
    pub used: SystemTime,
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

    /// Makes the folder and its subfolders, for their owner alone.
    pub fn create(&self) -> io::Result<()> {
        for name in [BLOCKS, DRAFTS, LEASES, NOTES] {
            let path = self.dir.join(name);
            DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
            make_private(&path)?;
            rustix::fs::access(&path, Access::WRITE_OK)?;
        }
        // A folder that holds other things too, such as a home folder, keeps its permissions, and
        // so does a mount point that is not ours. The subfolders guard the prompts either way.
        let is_ours = |entry: &DirEntry| {
            [BLOCKS, DRAFTS, LEASES, NOTES, LEDGER].iter().any(|name| entry.file_name() == *name)
        };
        let shared = fs::metadata(&self.dir)?.mode() & 0o1000 != 0;
        if !shared && list(&self.dir)?.iter().all(|(entry, _)| is_ours(entry)) {
            let _ = make_private(&self.dir);
        }
        Ok(())
    }

    /// All blocks. Files of other names are none of our business.
    pub fn list_blocks(&self) -> io::Result<Vec<Listed>> {
        let listed = list(&self.dir.join(BLOCKS))?.into_iter().filter_map(|(entry, metadata)| {
            let id = parse_block_name(entry.file_name().to_str()?)?;
            Some(Listed { id, bytes: metadata.len(), used: metadata.modified().ok()? })
        });
        Ok(listed.collect())
    }

    /// The files that are being written, or were when their writer died, with their sizes.
    pub fn list_drafts(&self) -> io::Result<Vec<(PathBuf, u64)>> {
        let all = list(&self.dir.join(DRAFTS))?.into_iter();
        let drafts = all.map(|(entry, metadata)| (entry.path(), metadata.len()));
        Ok(drafts.filter(|(path, _)| path.extension().is_some_and(|e| e == "draft")).collect())
    }

    /// The leases of others. If they cannot be listed, there are none to wait for.
    pub fn list_foreign_leases(&self) -> Vec<PathBuf> {
        let is_foreign = |name: &str| name.ends_with(".lease") && !name.starts_with(&self.holder);
        let all = fs::read_dir(self.dir.join(LEASES)).into_iter().flatten().map_while(Result::ok);
        all.filter(|e| e.file_name().to_str().is_some_and(is_foreign)).map(|e| e.path()).collect()
    }
}

/// A name that no other writer uses, even one with our process id in another container.
fn unique_name() -> String {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    format!("{}-{}-{now}", process::id(), serial())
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

fn parse_block_name(name: &str) -> Option<BlockId> {
    let (stem, ending) = name.split_once('.')?;
    let mut kinds = [BlockKind::Rows, BlockKind::Checkpoint].into_iter();
    let kind = kinds.find(|kind| extension(*kind) == ending)?;
    let (key, start) = stem.split_once('-')?;
    let key = Key(blake3::Hash::from_hex(key).ok()?.into());
    Some(BlockId { key, start: start.parse().ok()?, kind })
}

/// Whoever can write the folder can change answers, and whoever can read it sees prompts.
fn make_private(dir: &Path) -> io::Result<()> {
    let metadata = fs::metadata(dir)?;
    if metadata.uid() != rustix::process::geteuid().as_raw() {
        let problem = format!("{} belongs to another user", dir.display());
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, problem));
    }
    match metadata.mode() & 0o077 {
        0 => Ok(()),
        _ => fs::set_permissions(dir, Permissions::from_mode(metadata.mode() & 0o700)),
    }
}

/// A folder's entries. One that does not exist has none.
pub(super) fn list(dir: &Path) -> io::Result<Vec<(DirEntry, Metadata)>> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?.collect::<io::Result<Vec<_>>>()?,
    };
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

/// A file's time of modification records its last use.
pub(super) fn touch(path: &Path, time: SystemTime) -> io::Result<()> {
    options().open(path)?.set_modified(time)
}
