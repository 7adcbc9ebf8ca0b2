//! A connection to one node: logging in, commands, and values that are too large to copy.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;

use redis::{Cmd, Parser, RedisError, Value};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use super::redirect::Redirect;
use crate::config::RemoteUrl;
use crate::remote_tier::socket::{Socket, too_slow};
use crate::tier::Deadline;

/// No reply to a command is larger, but for values and a cluster's map.
pub const REPLY_BYTES: usize = 2 << 10;
const ASKING: &[u8] = b"*1\r\n$6\r\nASKING\r\n";

/// Why a call has failed. Its connection is of no further use.
#[derive(Debug)]
pub enum Failure {
    /// Another node has to be asked for the key.
    Redirected(Redirect),
    /// The key cannot be had for now, but others can.
    Refused(String),
    /// The node has become a replica, so the URL may lead to another by now.
    Demoted(String),
    /// The store cannot be used for now.
    Broken(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        let has_hung_up = error.kind() == ErrorKind::UnexpectedEof;
        Self::Broken(if has_hung_up {
            io::Error::new(error.kind(), "it has hung up")
        } else {
            error
        })
    }
}

/// The parser's own message would quote whatever it was sent.
impl From<RedisError> for Failure {
    fn from(error: RedisError) -> Self {
        Self::Broken(match (error.is_timeout(), error.is_io_error()) {
            (true, _) => too_slow(),
            (_, true) => io::Error::other(error.to_string()),
            _ => unexpected(),
        })
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Redirected(_) => Self::other("it redirects a command that has no key"),
            Failure::Refused(reply) | Failure::Demoted(reply) => Self::other(reply),
            Failure::Broken(error) => error,
        }
    }
}

/// The error for a reply that no store would give.
pub fn unexpected() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "it does not answer like Valkey or Redis")
}

/// What the store has said, if a reply is an error.
pub fn refusal(reply: &Value) -> Option<String> {
    let Value::ServerError(error) = reply else { return None };
    let text = format!("{} {}", error.code(), error.details().unwrap_or_default());
    Some(text.trim_end().chars().filter(|c| !c.is_control()).take(200).collect())
}

/// Fails for an error that concerns the node. One that concerns just its command is a reply.
fn checked(reply: Value) -> Result<Value, Failure> {
    let Value::ServerError(error) = &reply else { return Ok(reply) };
    let text = refusal(&reply).unwrap_or_default();
    match error.code() {
        "READONLY" => Err(Failure::Demoted(text)),
        // A cluster that does not require full coverage goes on serving its other slots.
        "CLUSTERDOWN" if text.ends_with("not served") => Ok(reply),
        "NOAUTH" => Err(denied("it wants a password, in the URL or in KVKEEP_REMOTE_PASSWORD")),
        "LOADING" | "CLUSTERDOWN" | "MASTERDOWN" | "BUSY" | "DENIED" => {
            Err(io::Error::other(text).into())
        }
        _ => Ok(reply),
    }
}

fn unless_redirected(reply: Value) -> Result<Value, Failure> {
    Redirect::of(&reply).map_or(Ok(reply), |redirect| Err(Failure::Redirected(redirect)))
}

fn denied(why: &str) -> Failure {
    io::Error::new(ErrorKind::PermissionDenied, why).into()
}

pub struct Connection {
    stream: Stream,
    /// Whether `ASKING` goes before each command, as it must after an `ASK` reply.
    pub is_asking: bool,
}

enum Stream {
    Plain(Socket),
    Tls(Box<StreamOwned<ClientConnection, Socket>>),
}

impl Connection {
    /// Logs in over a new socket. With TLS, the node must have a certificate for `name`.
    pub fn open(
        mut socket: Socket,
        url: &RemoteUrl,
        tls: Option<(&Arc<ClientConfig>, &str)>,
    ) -> Result<Self, Failure> {
        let stream = match tls {
            Some((config, name)) => {
                let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
                let mut tls =
                    ClientConnection::new(config.clone(), name).map_err(io::Error::other)?;
                tls.complete_io(&mut socket)?;
                Stream::Tls(StreamOwned::new(tls, socket).into())
            }
            None => Stream::Plain(socket),
        };
        let mut connection = Self { stream, is_asking: false };
        if url.user.is_some() || url.password.is_some() {
            let password = url.password.as_deref().unwrap_or_default();
            match connection.query(redis::cmd("AUTH").arg(&url.user).arg(password))? {
                Value::Okay => {}
                reply if refusal(&reply).is_some_and(|it| it.starts_with("ERR max number")) => {
                    return Err(io::Error::other("it has too many clients").into());
                }
                // Any other reply may quote the password.
                _ => return Err(denied("authentication failed: wrong user or password")),
            }
        }
        if url.database != 0
            && let Some(why) = refusal(&connection.query(redis::cmd("SELECT").arg(url.database))?)
        {
            return Err(io::Error::other(why).into());
        }
        Ok(connection)
    }

