//! A socket that waits no longer than its deadline allows.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::tier::{Deadline, Transfer};

/// A read of at least this size goes straight to the caller's memory.
const BUFFER_BYTES: usize = 64 << 10;

/// A stream over TCP, or to a process on this host. It never raises SIGPIPE.
pub struct Socket {
    stream: BufReader<File>,
    transfer: Transfer,
}

/// The error of a store that has missed its deadline.
pub fn too_slow() -> io::Error {
    io::Error::new(ErrorKind::TimedOut, "it has missed the deadline")
}

impl Socket {
    pub fn connect(address: &SocketAddr, deadline: &Deadline) -> io::Result<Self> {
        let transfer = deadline.transfer();
        let tcp = TcpStream::connect_timeout(address, transfer.time_left().ok_or_else(too_slow)?)?;
        tcp.set_nodelay(true)?;
        Self::new(tcp.into(), transfer)
    }

    /// Takes over one that is connected.
    pub fn new(socket: OwnedFd, transfer: Transfer) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Self { stream: BufReader::with_capacity(BUFFER_BYTES, socket.into()), transfer })
    }

    /// Counts bytes of the transfer that have taken another way.
    pub fn advance(&mut self, bytes: usize) {
        self.transfer.advance(bytes as u64);
    }

    /// Begins a new transfer.
    pub fn renew(&mut self, deadline: &Deadline) {
        self.transfer = deadline.transfer();
    }

    /// Whether the store has neither hung up nor sent anything unasked.
    pub fn is_quiet(&self) -> bool {
        let peeked = recv(self.stream.get_ref(), &mut [0], RecvFlags::PEEK);
        self.stream.buffer().is_empty() && peeked == Err(Errno::WOULDBLOCK)
    }

    /// The clock is only asked when there is nothing to do, so a process that was held up does not
    /// blame the store.
    fn attempt(
        &mut self,
        readiness: PollFlags,
        mut call: impl FnMut(&mut BufReader<File>) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match call(&mut self.stream) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result.inspect(|&bytes| self.transfer.advance(bytes as u64)),
            }
            let left = self.transfer.time_left().ok_or_else(too_slow)?;
            let left = Timespec::try_from(left).map_err(io::Error::other)?;
            match poll(&mut [PollFd::new(self.stream.get_ref(), readiness)], Some(&left)) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.attempt(PollFlags::IN, |stream| stream.read(buffer))
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(PollFlags::OUT, |stream| {
            Ok(send(stream.get_ref(), bytes, SendFlags::NOSIGNAL)?)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
