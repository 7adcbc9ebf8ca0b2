//! Finds libkvkeep: in `KVKEEP_LIB_DIR`, through pkg-config, or where the linker looks anyway.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-env-changed=KVKEEP_LIB_DIR");
    println!("cargo::rerun-if-env-changed=PKG_CONFIG_PATH");
    if let Some(dir) = env::var("KVKEEP_LIB_DIR").ok().or_else(from_pkg_config) {
        println!("cargo::rustc-link-search=native={dir}");
    }
    println!("cargo::rustc-link-lib=dylib=kvkeep");
}

fn from_pkg_config() -> Option<String> {
    let output = Command::new("pkg-config").args(["--variable=libdir", "kvkeep"]).output().ok()?;
    Some(String::from_utf8(output.stdout).ok()?.trim().into()).filter(|_| output.status.success())
}
