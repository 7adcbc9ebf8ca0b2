//! What it takes to have threads and descriptors in a program that knows nothing of them.

#![warn(clippy::disallowed_types)]

mod fork;
mod threads;

pub use fork::{ForkWatch, Uninherited};
pub use threads::{THREADS, Wakeup, at_exit, contain, is_own_thread, spawn};
