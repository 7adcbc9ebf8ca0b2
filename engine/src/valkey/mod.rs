//! A Valkey or Redis store behind the [remote tier](crate::remote_tier): one node, or a cluster.
//!
//! The `redis` crate reads URLs, packs commands and parses replies. The sockets are ours, since the
//! crate's have no deadline for a whole reply and no bound on its size, and copy each value twice.

mod client;
mod connection;
mod nodes;
mod redirect;
mod store;
mod tls;

use std::io;
use std::time::Duration;

use self::client::Client;
use self::nodes::Nodes;
use crate::config::RemoteConfig;
pub use crate::remote_tier::examine;

/// A value that is not used for this long expires, unless `--expire` says otherwise.
const DEFAULT_EXPIRY: Duration = Duration::from_secs(7 * 24 * 3600);

pub(crate) struct Valkey {
    client: Client,
    expiry: Duration,
}

impl Valkey {
    /// Begins to connect, in the background.
    pub fn open(config: &RemoteConfig, expiry: Option<Duration>) -> io::Result<Self> {
        Ok(Self { client: Client::start(config)?, expiry: expiry.unwrap_or(DEFAULT_EXPIRY) })
    }

    /// Connects to every node.
    pub fn examine(config: &RemoteConfig) -> io::Result<String> {
        let nodes = Nodes::discover(config, None)?;
        Ok(format!("{nodes}{}", nodes.advice()))
    }
}
