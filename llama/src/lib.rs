//! All that knows llama.cpp.
//!
//! From the bottom up: [`sys`] declares and finds its functions, `api` wraps them safely, `attach`
//! examines a context when it is first seen, `host` is that context as the cache manager sees it,
//! `context` decides when there is a manager, `draft` serves a context's draft head, and [`events`] and [`requests`] are what the entry
//! points of `libkvkeep` call.

#![warn(clippy::disallowed_types)]

mod adapters;
mod api;
mod attach;
mod call_trace;
mod context;
pub mod counts;
mod defrag;
mod draft;
pub mod events;
mod host;
mod locate;
mod logging;
mod model;
mod privacy;
mod process;
pub mod requests;
mod reserve;
pub mod server;
mod settings;
pub mod sys;
mod unpaged;
mod window_check;

pub use adapters::{AdapterChange, ControlVector};
pub use api::{
    BatchBuilder, Context, Entering, Export, Graph, HiddenState, HostBatch, Scheduler, Tensor,
    TensorCalls, UsedCells,
};
pub use call_trace::Write;
pub use context::decode;
pub use kvkeep_manager::{Edit, Positions, Scope, SeqId};
pub use settings::{Exported, Mode};
