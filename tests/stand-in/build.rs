//! Builds the stand-in driver, the kernels that it runs, and the shim for llama.cpp.

#[path = "src/compile.rs"]
mod compile;

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

const KERNELS: &str = "../../cuda/kernels";
const FAMILIES: [&str; 7] =
    ["paged_copy", "quantize", "dequantize", "rope", "defrag", "distance", "blend"];

fn main() {
    for folder in ["driver", "shim", "simt", KERNELS] {
        println!("cargo::rerun-if-changed={folder}");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));

    let driver = [
        "driver/device.cpp",
        "driver/memory.cpp",
        "driver/module.cpp",
        "driver/owner.cpp",
        "driver/registered.cpp",
        "driver/stream.cpp",
        "driver/virtual_memory.cpp",
    ];
    let default_kernels = format!("-DDEFAULT_KERNELS={:?}", out.join("kernels.so"));
    let flags = ["-Wl,-soname,libcuda.so.1", "-Wl,-z,nodelete", &default_kernels];
    compile::library(&out.join("libcuda.so.1"), &driver, &flags);
    let _ = fs::remove_file(out.join("libcuda.so"));
    symlink("libcuda.so.1", out.join("libcuda.so")).expect("cannot link libcuda.so");

    compile::kernels(&out.join("kernels.so"), Path::new(KERNELS), &FAMILIES, &[]);

    let driver = format!("-DDRIVER={:?}", out.join("libcuda.so.1"));
    compile::library(&out.join("shim.so"), &["shim/shim.cpp"], &[&driver, "-Wl,--as-needed"]);
}
