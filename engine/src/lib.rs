//! The cache itself. It knows neither llama.cpp nor CUDA: a KV cache is planes and cells.
//!
//! A request flows one way: a [`Prefix`] names its tokens by keys, the [`Store`] looks them up in
//! its [tiers](tier::Tier) and makes a [`Lookup`], and a [`KvCache`] runs the kernels for it.

#![warn(clippy::disallowed_types)]

/// Refuses bad input with a [`kernels::KernelError`].
macro_rules! require {
    ($holds:expr, $($problem:tt)+) => {
        if !$holds {
            return Err($crate::kernels::KernelError(format!($($problem)+)));
        }
    };
}

pub mod anchors;
mod checkpoint;
mod checksum;
pub mod config;
pub mod counters;
mod deadline;
pub mod eviction;
mod fingerprint;
mod finite;
pub mod folder;
pub mod gauges;
mod identity;
pub mod kernels;
mod key;
mod kv_cache;
pub mod memory_limit;
mod mooncake;
mod parallel;
mod parent_link;
mod payload;
pub mod pool;
pub mod remote_tier;
pub mod segments;
mod shape;
mod store;
mod texts;
pub mod tier;
pub mod valkey;

pub use checkpoint::{Checkpoint, CheckpointChain, Role, Spacing, WindowSpan};
pub use checksum::{Checksum, checksum, checksum_file, seal, unseal};
pub use fingerprint::{Fingerprint, relative_error};
pub use finite::{Section, StateFormat};
pub use identity::WatchedFile;
pub use key::{BlockId, BlockKind, Key, KeyBuilder, Mark, Prefix, Token};
pub use kv_cache::{KvCache, PlaneGroup};
pub use parent_link::ParentLink;
pub use payload::{Payload, PayloadMut, Rows};
pub use shape::{PAGE_ROWS, Shape, staged};
pub use store::{
    Buffer, Claim, Claimant, Cursor, Lookup, MovedRun, OpenCheckpoint, Piece, RunCursor, Store,
    decode_text, encode_text,
};
pub use texts::RunLimits;

/// The version of all that is stored: files, keys and the layout of a payload.
const FORMAT_VERSION: u32 = 1;
