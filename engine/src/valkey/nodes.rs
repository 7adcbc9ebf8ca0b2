//! The nodes of a store, which key belongs to which, and their idle connections.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io, iter};

use parking_lot::{Condvar, Mutex, RwLock};
use redis::{Cmd, Value, from_redis_value_ref};
use rustls::ClientConfig;

use super::connection::{Connection, Failure, REPLY_BYTES, refusal, unexpected};
use super::redirect::Redirect;
use super::tls;
use crate::config::{RemoteConfig, RemoteUrl};
use crate::remote_tier::socket::{Socket, too_slow};
use crate::remote_tier::value;
use crate::tier::{Deadline, MAX_TRANSFERS};

const SLOTS: u16 = 16_384;
const MAX_MAP_BYTES: usize = 8 << 20;
/// A firewall may have forgotten a connection that was idle for longer.
const MAX_IDLE: Duration = Duration::from_secs(200);
/// A probe sends this much there and back, which a link that only trickles does not manage.
const PROBE_BYTES: usize = 16 << 10;

/// A node as the URL or the cluster names it.
#[derive(Clone, PartialEq)]
struct Endpoint {
    host: String,
    port: u16,
    /// What its certificate has to be for.
    name: String,
}

impl Endpoint {
    /// A node that this one has named. Without a host, it is where this one is.
    fn peer(&self, host: &str, port: u16) -> Self {
        let host = if matches!(host, "" | "?") { &self.host } else { host };
        // Nodes mostly announce addresses, and share a certificate for the name in the URL.
        let is_address = |host: &str| host.parse::<IpAddr>().is_ok();
        let name = if is_address(host) && !is_address(&self.name) { &self.name } else { host };
        Self { host: host.into(), port, name: name.into() }
    }
}

/// Where a command is sent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    /// A place in [`Nodes::primaries`].
    primary: usize,
    is_asking: bool,
}

struct Primary {
    endpoint: Endpoint,
    /// A name is resolved only once, and on no caller's thread, as that may take any time.
    address: SocketAddr,
    idle: Mutex<Vec<(Instant, Connection)>>,
}

/// Slots up to `last` that no earlier range has, with their primary and then its replicas.
struct Slots {
    last: u16,
    nodes: Vec<Endpoint>,
}

/// A store whose primaries have all just answered.
pub struct Nodes {
    config: RemoteConfig,
    tls: Option<Arc<ClientConfig>>,
    /// Those of the map, and then those that only a redirect has named, such as a new shard's.
    primaries: RwLock<Vec<Arc<Primary>>>,
    /// In ascending order, each with its place in `primaries`. Empty unless it is a cluster.
    map: Vec<(Slots, usize)>,
}

impl Nodes {
    /// Asks the node in the URL what the store consists of, or else a node that it had before.
    pub fn discover(config: &RemoteConfig, before: Option<&Self>) -> io::Result<Self> {
        let seed = seed(&config.url);
        let tls = config.url.has_tls.then(|| tls::config(config.ca.as_deref())).transpose()?;
        let through = |endpoint: &Endpoint| {
            let primaries = RwLock::default();
            let mut nodes =
                Self { config: config.clone(), tls: tls.clone(), primaries, map: vec![] };
            nodes.fill(endpoint).map(|()| nodes)
        };
        let mut others = Vec::new();
        for node in before.iter().flat_map(|it| &it.map).flat_map(|(slots, _)| &slots.nodes) {
            if *node != seed && !others.contains(&node) {
                others.push(node);
            }
        }
        through(&seed)
            .or_else(|why| others.into_iter().find_map(|node| through(node).ok()).ok_or(why))
            .map_err(io::Error::from)
    }

    /// The way to the primary that has a key's slot.
    pub fn route(&self, key: &str) -> Route {
        // Our keys have no hash tags, and no command has two keys.
        let slot = crc16::State::<crc16::XMODEM>::calculate(key.as_bytes()) % SLOTS;
        let range = self.map.partition_point(|(slots, _)| slots.last < slot);
        Route { primary: self.map.get(range).map_or(0, |(_, primary)| *primary), is_asking: false }
    }

