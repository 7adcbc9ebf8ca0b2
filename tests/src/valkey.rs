//! A real valkey-server on loopback, alone or in a cluster.

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use redis::FromRedisValue;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{dependency, wait_until};

/// A running node. Dropping it kills it.
///
/// Each has a loopback address of its own, so nobody else takes its port while it is down.
pub struct Valkey {
    child: Child,
    address: SocketAddr,
    arguments: Vec<OsString>,
    files: TempDir,
}

/// Free ports on an address that no other node has.
pub(crate) fn free_ports<const N: usize>() -> [SocketAddr; N] {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let process = process::id() % 0xfe00 + 0x100;
    let count = NEXT.fetch_add(1, Ordering::Relaxed);
    let ip = Ipv4Addr::from(127 << 24 | process << 8 | (count % 254 + 1));
    [(); N].map(|()| TcpListener::bind((ip, 0)).unwrap()).map(|it| it.local_addr().unwrap())
}

pub(crate) fn sort_by_position(mut keys: Vec<String>) -> Vec<String> {
    keys.sort_by_key(|key| key.split(['-', '.']).nth(1).unwrap().parse::<usize>().unwrap());
    keys
}

impl Valkey {
    /// Starts one with these further arguments.
    pub fn start(arguments: &str) -> Self {
        Self::start_at(free_ports::<1>()[0], tempfile::tempdir().unwrap(), arguments)
    }

