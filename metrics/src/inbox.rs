//! What waits for the publisher's thread.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::misses::Report;
use crate::snapshot::FolderBudget;

pub static INBOX: Mutex<Inbox> = Mutex::new(Inbox {
    requests: VecDeque::new(),
    is_explaining: false,
    folders: Vec::new(),
    is_exiting: false,
});
/// Is notified whenever the inbox changes.
pub static PROGRESS: Condvar = Condvar::new();

pub struct Inbox {
    /// The oldest first.
    pub requests: VecDeque<Report>,
    /// Whether one that has left the queue is not counted yet.
    pub is_explaining: bool,
    pub folders: Vec<Weak<FolderBudget>>,
    /// Set at exit, and cleared by the thread as it ends.
    pub is_exiting: bool,
}

/// Waits a while for the misses of all reported requests to be counted.
pub fn catch_up(timeout: Duration) {
    let is_behind = |inbox: &mut Inbox| inbox.is_explaining || !inbox.requests.is_empty();
    PROGRESS.wait_while_for(&mut INBOX.lock(), is_behind, timeout);
}

/// The folders that the process has open.
pub fn folders() -> Vec<FolderBudget> {
    let folders = &mut INBOX.lock().folders;
    folders.retain(|folder| folder.strong_count() > 0);
    folders.iter().filter_map(Weak::upgrade).map(Arc::unwrap_or_clone).collect()
}
