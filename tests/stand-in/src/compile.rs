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

/// Builds some of the `.cu` files in `folder` for the host. A misaligned access or a bad index traps.
pub fn kernels(output: &Path, folder: &Path, families: &[&str], flags: &[&str]) {
    let includes = [format!("-I{}", folder.display()), format!("-I{SOURCES}/simt")];
    let checks = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"];
    // nvcc has checked these files, and g++ overlooks a use within a generic lambda.
    let warnings = ["-Wno-unknown-pragmas", "-Wno-unused-but-set-variable"];
    let dialect = ["-fno-strict-aliasing", "-ffp-contract=off", "-fno-exceptions"];
    let includes = includes.each_ref().map(String::as_str);
    let sources = ["simt"].iter().chain(families).map(|name| format!("simt/{name}.cpp"));
    let sources = Vec::from_iter(sources);
    let sources = Vec::from_iter(sources.iter().map(String::as_str));
    library(output, &sources, &[&checks[..], &dialect, &includes, &warnings, flags].concat());
}
