//! Reads a trace in Mooncake's format: one request a line, as a JSON object.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

/// Room for a request of millions of blocks. A longer line is no trace's.
const MAX_LINE_BYTES: u64 = 64 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// One request. Other fields are ignored.
#[derive(Debug, Deserialize)]
#[expect(dead_code, reason = "a replay needs only the blocks")]
pub struct Request {
    /// When it arrives, in milliseconds.
    pub timestamp: Option<f64>,
    /// The tokens of its prompt.
    pub input_length: Option<u64>,
    /// The tokens of its reply.
    pub output_length: Option<u64>,
    /// A number for each 512 tokens of its prompt. Equal numbers stand for equal prefixes.
    pub hash_ids: Vec<u64>,
}

/// A trace's requests, one at a time. An error names its line.
pub struct Trace {
    path: PathBuf,
    lines: BufReader<File>,
    number: usize,
}

impl Trace {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { path: path.into(), lines: BufReader::new(file), number: 0 })
    }

    fn read(&mut self) -> Result<Option<Request>> {
        loop {
            let mut line = Vec::new();
            self.number += 1;
            match (&mut self.lines).take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64 {
                0 => return Ok(None),
                bytes => ensure!(bytes < MAX_LINE_BYTES, "it is longer than 64 MiB"),
            }
            let text = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line).trim_ascii();
            if !text.is_empty() {
                ensure!(text.starts_with(b"{"), "expected a JSON object with hash_ids, in UTF-8");
                return serde_json::from_slice(text).map_err(|error| {
                    // Its own count of lines is always 1.
                    anyhow!(error.to_string().replace(" at line 1 column ", " at column "))
                });
            }
        }
    }
}

impl Iterator for Trace {
    type Item = Result<Request>;

    fn next(&mut self) -> Option<Self::Item> {
        let request = self.read();
        request
            .with_context(|| format!("{}, line {}", self.path.display(), self.number))
            .transpose()
    }
}
