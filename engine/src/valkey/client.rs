//! Calls to a store, and its health. After one failure the store is left alone, until a thread that
//! probes it has reached all its primaries again.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use redis::{Cmd, ToRedisArgs, Value};

use super::connection::{Connection, Failure, REPLY_BYTES};
use super::nodes::Nodes;
use super::socket::too_slow;
use crate::config::RemoteConfig;
use crate::live::{self, Counter, Fault};
use crate::parallel::Birth;
use crate::tier::Patience;

/// The pause before a probe doubles from the first to the last of these.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(4)];
/// A store that fails again sooner is still in the same outage, of which the log has told.
const STEADY: Duration = Duration::from_secs(30);

pub struct Client {
    pub config: RemoteConfig,
    state: Mutex<State>,
    changed: Condvar,
    birth: Birth,
}

enum Health {
    /// At the start, and after keys have moved. Calls wait for the probe.
    Unknown,
    Up(Arc<Nodes>),
    Down,
    Closed,
}

struct State {
    health: Health,
    /// What the log has said of this outage.
    told: Told,
    pause: Duration,
    up_since: Option<Instant>,
}

#[derive(Default)]
struct Told {
    failure: bool,
    password: bool,
    recovery: bool,
}

/// A connection that a call has taken. Unless it is given back, it is closed.
pub struct Line {
    pub connection: Connection,
    nodes: Arc<Nodes>,
    primary: usize,
}

/// A command on a key, as [`Client::query`] takes it.
pub fn on(key: String, name: &str, arguments: impl ToRedisArgs) -> (String, Cmd) {
    let command = redis::cmd(name).arg(&key).arg(arguments).take();
    (key, command)
}

impl Line {
    /// For when no reply is due any more.
    pub fn give_back(self) {
        self.nodes.give_back(self.primary, self.connection);
    }
}

impl Client {
    pub fn start(config: RemoteConfig) -> io::Result<Arc<Self>> {
        let (told, pause) = (Told::default(), PAUSES[0]);
        let state = Mutex::new(State { health: Health::Unknown, told, pause, up_since: None });
        let client = Arc::new(Self { config, state, changed: Condvar::new(), birth: Birth::now() });
        live::set_remote_up(false);
        let ours = Arc::clone(&client);
        live::spawn("kvkeep-probe", move || ours.watch())?;
        Ok(client)
    }

    /// Ends the probes, without waiting for one that is under way.
    pub fn close(&self) {
        if !self.birth.is_forked() {
            self.state.lock().health = Health::Closed;
            self.changed.notify_all();
        }
    }

    /// Whether a call may succeed.
    pub fn is_available(&self) -> bool {
        matches!(self.state.lock().health, Health::Unknown | Health::Up(_))
    }

    /// Sends commands, each to the node that has its key, in one round trip.
    pub fn query(&self, commands: &[(String, Cmd)], patience: &Patience) -> io::Result<Vec<Value>> {
        self.query_large(commands, 0, patience)
    }

    /// The same, where each reply may hold a string of this size.
    pub fn query_large(
        &self,
        commands: &[(String, Cmd)],
        bytes: usize,
        patience: &Patience,
    ) -> io::Result<Vec<Value>> {
        if commands.is_empty() {
            return Ok(Vec::new());
        }
        self.with_nodes(patience, |nodes| {
            let mut batches = BTreeMap::<usize, (Vec<usize>, Vec<u8>)>::new();
            for (index, (key, command)) in commands.iter().enumerate() {
                let (indices, packed) = batches.entry(nodes.route(key)).or_default();
                indices.push(index);
                command.write_packed_command(packed);
            }
            let mut sent = Vec::new();
            for (primary, (indices, packed)) in batches {
                let mut connection = nodes.take(primary, patience)?;
                connection.send(&[&packed])?;
                sent.push((primary, indices, connection));
            }
            let mut all = vec![Value::Nil; commands.len()];
            for (primary, indices, mut connection) in sent {
                let replies =
                    connection.replies(indices.len(), indices.len() * (bytes + REPLY_BYTES))?;
                indices.into_iter().zip(replies).for_each(|(index, reply)| all[index] = reply);
                nodes.give_back(primary, connection);
            }
            Ok(all)
        })
    }

