//! The nodes of a store, which key belongs to which, and their idle connections.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use parking_lot::Mutex;
use redis::{Value, from_redis_value_ref};
use rustls::ClientConfig;

use super::connection::{Connection, Failure, REPLY_BYTES, refusal, unexpected};
use super::socket::Socket;
use super::{tls, value};
use crate::config::{RemoteConfig, RemoteUrl};
use crate::tier::{MAX_TRANSFERS, Patience};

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

struct Primary {
    endpoint: Endpoint,
    /// Names are resolved only when a store is discovered, as that may take any time.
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
    url: RemoteUrl,
    tls: Option<Arc<ClientConfig>>,
    primaries: Vec<Primary>,
    /// In ascending order, each with its place in `primaries`. Empty unless it is a cluster.
    map: Vec<(Slots, usize)>,
}

impl Nodes {
    /// Asks the node in the URL what the store consists of, or else a node that it had before.
    pub fn discover(config: &RemoteConfig, before: Option<&Self>) -> io::Result<Self> {
        let RemoteUrl { host, port, has_tls, .. } = &config.url;
        let seed = Endpoint { host: host.clone(), port: *port, name: host.clone() };
        let tls = has_tls.then(|| tls::config(config.ca.as_deref())).transpose()?;
        let through = |endpoint: &Endpoint| {
            let (url, tls, primaries, map) = (config.url.clone(), tls.clone(), vec![], vec![]);
            let mut nodes = Self { url, tls, primaries, map };
            nodes.fill(endpoint, config.deadline).map(|()| nodes)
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

    /// The number of the primary that has a key.
    pub fn route(&self, key: &str) -> usize {
        // Our keys have no hash tags.
        let slot = crc16::State::<crc16::XMODEM>::calculate(key.as_bytes()) % SLOTS;
        let range = self.map.partition_point(|(slots, _)| slots.last < slot);
        self.map.get(range).map_or(0, |(_, primary)| *primary)
    }

    /// A connection to a primary.
    pub fn take(&self, primary: usize, patience: &Patience) -> Result<Connection, Failure> {
        let Primary { endpoint, address, idle } = &self.primaries[primary];
        let next = || idle.lock().pop();
        while let Some((since, mut connection)) = next() {
            if since.elapsed() < MAX_IDLE && connection.socket().is_quiet() {
                connection.renew(patience);
                return Ok(connection);
            }
        }
        self.log_in(Socket::connect(address, patience)?, endpoint)
    }

    /// Takes back a connection on which no reply is due.
    pub fn give_back(&self, primary: usize, connection: Connection) {
        let mut idle = self.primaries[primary].idle.lock();
        if idle.len() <= MAX_TRANSFERS {
            idle.push((Instant::now(), connection));
        }
    }

    /// What an operator should know of the store's settings, as far as it tells them.
    pub fn advice(&self, config: &RemoteConfig) -> String {
        let info = |section| {
            let mut connection = self.take(0, &Patience::in_background(config.deadline)).ok()?;
            connection.send(&[&redis::cmd("INFO").arg(section).get_packed_command()]).ok()?;
            let reply = connection.replies(1, MAX_MAP_BYTES).ok()?;
            from_redis_value_ref::<redis::InfoDict>(&reply[0]).ok()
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
        advice
    }

    fn fill(&mut self, seed: &Endpoint, deadline: Duration) -> Result<(), Failure> {
        let (address, mut connection) = self.reach(seed, deadline)?;
        connection.send(&[&redis::cmd("CLUSTER").arg("SLOTS").get_packed_command()])?;
        // A single node refuses the command.
        let Value::Array(map) = connection.replies(1, MAX_MAP_BYTES)?.remove(0) else {
            return self.admit(seed, (address, connection), deadline);
        };
        let map = map.iter().map(|slots| parse_slots(slots, seed)).collect::<Option<Vec<_>>>();
        let mut map = map.ok_or_else(unexpected)?;
        map.sort_by_key(|slots| slots.last);
        for slots in map {
            let endpoint = &slots.nodes[0];
            let known = self.primaries.iter().position(|known| known.endpoint == *endpoint);
            if known.is_none() {
                self.admit(endpoint, self.reach(endpoint, deadline)?, deadline)?;
            }
            self.map.push((slots, known.unwrap_or(self.primaries.len() - 1)));
        }
        let has_slots = !self.map.is_empty();
        has_slots.then_some(()).ok_or_else(|| io::Error::other("the cluster has no slots").into())
    }

    fn reach(
        &self,
        endpoint: &Endpoint,
        deadline: Duration,
    ) -> Result<(SocketAddr, Connection), Failure> {
        let mut failure = io::Error::other("its name has no address");
        for address in (endpoint.host.as_str(), endpoint.port).to_socket_addrs()? {
            // Logging in takes several round trips.
            match Socket::connect(&address, &Patience::new(2 * deadline, f64::INFINITY)) {
                Ok(socket) => return Ok((address, self.log_in(socket, endpoint)?)),
                Err(error) => failure = error,
            }
        }
        Err(failure.into())
    }

    fn log_in(&self, socket: Socket, endpoint: &Endpoint) -> Result<Connection, Failure> {
        Connection::open(socket, &self.url, self.tls.as_ref().map(|tls| (tls, &*endpoint.name)))
    }

    /// Adds a primary, if it is quick and lets us read.
    fn admit(
        &mut self,
        endpoint: &Endpoint,
        (address, mut connection): (SocketAddr, Connection),
        deadline: Duration,
    ) -> Result<(), Failure> {
        let mut probe = redis::pipe();
        probe.cmd("PING").arg(&[b'.'; PROBE_BYTES][..]);
        probe.cmd("GETRANGE").arg(value::KEY_START).arg(0).arg(0);
        connection.renew(&Patience::new(deadline, f64::INFINITY));
        connection.send(&[&probe.get_packed_pipeline()])?;
        match connection.replies(2, PROBE_BYTES + 2 * REPLY_BYTES).map(|it| refusal(&it[1])) {
            // It is the last reply that says so, which leaves the connection in order.
            Ok(None) | Err(Failure::Moved(_)) => {}
            Ok(Some(why)) => return Err(io::Error::other(why).into()),
            Err(broken) => return Err(broken),
        }
        let idle = Mutex::new(vec![(Instant::now(), connection)]);
        self.primaries.push(Primary { endpoint: endpoint.clone(), address, idle });
        Ok(())
    }
}

impl fmt::Display for Nodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.map.is_empty() {
            true => write!(f, "{} is a single node", self.url),
            false => write!(f, "{} is a cluster of {} shards", self.url, self.primaries.len()),
        }
    }
}

/// Reads an entry of `CLUSTER SLOTS`.
fn parse_slots(slots: &Value, seed: &Endpoint) -> Option<Slots> {
    let [_, last, nodes @ ..] = slots.as_sequence()? else { return None };
    let nodes = nodes.iter().map(|node| parse_node(node, seed)).collect::<Option<Vec<_>>>()?;
    (!nodes.is_empty()).then_some(Slots { last: from_redis_value_ref(last).ok()?, nodes })
}

fn parse_node(node: &Value, seed: &Endpoint) -> Option<Endpoint> {
    let [host, port, ..] = node.as_sequence()? else { return None };
    // A node that does not know its address is where it was asked.
    let host =
        from_redis_value_ref::<String>(host).ok().filter(|host| !matches!(&**host, "" | "?"));
    let host = host.unwrap_or_else(|| seed.host.clone());
    // Nodes mostly announce addresses, and share a certificate for the name in the URL.
    let is_address = |host: &str| host.parse::<IpAddr>().is_ok();
    let name = if is_address(&host) && !is_address(&seed.name) { &seed.name } else { &host };
    Some(Endpoint { name: name.clone(), host, port: from_redis_value_ref(port).ok()? })
}
