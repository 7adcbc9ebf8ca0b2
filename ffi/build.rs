//! Gives `libkvkeep.so` its soname, and a link of that name for programs built against `target`.

use std::os::unix::fs::symlink;
use std::{env, path::Path};

/// The number changes if a program that was linked to an earlier release would break.
const SONAME: &str = "libkvkeep.so.0";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{SONAME}");
    // A hook's address must be the hook's, also where the loader finds the real function first.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic-functions");
    // Other libraries' tables may point to the hooks, and the savers run our code.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");

    let out_dir = env::var_os("OUT_DIR").unwrap_or_default();
    let build = Path::new(&out_dir).ancestors().find(|dir| dir.ends_with("build"));
    if let Some(profile) = build.and_then(Path::parent) {
        // It may be there already.
        let _ = symlink("libkvkeep.so", profile.join(SONAME));
    }
}
