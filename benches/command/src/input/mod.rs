//! Reads the benchmarks' input files, as people really save them. An error names its line.
//!
//! Nothing here knows the rest of the command, so that the fuzzer can compile it in.

pub mod bodies;
mod csv_trace;
mod json;
mod mooncake;
pub mod number;
pub mod record;
pub mod sharegpt;
mod table;
pub mod text;
pub mod time;
pub mod time_column;
mod timeline;
pub mod trace;
pub mod yaml;

use std::path::Path;

/// How an error names a line.
pub fn place(path: &Path, line: u64) -> String {
    format!("{}, line {line}", path.display())
}

/// A column's or key's name without letter case, spaces and punctuation.
pub fn plain_name(name: &str) -> String {
    name.chars().filter(|it| it.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// A column's name, and what follows it in brackets.
fn split_name(name: &str) -> (&str, &str) {
    name.split_once(['(', '[']).unwrap_or((name, ""))
}

/// The start of a value, quoted for a message.
fn quoted(value: &str) -> String {
    match value.char_indices().nth(40) {
        Some((end, _)) => format!("{:?}...", &value[..end]),
        None => format!("{value:?}"),
    }
}
