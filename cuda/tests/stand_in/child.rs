//! Runs a test's body in a process of its own, since a process picks its driver only once.

use std::ffi::OsStr;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::{env, fs, thread};

use tempfile::TempDir;

const IS_CHILD: &str = "STAND_IN_CHILD";
const FINISHED: &str = "the body has finished";

const KERNELS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/kernels");

/// This test again, under the stand-in driver.
pub struct Child {
    command: Command,
    folder: TempDir,
}

/// How a child ended, and what it wrote to stderr.
#[derive(Debug)]
pub struct Outcome {
    status: ExitStatus,
    pub stderr: String,
}

impl Child {
    pub fn new() -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
        command.env(IS_CHILD, "1").env("LD_LIBRARY_PATH", kvkeep_stand_in::driver_dir());
        let folder = tempfile::tempdir().unwrap();
        // Some children crash on purpose, and any core file should go with the folder.
        command.current_dir(&folder);
        Self { command, folder }
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Gives it one family's kernels with AddressSanitizer, after `edit` has had each file's name
    /// and text.
    pub fn sanitized(mut self, family: &str, edit: impl Fn(&str, String) -> String) -> Self {
        if is_child() {
            return self;
        }
        let library = self.folder().join("kernels.so");
        for file in fs::read_dir(KERNELS).unwrap().map(|file| file.unwrap()) {
            let name = file.file_name().into_string().unwrap();
            if name.ends_with(".cu") || name.ends_with(".cuh") {
                let source = edit(&name, fs::read_to_string(file.path()).unwrap());
                fs::write(self.folder().join(name), source).unwrap();
            }
        }
        kvkeep_stand_in::build_sanitized_kernels(&library, self.folder(), family);
        // Older sanitizers crash where Linux randomizes addresses widely.
        let fix_addresses = || {
            // SAFETY: the call takes no pointer.
            unsafe { libc::personality(libc::ADDR_NO_RANDOMIZE as libc::c_ulong) };
            Ok(())
        };
        // SAFETY: one system call is safe between fork and exec.
        unsafe { self.command.pre_exec(fix_addresses) };
        self.env("STAND_IN_KERNELS", library)
            .env("LD_PRELOAD", kvkeep_stand_in::sanitizer_runtime())
            .env("ASAN_OPTIONS", "detect_leaks=0:handle_sigill=1")
    }

    /// In the child, runs `body` and exits. In the parent, waits for that.
    pub fn run(mut self, body: impl FnOnce()) -> Outcome {
        if is_child() {
            drop(self);
            body();
            eprintln!("{FINISHED}");
            std::process::exit(0);
        }
        let output = self.command.output().unwrap();
        Outcome { status: output.status, stderr: String::from_utf8_lossy(&output.stderr).into() }
    }

    /// Runs `body`, which must succeed.
    pub fn check(self, body: impl FnOnce()) {
        let Outcome { status, stderr } = self.run(body);
        assert!(status.success() && stderr.contains(FINISHED), "{status}\n{stderr}");
    }
}

impl Outcome {
    pub fn assert_failed_with(&self, message: &str) {
        let Self { status, stderr } = self;
        assert!(
            !status.success() && stderr.contains(message),
            "no {message:?}: {status}\n{stderr}"
        );
    }

    pub fn signal(&self) -> Option<i32> {
        self.status.signal()
    }
}

fn is_child() -> bool {
    env::var_os(IS_CHILD).is_some()
}

/// Switches the stand-in's fault from within a child.
pub fn set_fault(fault: &str) {
    assert!(is_child());
    // SAFETY: a child runs one test, and the harness's other thread only waits for it.
    unsafe { env::set_var("STAND_IN_FAULT", fault) };
}
