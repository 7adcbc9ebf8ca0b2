//! The state machine that caches one context. It reaches llama.cpp only through [`Host`].
//!
//! Each call of the host's is a method of [`CacheManager`]. From the bottom up:
//!
//! - `sequence` is what we know of one sequence, and `cache` holds all of them under one lock.
//! - `tracking` keeps that in step with the host, and `writer` saves rows in the background.
//! - `plan` says where a prompt's rows come from, and `reservation` brings them into cells.
//! - `checkpoints`, `sharing` and `shifting` take some tokens out of a batch before it is decoded.
//! - `draft` pages the rows of a draft head along its target's sequences.
//! - `decode`, `edits`, `host_states` and `requests` are the entry points.
//!
//! Our own code runs so that a panic or a failure turns the cache off. The host's decodes run
//! outside of that, since a C++ exception must reach the host as it would without us.

#![forbid(unsafe_code)]
#![warn(clippy::disallowed_types)]

mod anchors;
mod arrivals;
mod batch;
mod cache;
mod checkpoint_queue;
mod checkpoints;
mod decode;
mod deferred;
mod defrag;
mod draft;
mod edits;
mod error;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod handle;
mod host;
mod host_states;
mod layout;
mod leases;
mod manager;
mod outputs;
mod pass_log;
mod pending;
mod plan;
mod read_ahead;
mod receipts;
mod reports;
mod requests;
mod reservation;
mod run_cost;
mod sequence;
mod sharing;
mod shifting;
mod stats;
mod tail;
mod tracking;
mod writer;

pub use anchors::Outcome;
pub use batch::{
    Batch, DecodeMode, EMBEDDED, Edit, Embedding, Entry, HiddenState, Position, Positions, SeqId,
};
pub use draft::{Draft, DraftCells, DraftHost, DraftPart};
pub use error::{Error, ErrorKind, Result};
pub use host::{
    DefragRequest, DefragStep, FORK_WATCH, HOST_LOCK, Host, Limits, Original, Trace, Vocabulary,
};
pub use host_states::{Loaded, Scope};
pub use layout::{MemoryLayout, Options, Shifting, StateLayout, Streams};
pub use manager::CacheManager;
pub use outputs::KeptLogits;
pub use pass_log::PassLog;
pub use receipts::{SavedState, StateFile};
pub use reports::{BatchSummary, Reports};
pub use requests::Requests;
pub use sequence::Salt;
pub use stats::RequestStats;
