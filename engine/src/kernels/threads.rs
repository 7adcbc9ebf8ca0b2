//! Shares a large copy among threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// The least work worth a thread. Smaller copies take milliseconds, and run beside other copies or
/// beside inference, which already has every core.
const BYTES_PER_THREAD: usize = 32 << 20;

/// More would only queue for memory.
const MOST_THREADS: usize = 4;

/// Calls `work` once on each item. `bytes` is what they move together.
pub(super) fn for_each<T: Sync>(items: &[T], bytes: usize, work: impl Fn(&T) + Sync) {
    let wanted = (bytes / BYTES_PER_THREAD).min(MOST_THREADS);
    if wanted < 2 {
        return items.iter().for_each(work);
    }
    let threads = wanted.min(thread::available_parallelism().map_or(1, usize::from));
    let next = AtomicUsize::new(0);
    let take_items = || {
        while let Some(item) = items.get(next.fetch_add(1, Ordering::Relaxed)) {
            work(item);
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads {
            // A thread that cannot start leaves its share to the others.
            let _ =
                thread::Builder::new().name("kvkeep-copy".into()).spawn_scoped(scope, take_items);
        }
        take_items();
    });
}
