//! Calls the C++ compiler, for the build script and for tests that build kernels of their own.

use std::path::Path;
use std::process::Command;

const SOURCES: &str = env!("CARGO_MANIFEST_DIR");

/// The compiler that `CXX` names, or else g++.
pub fn compiler() -> Command {
    Command::new(std::env::var_os("CXX").unwrap_or("g++".into()))
}

/// Builds a shared library from these files of this crate.
pub fn library(output: &Path, sources: &[&str], flags: &[&str]) {
    let mut command = compiler();
    command.args(["-std=c++17", "-O1", "-g1", "-Wall", "-Wextra", "-shared", "-fPIC", "-pthread"]);
    command.args(sources.iter().map(|source| Path::new(SOURCES).join(source)));
    command.args(flags).args(["-ldl", "-o"]).arg(output);
    let status = command.status().expect("the stand-in CUDA driver needs g++");
    assert!(status.success(), "failed: {command:?}");
}

/// Builds the `.cu` files in `folder` for the host. A misaligned access or a bad index traps.
pub fn kernels(output: &Path, folder: &Path, flags: &[&str]) {
    let include = format!("-I{}", folder.display());
    let checks = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"];
    let dialect = ["-Wno-unknown-pragmas", "-fno-strict-aliasing", "-fno-exceptions", &include];
    let sources = ["simt/simt.cpp", "simt/paged_copy.cpp"];
    library(output, &sources, &[&checks, &dialect[..], flags].concat());
}
