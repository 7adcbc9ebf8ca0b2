//! Calls to the nodes that have their keys.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, mem};

use redis::{Cmd, ToRedisArgs, Value};

use super::connection::{Connection, Failure, REPLY_BYTES};
use super::nodes::{Nodes, Route};
use super::redirect::Redirect;
use crate::config::RemoteConfig;
use crate::remote_tier::prober::Prober;
use crate::tier::Deadline;

/// A command is sent this often at most. Nodes that disagree could pass it around for ever.
const MAX_HOPS: usize = 6;

pub struct Client {
    pub prober: Arc<Prober<Nodes>>,
    has_warned_of_redirects: AtomicBool,
}

/// A connection that a call has taken. Unless it is given back, it is closed.
pub struct PooledConnection {
    pub connection: Connection,
    prober: Arc<Prober<Nodes>>,
    nodes: Arc<Nodes>,
    route: Route,
}

/// A command on a key, as [`Client::query`] takes it.
pub fn on(key: &str, name: &str, arguments: impl ToRedisArgs) -> (String, Cmd) {
    (key.into(), redis::cmd(name).arg(key).arg(arguments).take())
}

impl PooledConnection {
    /// For when no reply is due any more.
    pub fn give_back(self) {
        self.nodes.give_back(self.route, self.connection);
    }

    /// Reports that it has failed after its call.
    pub fn lose(self, error: io::Error) -> io::Error {
        let error = Failure::from(error).into();
        self.prober.fail(&self.nodes, &error);
        error
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.prober.close();
    }
}

impl Client {
    pub fn start(config: &RemoteConfig) -> io::Result<Self> {
        let prober = Prober::start(config, Nodes::discover)?;
        Ok(Self { prober, has_warned_of_redirects: AtomicBool::default() })
    }

    /// Sends commands, each to the node that has its key, in one round trip. Those that are
    /// redirected take one more.
    pub fn query(&self, commands: &[(String, Cmd)], deadline: &Deadline) -> io::Result<Vec<Value>> {
        self.query_large(commands, 0, deadline)
    }

    /// The same, where each reply may hold a string of this size.
    pub fn query_large(
        &self,
        commands: &[(String, Cmd)],
        bytes: usize,
        deadline: &Deadline,
    ) -> io::Result<Vec<Value>> {
        if commands.is_empty() {
            return Ok(Vec::new());
        }
        self.with_nodes(deadline, |nodes| {
            let mut all = vec![Value::Nil; commands.len()];
            let mut batches = BTreeMap::<Route, Vec<usize>>::new();
            for (index, (key, _)) in commands.iter().enumerate() {
                batches.entry(nodes.route(key)).or_default().push(index);
            }
            for _ in 0..MAX_HOPS {
                let mut sent = Vec::new();
                for (route, indices) in mem::take(&mut batches) {
                    let mut connection = nodes.take(route, deadline)?;
                    connection.send(indices.iter().map(|&index| &commands[index].1))?;
                    sent.push((route, indices, connection));
                }
                for (route, indices, mut connection) in sent {
                    let replies =
                        connection.replies(indices.len(), indices.len() * (bytes + REPLY_BYTES))?;
                    nodes.give_back(route, connection);
                    for (index, reply) in indices.into_iter().zip(replies) {
                        if let Some(redirect) = Redirect::of(&reply) {
                            let next = self.follow(nodes, route, &redirect, deadline)?;
                            batches.entry(next).or_default().push(index);
                        }
                        all[index] = reply;
                    }
                }
                if batches.is_empty() {
                    return Ok(all);
                }
            }
            // The other commands have their replies, and these keep a redirect as their error.
            self.warn_of_redirects();
            Ok(all)
        })
    }

    /// Talks to the node that has a key, and after a redirect begins again with the next.
    pub fn call<T>(
        &self,
        key: &str,
        deadline: &Deadline,
        mut talk: impl FnMut(&mut Connection) -> Result<T, Failure>,
    ) -> io::Result<(T, PooledConnection)> {
        self.with_nodes(deadline, |nodes| {
            let mut route = nodes.route(key);
            for _ in 0..MAX_HOPS {
                let mut connection = nodes.take(route, deadline)?;
                match talk(&mut connection) {
                    Err(Failure::Redirected(to)) => {
                        route = self.follow(nodes, route, &to, deadline)?
                    }
                    result => {
                        let prober = Arc::clone(&self.prober);
                        let nodes = Arc::clone(nodes);
                        return Ok((
                            result?,
                            PooledConnection { connection, prober, nodes, route },
                        ));
                    }
                }
            }
            self.warn_of_redirects();
            Err(Failure::Refused("its nodes keep redirecting a key".into()))
        })
    }

    fn follow(
        &self,
        nodes: &Arc<Nodes>,
        from: Route,
        redirect: &Redirect,
        deadline: &Deadline,
    ) -> Result<Route, Failure> {
        if !redirect.is_ask {
            self.prober.refresh();
        }
        nodes.follow(from, redirect, deadline)
    }

    fn warn_of_redirects(&self) {
        if !self.has_warned_of_redirects.swap(true, Ordering::Relaxed) {
            log::warn!(
                "the nodes of the remote store {} keep redirecting a key, which is a miss: give \
                 its user +asking, or repair the slot with valkey-cli --cluster fix",
                self.prober.config.url
            );
        }
    }

    fn with_nodes<T>(
        &self,
        deadline: &Deadline,
        mut work: impl FnMut(&Arc<Nodes>) -> Result<T, Failure>,
    ) -> io::Result<T> {
        let nodes = self.prober.link(deadline)?;
        match work(&nodes) {
            Ok(result) => return Ok(result),
            Err(demoted @ Failure::Demoted(_)) => self.fail(&nodes, demoted),
            Err(failure) => return Err(self.fail(&nodes, failure)),
        };
        let nodes = self.prober.link(deadline)?;
        work(&nodes).map_err(|failure| self.fail(&nodes, failure))
    }

    fn fail(&self, nodes: &Arc<Nodes>, failure: Failure) -> io::Error {
        match &failure {
            Failure::Redirected(_) | Failure::Refused(_) => {}
            Failure::Demoted(_) => self.prober.doubt(nodes),
            Failure::Broken(error) => self.prober.fail(nodes, error),
        }
        failure.into()
    }
}
