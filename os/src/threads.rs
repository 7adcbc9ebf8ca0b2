//! Threads that stay out of the program's way.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, Thread};
use std::{io, ptr};

use once_cell::sync::OnceCell;

use crate::fork::ForkWatch;

/// Starts with the first of our threads.
pub static THREADS: ForkWatch = ForkWatch::new();

thread_local! {
    static IS_OWN: Cell<bool> = const { Cell::new(false) };
}

/// Whether [`spawn`] has started this thread, so that the program does not wait if it blocks.
pub fn is_own_thread() -> bool {
    IS_OWN.get()
}

/// Starts a thread that never gets a signal. The program's handlers expect the program's threads,
/// and a limit on the size of files must not end the process.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<Thread> {
    THREADS.start();
    let mut all = MaybeUninit::uninit();
    let mut before = MaybeUninit::uninit();
    // SAFETY: the first call fills the set that the second reads.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
    }
    let spawned = thread::Builder::new().name(name.into()).spawn(|| {
        IS_OWN.set(true);
        work();
    });
    // SAFETY: the call above has filled this set.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    Ok(spawned?.thread().clone())
}

/// Has a function called when the process exits.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler takes no arguments and does not unwind.
    unsafe { libc::atexit(handler) };
}

/// Runs our own code so that a panic ends here. A C++ exception must never pass through this.
pub fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).ok()
}

/// Wakes one thread. Notifying takes no lock, and makes no system call unless that thread sleeps.
#[derive(Default)]
pub struct Wakeup {
    is_notified: AtomicBool,
    is_asleep: AtomicBool,
    thread: OnceCell<Thread>,
}

impl Wakeup {
    /// A wakeup that nobody waits for yet.
    pub const fn new() -> Self {
        Self {
            is_notified: AtomicBool::new(false),
            is_asleep: AtomicBool::new(false),
            thread: OnceCell::new(),
        }
    }

    /// Ends the present or the next wait.
    pub fn notify(&self) {
        self.is_notified.store(true, Ordering::SeqCst);
        if self.is_asleep.swap(false, Ordering::SeqCst) {
            self.thread.get().inspect(|thread| thread.unpark());
        }
    }

    /// Returns once there has been a notification since the last wait, or the thread is unparked.
    pub fn wait(&self) {
        self.thread.get_or_init(thread::current);
        self.is_asleep.store(true, Ordering::SeqCst);
        if !self.is_notified.load(Ordering::SeqCst) {
            thread::park();
        }
        self.is_asleep.store(false, Ordering::SeqCst);
        self.is_notified.store(false, Ordering::SeqCst);
    }
}
