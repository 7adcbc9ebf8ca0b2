//! One caller's way to the bridge: a socket for its calls, and memory that Mooncake reads and
//! writes in place.

use std::fmt::Write as _;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use super::bridge::Control;
use super::memory::SharedMemory;
use crate::remote_tier::socket::Socket;
use crate::tier::Deadline;

/// Mooncake's code for a store that has no room.
const NO_SPACE: i64 = -200;
/// Its code for a key that is taken.
pub const EXISTS: i64 = -705;
/// Its codes that concern one value, such as that it is missing.
const OF_A_VALUE: Range<i64> = -799..-599;

/// After an error it must be dropped, since Mooncake may yet write to its memory.
pub struct Channel {
    pub socket: Socket,
    pub memory: SharedMemory,
}

impl Channel {
    pub fn open(control: &Control, deadline: &Deadline) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let (memory, file) = SharedMemory::new()?;
        let descriptors = [theirs.as_fd(), file.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut message = SendAncillaryBuffer::new(&mut space);
        message.push(SendAncillaryMessage::ScmRights(&descriptors));
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        sendmsg(control.as_fd(), &[IoSlice::new(b".")], &mut message, flags)
            .map_err(|error| explained(error.into()))?;
        Ok(Self { socket: Socket::new(ours.into(), deadline.transfer())?, memory })
    }

    /// The reply for each range of a value. An error code is a reply if it concerns just that value.
    pub fn call(&mut self, verb: &str, ranges: &[(&str, Range<usize>)]) -> io::Result<Vec<i64>> {
        let mut line = String::from(verb);
        for (key, range) in ranges {
            _ = write!(line, " {key} {} {}", range.start, range.len());
        }
        line.push('\n');
        let mut replies = vec![0; ranges.len()];
        self.socket
            .write_all(line.as_bytes())
            .and_then(|()| self.socket.read_exact(bytemuck::cast_slice_mut(&mut replies)))
            .map_err(explained)?;
        let is_outage = |code: &i64| *code < 0 && *code != NO_SPACE && !OF_A_VALUE.contains(code);
        match replies.iter().copied().find(is_outage) {
            Some(code) => Err(failure(code)),
            None => Ok(replies),
        }
    }

    /// The same for one range.
    pub fn call_one(&mut self, verb: &str, key: &str, range: Range<usize>) -> io::Result<i64> {
        Ok(self.call(verb, &[(key, range)])?[0])
    }
}

/// The error for one of Mooncake's codes.
pub fn failure(code: i64) -> io::Error {
    let (kind, why) = match code {
        NO_SPACE => (ErrorKind::StorageFull, "it is full, or no process gives it memory"),
        -899..=-800 => (ErrorKind::Other, "a process that holds its values cannot be reached"),
        -999..=-900 => (ErrorKind::Other, "its master cannot be reached"),
        _ => (ErrorKind::Other, "it has refused a call"),
    };
    io::Error::new(kind, format!("{why} (Mooncake's error {code})"))
}

fn explained(error: io::Error) -> io::Error {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match error.kind() {
        BrokenPipe | ConnectionReset | UnexpectedEof => io::Error::other("the bridge has ended"),
        _ => error,
    }
}