    /// Talks to the node that has a key.
    pub fn call<T>(
        &self,
        key: &str,
        patience: &Patience,
        mut talk: impl FnMut(&mut Connection) -> Result<T, Failure>,
    ) -> io::Result<(T, Line)> {
        self.with_nodes(patience, |nodes| {
            let primary = nodes.route(key);
            let mut connection = nodes.take(primary, patience)?;
            Ok((talk(&mut connection)?, Line { connection, nodes: Arc::clone(nodes), primary }))
        })
    }

    /// Reports that a line has failed after its call.
    pub fn lose(&self, line: Line, error: io::Error) {
        self.fail(&line.nodes, Failure::from(error));
    }

    fn with_nodes<T>(
        &self,
        patience: &Patience,
        mut work: impl FnMut(&Arc<Nodes>) -> Result<T, Failure>,
    ) -> io::Result<T> {
        let nodes = self.nodes(patience)?;
        match work(&nodes) {
            Ok(result) => return Ok(result),
            Err(moved @ Failure::Moved(_)) => self.fail(&nodes, moved),
            Err(broken) => return Err(self.fail(&nodes, broken)),
        };
        let nodes = self.nodes(patience)?;
        work(&nodes).map_err(|failure| self.fail(&nodes, failure))
    }

    fn nodes(&self, patience: &Patience) -> io::Result<Arc<Nodes>> {
        let (mut state, transfer) = (self.state.lock(), patience.transfer());
        loop {
            match (&state.health, transfer.time_left()) {
                (Health::Up(nodes), _) => return Ok(Arc::clone(nodes)),
                (Health::Unknown, Some(left)) => _ = self.changed.wait_for(&mut state, left),
                (Health::Unknown, None) => self.go_down(&mut state, &too_slow()),
                (Health::Down | Health::Closed, _) => return Err(ErrorKind::NotConnected.into()),
            }
        }
    }

    /// A failure of nodes that have been discovered again since says nothing new.
    fn fail(&self, nodes: &Arc<Nodes>, failure: Failure) -> io::Error {
        let mut state = self.state.lock();
        if matches!(&state.health, Health::Up(present) if Arc::ptr_eq(present, nodes)) {
            match &failure {
                Failure::Moved(_) => state.health = Health::Unknown,
                Failure::Broken(error) => self.go_down(&mut state, error),
            }
            self.changed.notify_all();
        }
        failure.into()
    }

    fn go_down(&self, state: &mut State, error: &io::Error) {
        if state.up_since.take().is_some_and(|since| since.elapsed() > STEADY) {
            (state.told, state.pause) = (Told::default(), PAUSES[0]);
        }
        let (told, is_password) = (&mut state.told, error.kind() == ErrorKind::PermissionDenied);
        if !told.failure || is_password && !told.password {
            let url = &self.config.url;
            log::warn!("cannot use the remote store {url}: {error}; going on with the local tiers");
        }
        (told.failure, told.password) = (true, told.password || is_password);
        state.health = Health::Down;
        live::add(Counter::Errors(Fault::Remote), 1);
        live::set_remote_up(false);
        self.changed.notify_all();
    }

    fn go_up(&self, state: &mut State, nodes: &Arc<Nodes>, is_first: bool) {
        if is_first || state.told.failure && !state.told.recovery {
            let news = if state.told.failure { ", and is back in use" } else { "" };
            log::info!("the remote store {nodes}{news}");
        }
        state.told.recovery = state.told.failure;
        state.health = Health::Up(Arc::clone(nodes));
        state.up_since.get_or_insert_with(Instant::now);
        live::set_remote_up(true);
        self.changed.notify_all();
    }

    /// The thread that probes.
    fn watch(&self) {
        let (mut state, mut last) = (self.state.lock(), None);
        loop {
            match state.health {
                Health::Closed => return,
                Health::Up(_) => {
                    self.changed.wait(&mut state);
                    continue;
                }
                Health::Down => {
                    let pause = state.pause;
                    state.pause = PAUSES[1].min(2 * pause);
                    let is_open = |state: &mut State| !matches!(state.health, Health::Closed);
                    if !self.changed.wait_while_for(&mut state, is_open, pause).timed_out() {
                        return;
                    }
                }
                Health::Unknown => {}
            }
            let discover = || Nodes::discover(&self.config, last.as_deref());
            match (MutexGuard::unlocked(&mut state, discover), &state.health) {
                (_, Health::Closed) => return,
                (Ok(nodes), _) => {
                    let is_first = last.is_none();
                    self.go_up(&mut state, last.insert(Arc::new(nodes)), is_first);
                }
                (Err(error), _) => self.go_down(&mut state, &error),
            }
        }
    }
}
