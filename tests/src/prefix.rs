//! kvkeep as `make install` leaves it, and the tools that build on it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use crate::paths::{root, target_dir, without_package};

/// Runs a command that must succeed, and returns what it printed.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?} ended with {}:\n{stdout}{stderr}", output.status);
    stdout
}

/// `make GOAL` in this checkout.
pub fn make(goal: &str) -> Command {
    let mut make = without_package(Command::new("make"));
    make.current_dir(root()).arg(goal).env("CARGO_TARGET_DIR", target_dir());
    make.env_remove("MAKEFLAGS");
    make
}

/// An empty folder for what a test builds.
pub fn build_dir(name: &str) -> PathBuf {
    let dir = target_dir().join("test-builds").join(name);
    if dir.exists() {
        fs::remove_dir_all(&dir).unwrap();
    }
    fs::create_dir_all(&dir).unwrap();
    dir
}

/// A prefix that was installed under `DESTDIR`, and then moved.
pub fn installed() -> &'static Path {
    static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
        let dir = build_dir("installed");
        succeed(
            make("install").arg("PREFIX=/opt/kvkeep").arg(format!("DESTDIR={}", dir.display())),
        );
        fs::rename(dir.join("opt/kvkeep"), dir.join("moved")).unwrap();
        dir.join("moved")
    });
    &PREFIX
}

/// CMake with ninja, from the system or else from `.deps`.
pub fn cmake() -> Command {
    let path = env::var_os("PATH").unwrap();
    let folders = env::split_paths(&path).chain([root().join(".deps/cmake/bin")]);
    let mut cmake = Command::new("cmake");
    cmake.env("PATH", env::join_paths(folders).unwrap()).env("CMAKE_GENERATOR", "Ninja");
    cmake
}
