//! Where the product, its test dependencies and the C helpers are, built when first needed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};
use std::{env, fs};

/// The repository's root.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// A folder with the command, the preloads and the dependencies, for a machine without this
/// checkout. It also takes what the tests write.
fn prebuilt() -> Option<PathBuf> {
    env::var_os("TESTS_PREBUILT").map(PathBuf::from)
}

/// Cargo's target folder.
pub fn target_dir() -> PathBuf {
    // The running program is in `PROFILE/deps`.
    prebuilt().unwrap_or_else(|| env::current_exe().unwrap().ancestors().nth(3).unwrap().into())
}

/// A Cargo command on this workspace.
pub fn cargo(arguments: &str) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(root()).args(["--quiet", "--locked"]).args(arguments.split(' '));
    without_package(cargo)
}

/// Build scripts watch what Cargo tells a test about its package, and would run again.
pub(crate) fn without_package(mut command: Command) -> Command {
    for (name, _) in env::vars() {
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

/// The release build of the command.
pub(crate) fn kvkeep() -> &'static Path {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        if let Some(dir) = prebuilt() {
            return dir.join("bin/kvkeep");
        }
        // With the whole workspace's features, it shares what `make` has built.
        assert!(cargo("build --release --workspace --bin kvkeep").status().unwrap().success());
        target_dir().join("release/kvkeep")
    });
    &BUILT
}

/// A file or folder that `make test-deps` sets up.
pub fn dependency(name: &str) -> PathBuf {
    let path = prebuilt().unwrap_or_else(|| root().join(".deps")).join(name);
    assert!(path.exists(), "{} is missing: run `make test-deps`", path.display());
    path
}

/// A test model by its name.
pub fn model(name: &str) -> PathBuf {
    dependency(&format!("models/{name}.gguf"))
}

/// Compiles `tests/c/SOURCE.c` as `name` with the headers of a llama.cpp build, once a run.
pub fn compile(source: &str, name: &str, llama: &str, flags: &[String]) -> PathBuf {
    static DONE: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let output = target_dir().join("test-programs").join(name);
    let mut done = DONE.lock().unwrap();
    if done.insert(output.clone()) {
        fs::create_dir_all(output.parent().unwrap()).unwrap();
        // Another run may be using the old file.
        let draft = output.with_extension(std::process::id().to_string());
        let mut cc = Command::new("cc");
        // Programs still call `llama_decode`, so the tests do too.
        cc.args(["-O1", "-Wall", "-Wextra", "-Werror", "-Wno-deprecated-declarations", "-I"])
            .arg(dependency(llama).join("include"));
        cc.arg(root().join(format!("tests/c/{source}.c"))).arg("-o").arg(&draft).args(flags);
        assert!(cc.status().unwrap().success(), "cannot compile {source}.c");
        fs::rename(draft, &output).unwrap();
    }
    output
}

/// One of the preloads in `tests/c`.
pub fn preload(name: &str) -> PathBuf {
    let flags = ["-shared", "-fPIC", "-ldl"].map(String::from);
    let built = prebuilt().map(|dir| dir.join(format!("lib/{name}.so")));
    built.unwrap_or_else(|| compile(name, name, "llama", &flags))
}
