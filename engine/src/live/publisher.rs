//! The thread that explains misses and publishes snapshots, so that inference waits for neither.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use once_cell::sync::OnceCell;
use parking_lot::{Condvar, Mutex};

use super::misses::Memory;
use super::{Counter, FolderBudget, Request, Snapshot, Verdict, add, link, os};
use crate::folder::StatusFile;

/// Changes other than a request's end are published no more often than this.
const PAUSE: Duration = Duration::from_millis(100);
/// How long an exit waits for the last snapshot, should the disk hang.
const PATIENCE: Duration = Duration::from_secs(1);
/// The most requests that wait for their explanation, and the most that are shown.
const MAX_WAITING: usize = 256;
const MAX_SHOWN: usize = 64;

static THREAD: OnceCell<Option<Thread>> = OnceCell::new();
static HAS_CHANGED: AtomicBool = AtomicBool::new(false);
static IS_ASLEEP: AtomicBool = AtomicBool::new(false);

static INBOX: Mutex<Inbox> = Mutex::new(Inbox {
    requests: VecDeque::new(),
    is_explaining: false,
    folders: Vec::new(),
    is_exiting: false,
});
/// Tells of each step through the inbox.
static PROGRESS: Condvar = Condvar::new();

struct Inbox {
    /// The oldest first.
    requests: VecDeque<(Request, Verdict)>,
    /// Whether one that has left the queue is not counted yet.
    is_explaining: bool,
    folders: Vec<Weak<FolderBudget>>,
    /// Set at exit, and cleared by the thread as it ends.
    is_exiting: bool,
}

/// While this lives, `kvkeep top` finds the process in a folder.
pub struct Presence(#[expect(dead_code, reason = "the publisher watches it")] Arc<FolderBudget>);

impl Presence {
    /// Starts the thread if that has not been done.
    pub fn new(folder: FolderBudget) -> Self {
        let folder = Arc::new(folder);
        if start().is_some() {
            INBOX.lock().folders.push(Arc::downgrade(&folder));
            note_change();
        }
        Self(folder)
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        note_change();
    }
}

/// Counts a request that has ended, and has it shown once its miss is known.
pub fn report(request: Request, verdict: Verdict) {
    add(Counter::Requests, 1);
    if let Some(tier) = request.tier {
        add(Counter::Hits(tier), 1);
        super::count_restore(request.restore_time);
    }
    if let Some(thread) = running() {
        let mut inbox = INBOX.lock();
        if inbox.requests.len() < MAX_WAITING {
            inbox.requests.push_back((request, verdict));
        }
        drop(inbox);
        HAS_CHANGED.store(true, Ordering::SeqCst);
        thread.unpark();
    }
}

/// Has a snapshot published soon.
pub(super) fn note_change() {
    HAS_CHANGED.store(true, Ordering::SeqCst);
    if IS_ASLEEP.swap(false, Ordering::SeqCst) {
        running().inspect(|thread| thread.unpark());
    }
}

/// Waits a while for the misses of all reported requests to be counted.
pub(super) fn catch_up(patience: Duration) {
    let is_behind = |inbox: &mut Inbox| inbox.is_explaining || !inbox.requests.is_empty();
    PROGRESS.wait_while_for(&mut INBOX.lock(), is_behind, patience);
}

/// The folders that the process has open.
pub(super) fn folders() -> Vec<FolderBudget> {
    let folders = &mut INBOX.lock().folders;
    folders.retain(|folder| folder.strong_count() > 0);
    folders.iter().filter_map(Weak::upgrade).map(Arc::unwrap_or_clone).collect()
}

/// The thread, which is started unless it has been, or this is a fork.
pub(super) fn start() -> Option<&'static Thread> {
    if !os::is_fork() {
        THREAD.get_or_init(|| {
            let thread = os::spawn("kvkeep-status", run).ok()?;
            os::at_exit(finish);
            Some(thread)
        });
    }
    running()
}

fn running() -> Option<&'static Thread> {
    THREAD.get()?.as_ref().filter(|_| !os::is_fork())
}

fn run() {
    let (mut memory, mut shown) = (Memory::default(), VecDeque::new());
    let mut files = BTreeMap::<PathBuf, StatusFile>::new();
    loop {
        HAS_CHANGED.store(false, Ordering::SeqCst);
        let is_exiting = INBOX.lock().is_exiting;
        explain(&mut memory, &mut shown);
        link::send_to_all();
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
            files.entry(dir.clone()).or_insert_with(new).write(&snapshot);
        }
        drop(earlier);

        thread::park_timeout(PAUSE);
        IS_ASLEEP.store(true, Ordering::SeqCst);
        if !HAS_CHANGED.load(Ordering::SeqCst) {
            thread::park();
        }
        IS_ASLEEP.store(false, Ordering::SeqCst);
    }
}

/// Takes the requests that wait now; later ones must not keep a snapshot from being published.
fn explain(memory: &mut Memory, shown: &mut VecDeque<Request>) {
    let mut inbox = INBOX.lock();
    let waiting = mem::take(&mut inbox.requests);
    inbox.is_explaining = true;
    drop(inbox);
    for (mut request, verdict) in waiting {
        request.miss = memory.settle(verdict);
        if let Some(miss) = &request.miss {
            add(Counter::Misses(miss.reason), 1);
            add(Counter::MissedTokens(miss.reason), request.computed);
        }
        shown.truncate(MAX_SHOWN - 1);
        shown.push_front(request);
    }
    INBOX.lock().is_explaining = false;
    PROGRESS.notify_all();
}

extern "C" fn finish() {
    // `exit` may be called by a signal handler, on top of a call that holds the lock.
    if let Some(thread) = running()
        && let Some(mut inbox) = INBOX.try_lock_for(PATIENCE)
    {
        inbox.is_exiting = true;
        HAS_CHANGED.store(true, Ordering::SeqCst);
        thread.unpark();
        PROGRESS.wait_while_for(&mut inbox, |inbox| inbox.is_exiting, PATIENCE);
    }
}
