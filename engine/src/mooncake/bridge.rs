//! The process that runs `bridge.py`, which describes how it is spoken to.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use kvkeep_os::Uninherited;

use crate::config::RemoteConfig;
use crate::remote_tier::socket::too_slow;

/// It imports nothing from the working folder, and keeps the script out of `ps`.
const STARTER: &str = "import sys; sys.path[:] = filter(None, sys.path); import os; \
    sys.path[:] = [it for it in sys.path if os.path.abspath(it) != os.getcwd()]; \
    exec(os.environ['KVKEEP_BRIDGE_SCRIPT'])";
/// Python may have to come from a slow disk.
const LOADING_TIME: Duration = Duration::from_secs(60);
/// Joining the store may take this long, beside one deadline and the time for the memory.
const JOINING_TIME: Duration = Duration::from_secs(3);
/// In bytes a second. For RDMA, all memory that is given is pinned first.
const PINNING_SPEED: u64 = 200 << 20;
const LEAVING_TIME: Duration = Duration::from_secs(1);
const MAX_REPORT_BYTES: u64 = 1000;

/// The socket on which a bridge takes channels. It has no name, so nobody else can connect.
pub type Control = Arc<Uninherited<UnixStream>>;

/// A running bridge. It must stay on the thread that has started it, whose end it takes for the
/// host's. Dropping it ends it.
pub struct Bridge {
    child: Child,
    pub control: Control,
}

impl Bridge {
    /// Starts one, and waits until it has loaded Mooncake.
    pub fn start(config: &RemoteConfig) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let control = Arc::new(Uninherited::new(ours));
        let settings = [
            ("SCRIPT", include_str!("bridge.py")),
            ("MASTER", &config.url.host),
            ("PORT", &config.url.port.to_string()),
            ("REPLICAS", &config.replicas.to_string()),
            ("MEMORY", &config.mooncake_memory.to_string()),
            ("PROTOCOL", &config.mooncake_protocol),
            ("DEVICES", &config.mooncake_devices),
            ("METADATA", &config.mooncake_metadata),
            ("HOST", &config.mooncake_host),
        ];
        let child = Command::new("python3")
            .args(["-c", STARTER, "kvkeep-mooncake-bridge"])
            .envs(settings.map(|(name, value)| (format!("KVKEEP_BRIDGE_{name}"), value)))
            .env_remove("LD_PRELOAD")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Ctrl-C must not end it before the host has sent its last rows.
            .process_group(0)
            .spawn()
            .map_err(|why| io::Error::other(format!("cannot run python3: {why}")))?;
        let bridge = Self { child, control };
        bridge.await_report(LOADING_TIME).map(|()| bridge)
    }

    /// Waits until it has joined the store.
    pub fn joined(self, config: &RemoteConfig) -> io::Result<Self> {
        let pinning = Duration::from_secs(config.mooncake_memory / PINNING_SPEED);
        self.await_report(JOINING_TIME + config.deadline + pinning).map(|()| self)
    }

    fn await_report(&self, limit: Duration) -> io::Result<()> {
        let socket: &UnixStream = &self.control;
        socket.set_read_timeout(Some(limit))?;
        let mut line = String::new();
        // A larger buffer would swallow the next report.
        match BufReader::with_capacity(1, socket.take(MAX_REPORT_BYTES)).read_line(&mut line) {
            Ok(_) if line == "\n" => Ok(()),
            Ok(0) => Err(io::Error::other("python3 has ended without starting the bridge")),
            Ok(_) => Err(io::Error::other(line.trim_end())),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(too_slow()),
            Err(error) => Err(error),
        }
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        _ = self.control.shutdown(Shutdown::Both);
        let began = Instant::now();
        // An error means that the host has reaped it, and its id may be another's by now.
        while let Ok(None) = self.child.try_wait() {
            if began.elapsed() > LEAVING_TIME {
                _ = self.child.kill();
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}
