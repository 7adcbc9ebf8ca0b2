//! libkvkeep for programs that call its API.

use std::fs;
use std::path::PathBuf;

use crate::paths::{self, target_dir};

/// The folder of the very library that the command carries.
pub fn library_dir() -> PathBuf {
    paths::kvkeep();
    let targets = fs::read_dir(target_dir().join("libkvkeep")).unwrap();
    let mut dirs = targets.map(|target| target.unwrap().path().join("release"));
    dirs.find(|dir| dir.join("libkvkeep.so").exists()).unwrap()
}

/// A C compiler's flag for `kvkeep.h`.
pub fn library_header() -> String {
    concat!("-I", env!("CARGO_MANIFEST_DIR"), "/../ffi/include").into()
}

/// Its flags for that header and that library.
pub fn library_flags() -> Vec<String> {
    let dir = library_dir();
    let paths = ["-L", "-Wl,-rpath,"].map(|option| format!("{option}{}", dir.display()));
    paths.into_iter().chain([library_header(), "-lkvkeep".into()]).collect()
}
