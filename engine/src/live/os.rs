//! What it takes to have threads and descriptors in a host that knows nothing of them.

use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::{io, ptr, thread};

use parking_lot::Once;

const FREE: i32 = -1;

static IS_FORK: AtomicBool = AtomicBool::new(false);
/// The descriptors that a fork closes.
static DESCRIPTORS: [AtomicI32; 32] = [const { AtomicI32::new(FREE) }; 32];

/// A descriptor that a fork does not keep, even one that runs no other program: it would hold a
/// port, or make a dead process look alive. Only our own threads may have one, as no fork has those.
pub(crate) struct Uninherited<T: AsFd>(T, Option<&'static AtomicI32>);

impl<T: AsFd> Uninherited<T> {
    pub fn new(descriptor: T) -> Self {
        let number = descriptor.as_fd().as_raw_fd();
        let take = |place: &&AtomicI32| {
            place.compare_exchange(FREE, number, Ordering::SeqCst, Ordering::SeqCst).is_ok()
        };
        Self(descriptor, DESCRIPTORS.iter().find(take))
    }
}

impl<T: AsFd> Deref for Uninherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> Drop for Uninherited<T> {
    fn drop(&mut self) {
        self.1.inspect(|place| place.store(FREE, Ordering::SeqCst));
    }
}

/// Whether this process was forked from one with our threads, whose locks must not be touched.
pub(super) fn is_fork() -> bool {
    IS_FORK.load(Ordering::Relaxed)
}

/// Starts a thread that never gets a signal, as the host's handlers expect the host's threads.
pub(crate) fn spawn(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<thread::Thread> {
    static WATCH: Once = Once::new();
    // SAFETY: the handler uses only atomics and `close`.
    WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the first call fills the set that the second reads.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
    }
    let spawned = thread::Builder::new().name(name.into()).spawn(work);
    // SAFETY: the call above has filled this set.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    Ok(spawned?.thread().clone())
}

/// Has a function called when the process exits.
pub(super) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler takes no arguments and does not unwind.
    unsafe { libc::atexit(handler) };
}

extern "C" fn in_child() {
    IS_FORK.store(true, Ordering::Relaxed);
    let numbers = DESCRIPTORS.iter().map(|place| place.swap(FREE, Ordering::SeqCst));
    for number in numbers.filter(|number| *number != FREE) {
        // SAFETY: its owner is a thread that this process does not have.
        unsafe { libc::close(number) };
    }
}
