//! Eviction: the one policy by which every tier chooses what to drop. `docs/tiers.md` has its
//! reasons.
//!
//! Each block has a [`Priority`]. A [`Path`] gives the blocks along a prefix theirs, such that no
//! child stands above its parent, and [`Requests`] makes all paths of a request count as one use. A
//! tier's [`Policy`] learns the [`Order`] that ranks the blocks. A pool keeps priorities in an
//! [`Index`], and the folder in its files' times. [`Retention`] says what must stay or go whatever
//! its rank, and [`Clears`] what the user has removed.

mod clears;
mod history;
mod index;
mod order;
mod path;
mod pause;
mod pins;
mod policy;
mod request;
mod retention;
mod simulation;

pub(crate) use self::clears::Clears;
pub(crate) use self::history::{Evicted, History};
pub(crate) use self::index::Index;
pub(crate) use self::order::{Order, Priority, Rank};
pub(crate) use self::path::Path;
pub(crate) use self::pause::Pause;
pub use self::pins::PinError;
pub(crate) use self::pins::{Pin, Pins, pinned_share};
pub(crate) use self::policy::Policy;
pub(crate) use self::request::Requests;
pub(crate) use self::retention::Retention;
pub use self::retention::{EvictionGuard, EvictionGuards};
pub use self::simulation::Simulation;
