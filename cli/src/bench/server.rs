//! A llama-server on loopback that never outlives its owner.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::{Pid, Signal, kill_process_group};

use super::client::Client;
use super::interrupt::Interrupt;
use crate::os;

/// Long enough to write out a large cache.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(120);
/// How much of the log an error shows.
const TAIL_LINES: usize = 12;

/// A running server. Dropping it kills it.
pub struct Server {
    child: Child,
    client: Client,
    log_path: PathBuf,
}

impl Server {
    /// Starts `command` on a free port, and waits until it has loaded its model.
    ///
    /// The server dies with the calling thread.
    pub fn start(mut command: Command, log_path: PathBuf, interrupt: &Interrupt) -> Result<Self> {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .and_then(|listener| listener.local_addr())
            .context("cannot find a free port on loopback")?;
        let log = File::create(&log_path)
            .with_context(|| format!("cannot create {}", log_path.display()))?;
        command
            .args(["--host", &address.ip().to_string(), "--port", &address.port().to_string()])
            .env_remove("LLAMA_API_KEY")
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            // A group of its own, so that signals reach the children of a wrapper script too.
            .process_group(0);
        os::die_with_parent(&mut command);
        let child = command
            .spawn()
            .with_context(|| format!("cannot run {}", command.get_program().display()))?;

        let mut server = Self { child, client: Client::new(address), log_path };
        let loading = interrupt.wait_until(|| match server.child.try_wait()? {
            Some(status) => bail!("llama-server failed to start ({status})"),
            None => Ok(server.client.is_ready()),
        });
        loading.map_err(|error| server.explain(error))?;
        Ok(server)
    }

    /// A client of this server.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// All that the server has written to stdout and stderr so far.
    pub fn log(&self) -> Result<String> {
        let bytes = fs::read(&self.log_path)
            .with_context(|| format!("cannot read {}", self.log_path.display()))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Adds the end of the log to an error, because the cause is usually there.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let log = self.log().unwrap_or_default();
        let lines: Vec<&str> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n    ");
        anyhow!("{error:#}\n  The server's log ends with:\n    {tail}")
    }

    /// Shuts the server down cleanly, which makes libkvkeep publish its blocks and counters.
    pub fn stop(&mut self, interrupt: &Interrupt) -> Result<()> {
        self.signal(Signal::TERM);
        let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
        let stopping = interrupt.wait_until(|| {
            let Some(status) = self.child.try_wait()? else {
                ensure!(Instant::now() < deadline, "llama-server does not shut down");
                return Ok(false);
            };
            ensure!(status.success(), "llama-server did not shut down cleanly ({status})");
            Ok(true)
        });
        stopping.map_err(|error| self.explain(error))
    }

    fn signal(&mut self, signal: Signal) {
        // Once the child is reaped, its id may be someone else's.
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process_group(Pid::from_child(&self.child), signal);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.child.wait();
    }
}
