//! What this process is doing with the cache, for `--metrics`, `kvkeep top` and `kvkeep why`.
//!
//! The engine [counts](kvkeep_engine::counters) events. A thread publishes a [`Snapshot`] after each
//! change: as a status file in the folder, where `top` finds it, and to the [`Exporter`] of
//! `--metrics`, which sums those of all processes that have its address. It also
//! explains each miss, and leaves a [`MissRecord`] of it in the folder.

#![warn(clippy::disallowed_types)]

mod codec;
mod contexts;
mod exporter;
mod exposition;
mod inbox;
mod journal;
mod link;
mod misses;
mod publisher;
pub mod scrape;
mod snapshot;
mod socket;
mod speller;

pub use self::contexts::Context;
pub use self::exporter::{Exporter, Owner};
pub use self::journal::{Destination, Difference, MissRecord, recent_misses};
pub use self::link::SERVED_VARIABLE;
pub use self::misses::{MissCause, MissQuery, Report};
pub use self::publisher::{Presence, export, processes, report};
pub use self::snapshot::{FolderBudget, Miss, Request, Snapshot};
pub use self::speller::Speller;
