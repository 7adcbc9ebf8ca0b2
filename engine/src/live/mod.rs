//! What this process is doing with the cache, for `--metrics` and `kvkeep top`.
//!
//! Any code may [`add`] to a [`Counter`], which costs an atomic addition and takes no lock.

mod counters;

pub use self::counters::{Counter, Counts, Fault, Reason, TIERS, add, remote_is_up, set_remote_up};
