//! Shares a large call among threads.

use crate::parallel;

/// The least work worth a thread. Smaller calls take milliseconds, and run beside other calls or
/// beside inference, which already has every core.
const BYTES_PER_THREAD: usize = 32 << 20;

/// More would only queue for memory.
const MOST_THREADS: usize = 4;

/// Calls `work` once with each number below `tasks`. `bytes` is what they move together.
pub(super) fn for_each(tasks: usize, bytes: usize, work: impl Fn(usize) + Sync) {
    map(tasks, bytes, work);
}

/// As [`for_each`], and returns the results in order.
pub(super) fn map<T: Send>(tasks: usize, bytes: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    parallel::map(tasks, (bytes / BYTES_PER_THREAD).min(MOST_THREADS), work)
}