    /// Starts one that also speaks TLS, at the address that is returned, with a certificate for that
    /// and for `localhost` from the authority in [`Self::ca`].
    pub fn with_tls(arguments: &str) -> (Self, SocketAddr) {
        let [plain, tls] = free_ports();
        let files = tempfile::tempdir().unwrap();
        let new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        let names = format!("subjectAltName=IP:{},DNS:localhost", tls.ip());
        for arguments in [
            "-subj /CN=authority -keyout ca.key -out ca.pem".into(),
            format!(
                "-subj /CN=node -keyout node.key -out node.pem -CA ca.pem -CAkey ca.key \
                 -addext basicConstraints=CA:FALSE -addext {names}"
            ),
        ] {
            let mut openssl = Command::new(dependency("valkey/bin/openssl"));
            openssl.current_dir(&files).args(new.split(' ')).args(arguments.split_whitespace());
            let output = openssl.output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        let arguments = format!(
            "--tls-port {} --tls-cert-file node.pem --tls-key-file node.key \
             --tls-ca-cert-file ca.pem --tls-auth-clients no {arguments}",
            tls.port()
        );
        (Self::start_at(plain, files, &arguments), tls)
    }

    /// A cluster: three primaries, and then, if asked for, a replica of each.
    pub fn cluster(has_replicas: bool) -> Vec<Self> {
        let nodes = Vec::from_iter((0..if has_replicas { 6 } else { 3 }).map(|_| Self::node()));
        for (index, node) in nodes.iter().enumerate() {
            node.ask::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
            if let Some(slots) = ["0 5000", "5001 11000", "11001 16383"].get(index) {
                node.ask::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
            }
        }
        for node in &nodes[1..] {
            nodes[0].meet(node);
        }
        for (replica, primary) in nodes.iter().skip(3).zip(&nodes) {
            let command = format!("CLUSTER REPLICATE {}", primary.id());
            wait_until("meet its primary", || replica.try_ask::<()>(&command).is_ok());
            replica.wait_for("INFO replication", "master_link_status:up");
        }
        for node in &nodes {
            node.wait_for("CLUSTER INFO", "cluster_state:ok");
            wait_until("know all replicas", || {
                let slots = node.ask::<Vec<Vec<redis::Value>>>("CLUSTER SLOTS");
                slots.iter().map(|entry| entry.len() - 2).sum::<usize>() == nodes.len()
            });
        }
        nodes
    }

    /// Adds a primary without slots to a cluster.
    pub fn join(cluster: &[Self]) -> Self {
        let new = Self::node();
        for node in cluster {
            node.meet(&new);
            node.wait_for("CLUSTER NODES", &new.id());
            new.wait_for("CLUSTER NODES", &node.id());
        }
        new.wait_for("CLUSTER INFO", "cluster_state:ok");
        new
    }

    /// Its name in its cluster.
    pub fn id(&self) -> String {
        self.ask("CLUSTER MYID")
    }

    fn node() -> Self {
        let [address, bus] = free_ports();
        // Only a test's own command makes it fail over, however loaded the machine is.
        let arguments = format!(
            "--cluster-enabled yes --cluster-node-timeout 600000 --cluster-port {} \
             --cluster-announce-ip {} --cluster-ping-interval 100",
            bus.port(),
            bus.ip()
        );
        Self::start_at(address, tempfile::tempdir().unwrap(), &arguments)
    }

    fn meet(&self, other: &Self) {
        let (_, bus) = other.ask::<(String, u16)>("CONFIG GET cluster-port");
        let address = other.address;
        self.ask::<()>(&format!("CLUSTER MEET {} {} {bus}", address.ip(), address.port()));
    }

    fn start_at(address: SocketAddr, files: TempDir, arguments: &str) -> Self {
        let ip = address.ip();
        let port = address.port();
        let all = format!(
            "--bind {ip} --bind-source-addr {ip} --port {port} --protected-mode no \
             --repl-diskless-sync-delay 0 {arguments}"
        );
        let words = all.split_whitespace().chain(["--save", ""]);
        let arguments = Vec::from_iter(words.map(OsString::from));
        Self { child: spawn(files.path(), &arguments), address, arguments, files }
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The same, as a URL.
    pub fn url(&self) -> String {
        format!("redis://{}", self.address)
    }

    /// The certificate of the authority behind its TLS.
    pub fn ca(&self) -> PathBuf {
        self.files.path().join("ca.pem")
    }

    /// A connection without a password.
    pub fn connect(&self) -> redis::Connection {
        redis::Client::open(self.url()).unwrap().get_connection().unwrap()
    }

    /// The reply to a command.
    #[track_caller]
    pub fn ask<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_ask(command).unwrap()
    }

    fn try_ask<T: FromRedisValue>(&self, command: &str) -> redis::RedisResult<T> {
        redis::Cmd::new().arg(Vec::from_iter(command.split(' '))).query(&mut self.connect())
    }

    /// Waits until a command's reply holds a text.
    pub fn wait_for(&self, command: &str, text: &str) {
        wait_until(&format!("say {text}"), || self.ask::<String>(command).contains(text));
    }

    /// Its keys that end in an extension, by their position.
    pub fn keys(&self, extension: &str) -> Vec<String> {
        sort_by_position(self.ask(&format!("KEYS *.{extension}")))
    }

    /// A number from `INFO`, such as `total_net_output_bytes`.
    pub fn figure(&self, name: &str) -> u64 {
        self.ask::<redis::InfoDict>("INFO").get(name).unwrap()
    }

    /// Sends it a signal, such as one that freezes it.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Ends it at once.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Starts it again, empty.
    pub fn restart(&mut self) {
        self.kill();
        self.child = spawn(self.files.path(), &self.arguments);
    }
}

impl Drop for Valkey {
    fn drop(&mut self) {
        self.kill();
    }
}

fn spawn(dir: &Path, arguments: &[OsString]) -> Child {
    let path = dir.join("log");
    let mut server = Command::new(dependency("valkey/bin/valkey-server"));
    let log = File::create(&path).unwrap();
    server.current_dir(dir).args(arguments).stdin(Stdio::null());
    let mut child = server.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
    wait_until("start", || {
        let log = fs::read_to_string(&path).unwrap();
        assert!(child.try_wait().unwrap().is_none(), "valkey-server has ended:\n{log}");
        log.contains("Ready to accept connections")
    });
    child
}
