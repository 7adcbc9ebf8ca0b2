//! The machine that the benchmark runs on.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fmt, fs, thread};

use kvkeep_cli_common::units::Count;
use serde::Serialize;

use crate::serve::text;

#[derive(Serialize)]
pub struct Machine {
    cpu: String,
    /// Those that this process may use.
    cores: usize,
    memory_bytes: Option<u64>,
    /// The GPUs of a comparison's servers.
    devices: Vec<String>,
}

impl Machine {
    pub fn this() -> Self {
        let memory = field("/proc/meminfo", "MemTotal");
        let kibibytes = memory.and_then(|it| it.trim_end_matches(" kB").parse::<u64>().ok());
        Self {
            cpu: field("/proc/cpuinfo", "model name").unwrap_or(env::consts::ARCH.into()),
            cores: thread::available_parallelism().map_or(1, usize::from),
            memory_bytes: kibibytes.map(|it| it << 10),
            devices: Vec::new(),
        }
    }

    /// Adds the devices that a llama-server lists, such as `CUDA0: NVIDIA H100 (81559 MiB)`.
    pub fn add_devices(&mut self, llama_server: &Path) {
        let listing =
            Command::new(llama_server).arg("--list-devices").stdin(Stdio::null()).output();
        let listing = listing.map(|output| output.stdout).unwrap_or_default();
        self.devices = devices(&String::from_utf8_lossy(&listing));
    }
}

fn field(path: &str, name: &str) -> Option<String> {
    let content = fs::read_to_string(path).ok()?;
    let (_, value) = content.lines().find(|line| line.starts_with(name))?.split_once(':')?;
    Some(text::excerpt(value, 100))
}

fn devices(listing: &str) -> Vec<String> {
    let lines = listing.lines().filter_map(|line| line.strip_suffix(" free)")?.rsplit_once(','));
    lines.map(|(device, _)| format!("{})", text::excerpt(device, 100))).collect()
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.cpu, Count(self.cores as u64, "core"))?;
        if let Some(bytes) = self.memory_bytes {
            write!(f, ", {:.0} GiB", bytes as f64 / f64::from(1 << 30))?;
        }
        self.devices.iter().try_for_each(|device| write!(f, ", {device}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_named_with_its_size() {
        let listing = "Available devices:\n  CUDA0: NVIDIA H100 (81559 MiB, 80000 MiB free)\n";
        assert_eq!(devices(listing), ["CUDA0: NVIDIA H100 (81559 MiB)"]);
        assert!(devices("Available devices:\n  (none)\n").is_empty());
    }
}
