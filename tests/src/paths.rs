//! Where the product, its test dependencies and the C helpers are, built when first needed.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};
use std::{env, fs};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub(crate) fn target_dir() -> PathBuf {
    // The running program is in `PROFILE/deps`.
    env::current_exe().unwrap().ancestors().nth(3).unwrap().into()
}

/// The release build of the command.
pub(crate) fn kvkeep() -> &'static Path {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--quiet", "--release", "--locked", "--package", "kvkeep"]);
        // Build scripts watch what Cargo tells a test about its package, and would run again.
        for (name, _) in env::vars().filter(|(name, _)| is_about_the_package(name)) {
            cargo.env_remove(name);
        }
        assert!(cargo.current_dir(root()).status().unwrap().success(), "cannot build kvkeep");
        target_dir().join("release/kvkeep")
    });
    &BUILT
}

fn is_about_the_package(variable: &str) -> bool {
    variable.starts_with("CARGO_PKG_") || variable.starts_with("CARGO_MANIFEST_")
}

/// A file or folder that `make test-deps` sets up.
pub fn dependency(name: &str) -> PathBuf {
    let path = root().join(".deps").join(name);
    assert!(path.exists(), "{} is missing: run `make test-deps`", path.display());
    path
}

/// A test model by its name.
pub fn model(name: &str) -> PathBuf {
    dependency(&format!("models/{name}.gguf"))
}

/// Compiles `tests/c/NAME.c` with the headers of one of the llama.cpp builds, once a run.
pub fn compile(name: &str, llama: &str, flags: &[OsString]) -> PathBuf {
    static DONE: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let output = target_dir().join(format!("test-programs/{name}-{llama}"));
    let mut done = DONE.lock().unwrap();
    if done.insert(output.clone()) {
        fs::create_dir_all(output.parent().unwrap()).unwrap();
        // Another run may be using the old file.
        let draft = output.with_extension(std::process::id().to_string());
        let mut cc = Command::new("cc");
        cc.args(["-O1", "-Wall", "-Wextra", "-Werror", "-I"])
            .arg(dependency(llama).join("include"));
        cc.arg(root().join(format!("tests/c/{name}.c"))).arg("-o").arg(&draft).args(flags);
        assert!(cc.status().unwrap().success(), "cannot compile {name}.c");
        fs::rename(draft, &output).unwrap();
    }
    output
}

/// One of the preloads in `tests/c`.
pub fn preload(name: &str) -> PathBuf {
    compile(name, "llama", &["-shared", "-fPIC", "-ldl"].map(OsString::from))
}
