//! Writes reports to stdout and all else to stderr, without the panic of `println!` on a closed pipe.

use std::fmt::Display;
use std::io::{self, Write};

/// Writes one line to stderr.
pub fn log(message: impl Display) {
    // There is nowhere left to report a failure, and it must not keep a server from starting.
    let _ = io::stderr().write_all(format!("kvkeep: {message}\n").as_bytes());
}
