//! A real Mooncake Store on loopback: its master, and processes that hold its values.

use std::ffi::OsString;
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::Once;
use std::{env, fs, iter};

use rustix::process::{Pid, Signal, kill_process};

use crate::valkey::{free_ports, sort_by_position};
use crate::{dependency, wait_until};

/// A running store. Dropping it kills its processes.
pub struct Mooncake {
    master: Process,
    holders: Vec<Process>,
    address: SocketAddr,
    metrics: SocketAddr,
    arguments: String,
}

struct Process(Child);

impl Mooncake {
    /// Starts a master, and a process that gives it 256 MiB.
    pub fn start() -> Self {
        Self::master("").with_holder(256 << 20)
    }

    /// Starts only a master, with these further arguments.
    pub fn master(arguments: &str) -> Self {
        let [address, metrics] = free_ports();
        let arguments = format!(
            "--rpc_address={ip} --rpc_port={} --metrics_host={ip} --metrics_port={} {arguments}",
            address.port(),
            metrics.port(),
            ip = address.ip()
        );
        let master = Process::start("mooncake_master", &arguments, address);
        Self { master, holders: Vec::new(), address, metrics, arguments }
    }

    /// Starts a master that is a metadata server too, at the URL that is returned.
    pub fn with_metadata_server() -> (Self, String) {
        let [address] = free_ports();
        let master = Self::master(&format!(
            "--enable_http_metadata_server --http_metadata_server_host={} \
             --http_metadata_server_port={}",
            address.ip(),
            address.port()
        ));
        wait_until("start", || TcpStream::connect(address).is_ok());
        (master, format!("http://{address}/metadata"))
    }

    /// With one more process that gives it memory.
    pub fn with_holder(mut self, bytes: usize) -> Self {
        let [address] = free_ports();
        let arguments = format!(
            "--host={} --port={} --master_server_address={} --metadata_server=P2PHANDSHAKE \
             --global_segment_size={bytes}",
            address.ip(),
            address.port(),
            self.address
        );
        self.holders.push(Process::start("mooncake_client", &arguments, address));
        self
    }

    /// A `PATH` whose `python3` has Mooncake.
    pub fn path() -> OsString {
        let inherited = env::var_os("PATH").unwrap();
        env::join_paths(iter::once(dependency("mooncake/bin")).chain(env::split_paths(&inherited)))
            .unwrap()
    }

    /// Gives this process that `PATH`, so that it can be a host itself.
    pub fn put_on_path() {
        static ONCE: Once = Once::new();
        // SAFETY: glibc replaces an existing variable by one pointer, and never frees the old text.
        ONCE.call_once(|| unsafe { env::set_var("PATH", Self::path()) });
    }

    /// Its master, as a URL.
    pub fn url(&self) -> String {
        format!("mooncake://{}", self.address)
    }

    /// A command that runs Python code, in which `store` is a client of Mooncake's own.
    pub fn client(&self, code: &str) -> Command {
        let code = format!(
            "import os, mooncake.store\n\
             store = mooncake.store.MooncakeDistributedStore()\n\
             assert store.setup('127.0.0.1', 'P2PHANDSHAKE', 0, 64 << 20, 'tcp', '', '{}') == 0\n\
             {code}\n\
             os._exit(0)",
            self.address
        );
        let mut python = Command::new(dependency("mooncake/bin/python3"));
        python.args(["-u", "-c", &code]);
        python
    }

    /// Runs such code, which has to succeed.
    #[track_caller]
    pub fn run(&self, code: &str) {
        let output = self.client(code).output().unwrap();
        assert!(output.status.success(), "{code}: {}", String::from_utf8_lossy(&output.stderr));
    }

    /// Its keys that end in an extension, by their position.
    pub fn keys(&self, extension: &str) -> Vec<String> {
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        let page = agent.get(format!("http://{}/get_all_keys", self.metrics)).call().unwrap();
        let page = page.into_body().read_to_string().unwrap();
        let keys = page.lines().filter(|key| key.ends_with(&format!(".{extension}")));
        sort_by_position(keys.map(String::from).collect())
    }

    /// The running bridges that hosts have started for it.
    pub fn bridges(&self) -> Vec<Pid> {
        let ip = self.address.ip();
        let port = self.address.port();
        let marks =
            [format!("KVKEEP_BRIDGE_MASTER={ip}\0"), format!("KVKEEP_BRIDGE_PORT={port}\0")];
        let bridge = |entry: fs::DirEntry| {
            let variables = fs::read(entry.path().join("environ")).ok()?;
            let variables = String::from_utf8_lossy(&variables);
            marks.iter().all(|mark| variables.contains(mark)).then_some(())?;
            Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)
        };
        fs::read_dir("/proc").unwrap().flatten().filter_map(bridge).collect()
    }

    /// Sends a signal to those bridges, of which there has to be one.
    pub fn signal_bridges(&self, signal: Signal) {
        let bridges = self.bridges();
        assert!(!bridges.is_empty());
        for bridge in bridges {
            kill_process(bridge, signal).unwrap();
        }
    }

    /// Sends a signal to its master.
    pub fn signal_master(&self, signal: Signal) {
        self.master.signal(signal);
    }

    /// Sends a signal to the processes that give it memory.
    pub fn signal_holders(&self, signal: Signal) {
        for holder in &self.holders {
            holder.signal(signal);
        }
    }

    /// Ends its master at once.
    pub fn kill(&mut self) {
        self.master.kill();
    }

    /// Starts its master again, which then knows no value.
    pub fn restart(&mut self) {
        self.kill();
        self.master = Process::start("mooncake_master", &self.arguments, self.address);
    }
}

impl Process {
    /// Starts one of the wheel's programs, and waits until it listens.
    fn start(name: &str, arguments: &str, address: SocketAddr) -> Self {
        let mut command = Command::new(dependency("mooncake/bin").join(name));
        command.args(arguments.split_whitespace());
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut process = Self(command.spawn().unwrap());
        wait_until("start", || {
            assert!(process.0.try_wait().unwrap().is_none(), "{command:?} has ended");
            TcpStream::connect(address).is_ok()
        });
        process
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
