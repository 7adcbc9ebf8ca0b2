//! What this process is doing with the cache, for `--metrics` and `kvkeep top`.
//!
//! Any code may [`add`] to a [`Counter`], which costs an atomic addition and takes no lock. A thread
//! publishes a [`Snapshot`] after each change: as a status file in the folder, where `top` finds it,
//! and to the [`Exporter`] of `--metrics`, which sums those of all processes that have its address.

mod codec;
mod counters;
mod exporter;
mod exposition;
mod gauges;
mod link;
mod misses;
mod os;
mod publisher;
pub mod scrape;
mod snapshot;
mod socket;

pub use self::counters::{Counter, Counts, Fault, Reason, TIERS, add, count_restore};
pub use self::exporter::{Exporter, Owner};
pub(crate) use self::gauges::watch_pool;
pub use self::gauges::{Context, Fill, set_remote_up};
pub use self::link::{SERVED_VARIABLE, export};
pub use self::misses::{Inquiry, Verdict};
pub(crate) use self::os::{Uninherited, spawn};
pub use self::publisher::{Presence, report};
pub use self::snapshot::{FolderBudget, Miss, Request, Snapshot};