    /// The way that a redirect names, given the way by which it came.
    pub fn follow(
        self: &Arc<Self>,
        from: Route,
        redirect: &Redirect,
        deadline: &Deadline,
    ) -> Result<Route, Failure> {
        let sender = self.primary(from);
        // As in the map, a certificate is for the URL's name where a node announces an address.
        let named = Endpoint { host: sender.endpoint.host.clone(), ..seed(&self.config.url) };
        let mut endpoint = named.peer(&redirect.host, redirect.port);
        if redirect.host == "?" {
            let primaries = self.primaries.read();
            let mut others = primaries.iter().map(|it| &it.endpoint);
            let same_port = others.find(|it| it.port == redirect.port && **it != sender.endpoint);
            endpoint = same_port.cloned().unwrap_or(endpoint);
        }
        let primary = match self.find(&endpoint) {
            Some(primary) => primary,
            None => self.admit_within(endpoint, deadline)?,
        };
        Ok(Route { primary, is_asking: redirect.is_ask })
    }

    /// A connection for a route.
    pub fn take(&self, route: Route, deadline: &Deadline) -> Result<Connection, Failure> {
        let Primary { endpoint, address, idle } = &*self.primary(route);
        let mut idle = iter::from_fn(|| idle.lock().pop());
        let usable = idle.find_map(|(since, mut connection)| {
            (since.elapsed() < MAX_IDLE && connection.socket().is_quiet()).then_some(connection)
        });
        let mut connection = match usable {
            Some(mut connection) => {
                connection.renew(deadline);
                connection
            }
            None => self.log_in(Socket::connect(address, deadline)?, endpoint)?,
        };
        connection.is_asking = route.is_asking;
        Ok(connection)
    }

    /// Takes back a connection on which no reply is due.
    pub fn give_back(&self, route: Route, connection: Connection) {
        let primary = self.primary(route);
        let mut idle = primary.idle.lock();
        if idle.len() <= MAX_TRANSFERS {
            idle.push((Instant::now(), connection));
        }
    }

    /// What an operator should know of the store's settings, as far as it tells them.
    pub fn advice(&self) -> String {
        let config = &self.config;
        let query = |command: &Cmd| {
            let deadline = Deadline::in_background(config.deadline);
            let mut connection =
                self.take(Route { primary: 0, is_asking: false }, &deadline).ok()?;
            connection.send([command]).ok()?;
            connection.replies(1, MAX_MAP_BYTES).ok()?.pop()
        };
        let info = |section| {
            from_redis_value_ref::<redis::InfoDict>(&query(redis::cmd("INFO").arg(section))?).ok()
        };
        let mut advice = String::new();
        if let Some(memory) = info("memory") {
            if memory.get("maxmemory") == Some(0_u64) {
                advice += "; it has no maxmemory, so only expiry bounds it";
            } else if memory.get::<String>("maxmemory_policy").is_some_and(|it| it == "noeviction")
            {
                advice += "; once full it will refuse writes: set maxmemory-policy allkeys-lru";
            }
        }
        let replicas = info("replication").and_then(|it| it.get::<usize>("connected_slaves"));
        if let Some(replicas) = replicas.filter(|count| *count < config.replicas) {
            advice += &format!("; it has {replicas} replicas, fewer than --replicas");
        }
        if !self.map.is_empty() && query(&redis::cmd("ASKING")) != Some(Value::Okay) {
            advice += "; its user lacks +asking, so keys will miss while their slots migrate";
        }
        advice
    }

    fn primary(&self, route: Route) -> Arc<Primary> {
        Arc::clone(&self.primaries.read()[route.primary])
    }

    fn find(&self, endpoint: &Endpoint) -> Option<usize> {
        let is_it = |it: &Endpoint| it.host == endpoint.host && it.port == endpoint.port;
        self.primaries.read().iter().position(|known| is_it(&known.endpoint))
    }

    fn fill(&mut self, seed: &Endpoint) -> Result<(), Failure> {
        let (address, mut connection) = self.reach(seed)?;
        connection.send([&*redis::cmd("CLUSTER").arg("SLOTS")])?;
        // A single node refuses the command.
        let Value::Array(map) = connection.replies(1, MAX_MAP_BYTES)?.remove(0) else {
            return self.admit(seed, (address, connection)).map(drop);
        };
        let map = map.iter().map(|slots| parse_slots(slots, seed)).collect::<Option<Vec<_>>>();
        let mut map = map.ok_or_else(unexpected)?;
        map.sort_by_key(|slots| slots.last);
        for slots in map {
            let endpoint = &slots.nodes[0];
            let primary = match self.find(endpoint) {
                Some(primary) => primary,
                None => self.admit(endpoint, self.reach(endpoint)?)?,
            };
            self.map.push((slots, primary));
        }
        let has_slots = !self.map.is_empty();
        has_slots.then_some(()).ok_or_else(|| io::Error::other("the cluster has no slots").into())
    }

