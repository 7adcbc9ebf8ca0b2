//! The tier that hosts share, as a store uses it. A [`RemoteTier`] is slow to ask and may
//! fail, so it is not walked like the local tiers:
//!
//! - [`fingerprints`] checks that other hosts compute the same rows;
//! - [`lookup`] finds a prefix's blocks in three round trips;
//! - [`cost_model`](super::cost_model) tells whether fetching them is faster than computing them;
//! - [`queue`] and [`writer`] keep all writes away from the callers;
//! - [`texts`] leads shifted reuse to what other hosts have computed.

mod checkpoints;
mod enqueue;
mod fetch;
mod fingerprints;
mod lookup;
mod queue;
mod texts;
mod writer;

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

pub(super) use self::checkpoints::RemoteCheckpoint;
pub(super) use self::fetch::bytes_of;
use self::fingerprints::FingerprintChecks;
use self::lookup::LookupCache;
use self::queue::Queue;
pub use self::texts::{decode_text, encode_text};
use super::cost_model::LinkCost;
use super::{Common, Store};
use crate::config::Config;
use crate::remote_tier::RemoteTier;

pub(super) struct Remote {
    pub tier: RemoteTier,
    pub fingerprints: FingerprintChecks,
    timeout: Duration,
    lookup_cache: Mutex<LookupCache>,
    link: Mutex<LinkCost>,
    queue: Queue,
}

/// A process's remote tier. Dropping it ends the remote writer.
pub(super) struct Owner(Arc<Remote>);

impl Owner {
    /// Begins to connect, if there is a remote tier. Without threads there is none.
    pub fn open(config: &Config, common: &Weak<Common>) -> Option<Self> {
        let open = |settings| {
            let tier = RemoteTier::open(settings, config.expire)?;
            let timeout = settings.deadline;
            let remote = Arc::new(Remote {
                tier,
                fingerprints: FingerprintChecks::default(),
                timeout,
                lookup_cache: Mutex::default(),
                link: Mutex::default(),
                queue: Queue::new(timeout),
            });
            let ours = Arc::clone(&remote);
            let common = common.clone();
            kvkeep_os::spawn("kvkeep-remote", move || writer::run(&ours, &common))?;
            io::Result::Ok(Self(remote))
        };
        let opened = open(config.remote.as_ref()?);
        opened.inspect_err(|why| log::warn!("there is no remote tier: {why}")).ok()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.queue.close();
    }
}

impl Store {
    /// Waits until the remote tier has all queued writes, as long as they make progress. False
    /// if they do not.
    pub fn flush_remote(&self) -> bool {
        self.remote().is_none_or(|remote| remote.queue.drain(&remote.tier))
    }

    pub(super) fn remote(&self) -> Option<&Arc<Remote>> {
        self.common.remote.as_ref().map(|owner| &owner.0)
    }
}