    pub fn socket(&mut self) -> &mut Socket {
        match &mut self.stream {
            Stream::Plain(socket) => socket,
            Stream::Tls(stream) => &mut stream.sock,
        }
    }

    /// Begins a new transfer.
    pub fn renew(&mut self, deadline: &Deadline) {
        self.socket().renew(deadline);
    }

    /// Sends some commands at once.
    pub fn send<'a>(&mut self, commands: impl IntoIterator<Item = &'a Cmd>) -> io::Result<()> {
        let mut packed = Vec::new();
        for command in commands {
            packed.extend(self.preamble());
            command.write_packed_command(&mut packed);
        }
        self.write(&[&packed])
    }

    /// Sends one command that is packed already, in pieces.
    pub fn send_packed(&mut self, pieces: &[&[u8]]) -> io::Result<()> {
        self.write(&[&[self.preamble()], pieces].concat())
    }

    fn preamble(&self) -> &'static [u8] {
        if self.is_asking { ASKING } else { b"" }
    }

    fn write(&mut self, pieces: &[&[u8]]) -> io::Result<()> {
        let stream: &mut dyn Write = match &mut self.stream {
            Stream::Plain(socket) => socket,
            Stream::Tls(stream) => stream,
        };
        pieces.iter().try_for_each(|piece| stream.write_all(piece))?;
        stream.flush()
    }

    /// All replies that are due, which together may have `bytes` bytes. Some may be redirects.
    pub fn replies(&mut self, count: usize, bytes: usize) -> Result<Vec<Value>, Failure> {
        let is_asking = self.is_asking;
        let mut parser = Parser::new();
        let mut stream = self.take(bytes as u64);
        let mut reply = || {
            // If `ASKING` was refused, the command's own reply is another redirect.
            if is_asking {
                parser.parse_value(&mut stream)?;
            }
            checked(parser.parse_value(&mut stream)?)
        };
        (0..count).map(|_| reply()).collect()
    }

    /// The one short reply that is due.
    pub fn reply(&mut self) -> Result<Value, Failure> {
        unless_redirected(self.replies(1, REPLY_BYTES)?.remove(0))
    }

    /// Sends one command, and returns its short reply.
    pub fn query(&mut self, command: &Cmd) -> Result<Value, Failure> {
        self.send([command])?;
        self.reply()
    }

    /// Reads the start of a reply, and returns the length of its string, or none if the key has no
    /// string. The caller then reads that many bytes, and calls [`Self::end_string`].
    pub fn begin_string(&mut self) -> Result<Option<usize>, Failure> {
        if self.is_asking {
            self.read_line()?;
        }
        let line = self.read_line()?;
        let digits = line.strip_prefix(b"$").and_then(|digits| str::from_utf8(digits).ok());
        if let Some(length) = digits.and_then(|digits| digits.trim_end().parse().ok()) {
            return Ok(Some(length));
        }
        match refusal(&unless_redirected(checked(redis::parse_redis_value(&line)?)?)?) {
            // It says nothing about the value, which must not be deleted as damaged.
            Some(why) if !why.starts_with("WRONGTYPE") => Err(Failure::Refused(why)),
            _ => Ok(None),
        }
    }

    fn read_line(&mut self) -> io::Result<Vec<u8>> {
        let mut line = Vec::new();
        while !line.ends_with(b"\r\n") && line.len() < REPLY_BYTES {
            let mut byte = [0];
            self.read_exact(&mut byte)?;
            line.extend(byte);
        }
        Ok(line)
    }

    pub fn end_string(&mut self) -> io::Result<()> {
        let mut end = [0; 2];
        self.read_exact(&mut end)?;
        (end == *b"\r\n").then_some(()).ok_or_else(unexpected)
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.stream {
            Stream::Plain(socket) => socket.read(buffer),
            Stream::Tls(stream) => stream.read(buffer),
        }
    }
}