    fn reach(&self, endpoint: &Endpoint) -> Result<(SocketAddr, Connection), Failure> {
        let timeout = self.config.deadline;
        let mut failure = io::Error::other("its name has no address");
        for address in (endpoint.host.as_str(), endpoint.port).to_socket_addrs()? {
            // Logging in takes several round trips.
            match Socket::connect(&address, &Deadline::new(2 * timeout, f64::INFINITY)) {
                Ok(socket) => return Ok((address, self.log_in(socket, endpoint)?)),
                Err(error) => failure = error,
            }
        }
        Err(failure.into())
    }

    fn log_in(&self, socket: Socket, endpoint: &Endpoint) -> Result<Connection, Failure> {
        let tls = self.tls.as_ref().map(|tls| (tls, &*endpoint.name));
        Connection::open(socket, &self.config.url, tls)
    }

    /// Adds a primary, if it is quick and lets us read. Returns its place.
    fn admit(
        &self,
        endpoint: &Endpoint,
        (address, mut connection): (SocketAddr, Connection),
    ) -> Result<usize, Failure> {
        connection.renew(&Deadline::new(self.config.deadline, f64::INFINITY));
        connection.send([
            &*redis::cmd("PING").arg(&[b'.'; PROBE_BYTES][..]),
            redis::cmd("GETRANGE").arg(value::KEY_START).arg(0).arg(0),
        ])?;
        let read = connection.replies(2, PROBE_BYTES + 2 * REPLY_BYTES)?.remove(1);
        // Where the probe's own slot is, and whether any node serves it, does not matter.
        if let Some(why) = refusal(&read)
            && Redirect::of(&read).is_none()
            && !why.starts_with("CLUSTERDOWN")
        {
            return Err(io::Error::other(why).into());
        }
        let idle = Mutex::new(vec![(Instant::now(), connection)]);
        let mut primaries = self.primaries.write();
        primaries.push(Arc::new(Primary { endpoint: endpoint.clone(), address, idle }));
        Ok(primaries.len() - 1)
    }

    /// The same for a caller with a deadline. Another thread does it, as it may resolve a name.
    fn admit_within(
        self: &Arc<Self>,
        endpoint: Endpoint,
        deadline: &Deadline,
    ) -> Result<usize, Failure> {
        let left = deadline.transfer().time_left().ok_or_else(too_slow)?;
        let outcome = Arc::new((Mutex::new(None), Condvar::new()));
        let shared = Arc::clone(&outcome);
        let nodes = Arc::clone(self);
        kvkeep_os::spawn("kvkeep-probe", move || {
            let admitted = nodes.reach(&endpoint).and_then(|it| nodes.admit(&endpoint, it));
            let (result, done) = &*shared;
            *result.lock() = Some(admitted);
            done.notify_one();
        })?;
        let (result, done) = &*outcome;
        let mut result = result.lock();
        done.wait_while_for(&mut result, |result| result.is_none(), left);
        result.take().ok_or_else(too_slow)?
    }
}

impl fmt::Display for Nodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let url = &self.config.url;
        match self.map.iter().map(|(_, primary)| primary + 1).max() {
            None => write!(f, "{url} is a single node"),
            Some(shards) => write!(f, "{url} is a cluster of {shards} shards"),
        }
    }
}

fn seed(url: &RemoteUrl) -> Endpoint {
    Endpoint { host: url.host.clone(), port: url.port, name: url.host.clone() }
}

/// Reads an entry of `CLUSTER SLOTS`.
fn parse_slots(slots: &Value, seed: &Endpoint) -> Option<Slots> {
    let [_, last, nodes @ ..] = slots.as_sequence()? else { return None };
    let nodes = nodes.iter().map(|node| parse_node(node, seed)).collect::<Option<Vec<_>>>()?;
    (!nodes.is_empty()).then_some(Slots { last: from_redis_value_ref(last).ok()?, nodes })
}

fn parse_node(node: &Value, seed: &Endpoint) -> Option<Endpoint> {
    let [host, port, rest @ ..] = node.as_sequence()? else { return None };
    let mut host = from_redis_value_ref::<String>(host).unwrap_or_default();
    // A node that should announce a name and has none gives its address among its further facts.
    if host == "?"
        && let [_id, facts, ..] = rest
        && let Ok(mut facts) = from_redis_value_ref::<HashMap<String, String>>(facts)
    {
        host = facts.remove("ip").unwrap_or_default();
    }
    Some(seed.peer(&host, from_redis_value_ref(port).ok()?))
}
