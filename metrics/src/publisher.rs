//! The thread that explains misses and publishes snapshots, so that inference waits for neither.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::Duration;
use std::{io, mem};

use kvkeep_engine::counters::{CHANGES, Counter, add, count_restore};
use kvkeep_engine::folder::{self, StatusFile};
use kvkeep_os::{self as os, THREADS};
use once_cell::sync::OnceCell;

use crate::inbox::{INBOX, PROGRESS, folders};
use crate::journal::Journal;
use crate::link;
use crate::misses::{RecentPrompts, Report};
use crate::snapshot::{FolderBudget, Request, Snapshot};

/// Changes other than a request's end are published no more often than this.
const PAUSE: Duration = Duration::from_millis(100);
/// How long an exit waits for the last snapshot, should the disk hang.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);
/// The most requests that wait for their explanation, and the most that are shown.
const MAX_WAITING: usize = 256;
const MAX_SHOWN: usize = 64;

static THREAD: OnceCell<Option<Thread>> = OnceCell::new();

/// While this lives, `kvkeep top` finds the process in a folder.
pub struct Presence(#[expect(dead_code, reason = "the publisher watches it")] Arc<FolderBudget>);

impl Presence {
    /// Starts the thread if that has not been done.
    pub fn new(folder: FolderBudget) -> Self {
        let folder = Arc::new(folder);
        if start().is_some() {
            INBOX.lock().folders.push(Arc::downgrade(&folder));
            CHANGES.notify();
        }
        Self(folder)
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        CHANGES.notify();
    }
}

/// Counts a request that has ended, and has it shown once its miss is known.
pub fn report(report: Report) {
    let request = &report.request;
    add(Counter::Requests, 1);
    if let Some(tier) = request.tier {
        add(Counter::Hits(tier), 1);
        count_restore(request.restore_time);
    }
    if let Some(thread) = running() {
        let mut inbox = INBOX.lock();
        if inbox.requests.len() < MAX_WAITING {
            inbox.requests.push_back(report);
        }
        drop(inbox);
        CHANGES.notify();
        thread.unpark();
    }
}

/// Has this process's metrics served at an address from now on.
pub fn export(address: SocketAddr) {
    if start().is_some() {
        link::add(address);
    }
}

/// The live processes that use a folder. The files of dead ones are removed.
pub fn processes(dir: &Path) -> io::Result<Vec<Snapshot>> {
    let statuses = folder::statuses(dir)?;
    let mut all = Vec::from_iter(statuses.iter().filter_map(|status| Snapshot::decode(status)));
    all.sort_by_key(|process| process.pid);
    Ok(all)
}

/// The thread, which is started unless it has been, or this is a fork.
fn start() -> Option<&'static Thread> {
    if !THREADS.is_fork() {
        THREAD.get_or_init(|| {
            let thread = os::spawn("kvkeep-status", run).ok()?;
            os::at_exit(finish);
            Some(thread)
        });
    }
    running()
}

fn running() -> Option<&'static Thread> {
    THREAD.get()?.as_ref().filter(|_| !THREADS.is_fork())
}

fn run() {
    let mut recent = RecentPrompts::default();
    let mut shown = VecDeque::new();
    let mut journal = Journal::default();
    let mut files = BTreeMap::<PathBuf, StatusFile>::new();
    loop {
        let is_exiting = INBOX.lock().is_exiting;
        explain(&mut recent, &mut shown, &mut journal);
        link::send_to_all();
        journal.write(if is_exiting { Duration::ZERO } else { PAUSE });
        if is_exiting {
            drop(files);
            INBOX.lock().is_exiting = false;
            PROGRESS.notify_all();
            return;
        }
        let mut snapshot = Snapshot { requests: shown.clone().into(), ..Snapshot::now() };
        let mut earlier = mem::take(&mut files);
        for FolderBudget { dir, budget } in folders() {
            let new = || earlier.remove(&dir).unwrap_or_else(|| StatusFile::new(&dir));
            // The file is in that folder, and a path would take the room of requests.
            snapshot.folders = vec![FolderBudget { dir: PathBuf::new(), budget }];
            files.entry(dir.clone()).or_insert_with(new).write(|room| snapshot.encode(room));
        }
        drop(earlier);

        thread::park_timeout(PAUSE);
        if !journal.has_pending() {
            CHANGES.wait();
        }
    }
}

/// Takes the requests that wait now; later ones must not keep a snapshot from being published.
fn explain(recent: &mut RecentPrompts, shown: &mut VecDeque<Request>, journal: &mut Journal) {
    let mut inbox = INBOX.lock();
    let waiting = mem::take(&mut inbox.requests);
    inbox.is_explaining = true;
    drop(inbox);
    for mut report in waiting {
        let destination = report.destination.take();
        let record = recent.explain(report, destination.as_ref().map(|it| &it.store));
        shown.truncate(MAX_SHOWN - 1);
        shown.push_front(record.request.clone());
        let Some(miss) = &record.request.miss else { continue };
        add(Counter::Misses(miss.reason), 1);
        add(Counter::MissedTokens(miss.reason), record.request.computed);
        if let Some(destination) = destination {
            journal.add(destination, record);
        }
    }
    INBOX.lock().is_explaining = false;
    PROGRESS.notify_all();
}

extern "C" fn finish() {
    // `exit` may be called by a signal handler, on top of a call that holds the lock.
    if let Some(thread) = running()
        && let Some(mut inbox) = INBOX.try_lock_for(EXIT_TIMEOUT)
    {
        inbox.is_exiting = true;
        CHANGES.notify();
        thread.unpark();
        PROGRESS.wait_while_for(&mut inbox, |inbox| inbox.is_exiting, EXIT_TIMEOUT);
    }
}
