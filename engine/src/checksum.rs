//! The checksum of payloads and small records: XXH3-128, which runs at memory speed.

use std::io::{self, Read};

use twox_hash::XxHash3_128;

/// A checksum, in little-endian order.
pub type Checksum = [u8; 16];

/// The checksum of some bytes.
pub fn checksum(bytes: &[u8]) -> Checksum {
    XxHash3_128::oneshot(bytes).to_le_bytes()
}

/// The checksum of bytes that come in pieces.
#[derive(Default)]
pub(crate) struct Hasher(XxHash3_128);

impl Hasher {
    pub fn write(&mut self, bytes: &[u8]) {
        self.0.write(bytes);
    }

    pub fn finish(&self) -> Checksum {
        self.0.finish_128().to_le_bytes()
    }
}

/// The checksum of the rest of a file.
pub fn checksum_file(mut file: impl Read) -> io::Result<Checksum> {
    let mut hasher = Hasher::default();
    let mut chunk = vec![0; 64 << 10];
    loop {
        match file.read(&mut chunk)? {
            0 => return Ok(hasher.finish()),
            read => hasher.write(&chunk[..read]),
        }
    }
}

/// A record followed by its checksum.
pub fn seal(record: &[u8]) -> Vec<u8> {
    [record, &checksum(record)].concat()
}

/// The record within what [`seal`] made, unless it was damaged since.
pub fn unseal(sealed: &[u8]) -> Option<&[u8]> {
    let (record, sum) = sealed.split_last_chunk()?;
    (checksum(record) == *sum).then_some(record)
}
