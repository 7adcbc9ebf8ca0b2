//! ggml's back ends that have memory of their own and need no GPU.

use std::ffi::OsString;
use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Command, Stdio};

use crate::{Launch, dependency, wait_until};

/// The variables under which ggml finds Mesa's Vulkan driver for the CPU, and takes it for a GPU.
pub fn vulkan_variables() -> [(&'static str, OsString); 4] {
    [
        ("LD_LIBRARY_PATH", dependency("vulkan/lib").into()),
        ("VK_DRIVER_FILES", dependency("vulkan/share/vulkan/icd.d/lvp_icd.x86_64.json").into()),
        ("GGML_VK_VISIBLE_DEVICES", "0".into()),
        // It compiles shaders for seconds otherwise.
        ("MESA_SHADER_CACHE_DIR", crate::target_dir().join("test-shaders").into()),
    ]
}

/// A `ggml-rpc-server` on loopback, for one client at a time. Dropping it kills it.
pub struct RpcServer {
    child: Child,
    port: u16,
}

impl RpcServer {
    /// Starts one.
    pub fn start() -> Self {
        loop {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            let port = listener.local_addr().unwrap().port();
            drop(listener);
            let mut command = Command::new(dependency("llama/bin/ggml-rpc-server"));
            command.args(["-H", "127.0.0.1", "-t", "1", "-d", "CPU", "-p", &port.to_string()]);
            let child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            let mut server = Self { child, port };
            // Another test may have taken the port. This server ends then.
            wait_until("listen", || server.has_socket() || server.has_exited());
            if !server.has_exited() {
                return server;
            }
        }
    }

    /// A launch with all its layers there.
    pub fn serving(&self, launch: Launch) -> Launch {
        launch.args(&format!("--rpc 127.0.0.1:{} -ngl 99", self.port))
    }

    /// Whether it listens on its port.
    fn has_socket(&self) -> bool {
        let files = fs::read_dir(format!("/proc/{}/fd", self.child.id())).into_iter().flatten();
        let own = Vec::from_iter(files.filter_map(|file| fs::read_link(file.ok()?.path()).ok()));
        fs::read_to_string("/proc/net/tcp").unwrap().lines().any(|line| {
            let fields = Vec::from_iter(line.split_whitespace());
            fields[1].ends_with(&format!(":{:04X}", self.port))
                && fields[3] == "0A"
                && own.contains(&format!("socket:[{}]", fields[9]).into())
        })
    }

    fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }
}

impl Drop for RpcServer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
