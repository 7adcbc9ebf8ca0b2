//! Shares a large copy among threads.

use crate::parallel;

/// The least work worth a thread. Smaller copies take milliseconds, and run beside other copies or
/// beside inference, which already has every core.
const BYTES_PER_THREAD: usize = 32 << 20;

/// More would only queue for memory.
const MOST_THREADS: usize = 4;

/// Calls `work` once on each item. `bytes` is what they move together.
pub(super) fn for_each<T: Sync>(items: &[T], bytes: usize, work: impl Fn(&T) + Sync) {
    let threads = (bytes / BYTES_PER_THREAD).min(MOST_THREADS);
    parallel::map(items.len(), threads, |index| work(&items[index]));
}
