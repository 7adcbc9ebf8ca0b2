//! Status files: each process's latest snapshot, for `kvkeep top`. They also tell a process
//! whether it is alone.
//!
//! A process keeps its file locked, and rewrites it in place, which works on a full disk too.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{process, thread};

use kvkeep_os::Uninherited;

use super::damage::{self, Preamble};
use super::layout::{self, Layout, Subfolder};
use super::{Folder, ledger, upkeep};
use crate::checksum::{Checksum, seal, unseal};

const PREAMBLE: Preamble = Preamble::of(b's');
/// With its entry in the folder, this is charged as one sector.
const FILE_BYTES: usize = 3840;
const RECORD_BYTES: usize = FILE_BYTES - size_of::<Checksum>();
/// A read that meets a write is tried again.
const READS: usize = 5;
/// Two changes within one tick of a file system's clock get the same time.
const COARSEST_TICK: Duration = Duration::from_secs(2);

/// This process's file in a folder. Dropping it removes that.
pub struct StatusFile {
    layout: Layout,
    path: PathBuf,
    file: Option<Uninherited<File>>,
}

impl StatusFile {
    /// The file is made with the first write.
    pub fn new(dir: &Path) -> Self {
        let layout = Layout::new(dir);
        Self { path: layout.own_status_path(), layout, file: None }
    }

    /// Writes what `encode` makes for so many bytes of room. A folder that cannot be written only
    /// lacks the file, until it can.
    pub fn write(&mut self, encode: impl FnOnce(usize) -> Vec<u8>) {
        self.file.take_if(|file| !file.metadata().is_ok_and(|file| file.nlink() > 0));
        self.file = self.file.take().or_else(|| self.create().ok());
        let mut record = bytemuck::bytes_of(&PREAMBLE).to_vec();
        record.extend(encode(RECORD_BYTES - record.len()));
        record.resize(RECORD_BYTES, 0);
        self.file.as_ref().map(|file| file.write_all_at(&seal(&record), 0));
    }

    fn create(&self) -> io::Result<Uninherited<File>> {
        self.layout.create_processes_dir()?;
        upkeep::remove_dead_statuses(&self.layout);
        let file = layout::options().write(true).create(true).truncate(true).open(&self.path)?;
        file.try_lock()?;
        Ok(Uninherited::new(file))
    }
}

impl Drop for StatusFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Folder {
    /// Whether another process is using it. While there is no other's file, that takes one call.
    pub fn is_shared(&self) -> bool {
        let dir = self.layout.path_of(Subfolder::Processes);
        let changed = fs::metadata(dir).and_then(|dir| dir.modified()).ok();
        if changed.is_some() && *self.alone_since.lock() == changed {
            return false;
        }
        let own = format!("{}-", process::id());
        let is_own = |path: &Path| {
            path.file_name().is_some_and(|name| name.as_bytes().starts_with(own.as_bytes()))
        };
        let mut live = self.layout.list_statuses().unwrap_or_default();
        let is_alone = live.len() <= 1 && live.iter().all(|path| is_own(path));
        let is_settled = |time: &SystemTime| time.elapsed().is_ok_and(|age| age > COARSEST_TICK);
        *self.alone_since.lock() = changed.filter(|time| is_alone && is_settled(time));
        // A file is empty until it is locked, and our look must not keep its process from that.
        live.retain(|path| {
            damage::open(path).is_ok_and(|(file, size)| size > 0 && file.try_lock_shared().is_err())
        });
        // Processes in two containers may have the same id.
        live.len() > 1 || live.iter().any(|path| !is_own(path))
    }
}

/// The content of each live process's file. The files of dead ones are removed.
pub fn statuses(dir: &Path) -> io::Result<Vec<Vec<u8>>> {
    let layout = Layout::of_cache(dir)?;
    upkeep::remove_dead_statuses(&layout);
    Ok(layout.list_statuses()?.iter().filter_map(|path| read(path)).collect())
}

fn read(path: &Path) -> Option<Vec<u8>> {
    (0..READS).find_map(|attempt| {
        thread::sleep(ledger::POLL * attempt as u32);
        let (file, _) = damage::open(path).ok()?;
        let mut sealed = Vec::new();
        (&file).take(FILE_BYTES as u64).read_to_end(&mut sealed).ok()?;
        let content = unseal(&sealed)?.strip_prefix(bytemuck::bytes_of(&PREAMBLE))?;
        // A folder that is read-only keeps the files of the dead.
        file.try_lock_shared().is_err().then(|| content.into())
    })
}
