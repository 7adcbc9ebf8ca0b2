//! A stand-in for NVIDIA's driver, which runs the real `.cu` files on the CPU. For tests only.
//!
//! A process gets it by having [`driver_dir`] first in `LD_LIBRARY_PATH`. It reads these variables:
//!
//! | Variable | Effect |
//! |---|---|
//! | `STAND_IN_LAUNCH_LOG=FILE` | Each launch appends a line that starts with the kernel's name. |
//! | `STAND_IN_MEMORY_LOG=FILE` | Each change of mapped memory appends a line with each GPU's bytes. |
//! | `STAND_IN_WAIT_LOG=FILE` | Each wait for work appends the thread's name, and `spins` or `sleeps`. |
//! | `STAND_IN_SPLIT=01c` | The [`shim`] cuts buffers into equal parts: for GPU 0, GPU 1 and the CPU. |
//! | `STAND_IN_FAULTS=DIR` | A fault is also on while this folder has a file of its name. |
//! | `STAND_IN_FAULT=corrupt` | Kernels report success and give wrong bytes. |
//! | `STAND_IN_FAULT=skip-NAME` | The kernels whose names have this first word report success and do nothing. |
//! | `STAND_IN_FAULT=oom` | Allocations fail. |
//! | `STAND_IN_FAULT=crowded` | Other programs take all that is free of each GPU's 16 GiB. |
//! | `STAND_IN_FAULT=integrated` | The GPUs share the host's memory. |
//! | `STAND_IN_FAULT=no-vmm` | The GPUs have no virtual memory management. |
//! | `STAND_IN_FAULT=no-access` | Mapped memory cannot be made accessible. |
//! | `STAND_IN_FAULT=no-pin` | Host memory cannot be registered. |
//! | `STAND_IN_FAULT=launch` | Every second launch fails. |
//! | `STAND_IN_FAULT=lost` | Every launch fails. |
//! | `STAND_IN_FAULT=capture` | Calls fail that would break another thread's graph capture. |
//! | `STAND_IN_FAULT=old` | The driver is one for CUDA 11.8. |
//! | `STAND_IN_KERNELS=FILE` | Kernels that this library has come from it: see [`build_sanitized_kernels`]. |

mod compile;

use std::path::{Path, PathBuf};

/// The folder that holds the stand-in as `libcuda.so` and `libcuda.so.1`.
pub fn driver_dir() -> &'static Path {
    Path::new(env!("OUT_DIR"))
}

/// A library that makes llama.cpp's plain CPU buffers look like the first GPU's memory. It belongs
/// behind kvkeep in `LD_PRELOAD`.
pub fn shim() -> &'static Path {
    Path::new(concat!(env!("OUT_DIR"), "/shim.so"))
}

/// Builds one of the `.cu` files in `folder` with AddressSanitizer, as a library for
/// `STAND_IN_KERNELS`. A process that uses it needs [`sanitizer_runtime`] in `LD_PRELOAD`.
pub fn build_sanitized_kernels(output: &Path, folder: &Path, family: &str) {
    // The sanitizer does not know the fibers' stacks. Arrays there have constant indices: nvcc would
    // put any other in local memory, which the fatbin's build refuses.
    compile::kernels(output, folder, &[family], &["-fsanitize=address", "--param=asan-stack=0"]);
}

/// The compiler's AddressSanitizer library.
pub fn sanitizer_runtime() -> PathBuf {
    let output = compile::compiler().arg("-print-file-name=libasan.so").output();
    let printed = output.expect("the stand-in CUDA driver needs g++").stdout;
    let path = PathBuf::from(String::from_utf8_lossy(&printed).trim());
    assert!(path.is_absolute(), "g++ has no libasan.so: install your system's libasan package");
    path
}
