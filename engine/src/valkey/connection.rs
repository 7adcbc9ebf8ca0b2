//! A connection to one node: logging in, commands, and values that are too large to copy.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;

use redis::{Parser, Pipeline, RedisError, Value};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use super::socket::{Socket, too_slow};
use crate::config::RemoteUrl;
use crate::tier::Patience;

/// No reply to a command is larger, but for values and a cluster's map.
pub const REPLY_BYTES: usize = 2 << 10;

/// Why a call has failed. Its connection is of no further use.
#[derive(Debug)]
pub enum Failure {
    /// The key belongs to another node now.
    Moved(String),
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
            Failure::Moved(reply) => Self::other(reply),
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
pub fn checked(reply: Value) -> Result<Value, Failure> {
    let Value::ServerError(error) = &reply else { return Ok(reply) };
    let text = refusal(&reply).unwrap_or_default();
    match error.code() {
        "MOVED" | "READONLY" => Err(Failure::Moved(text)),
        "NOAUTH" => Err(denied("it wants a password, in the URL or in KVKEEP_REMOTE_PASSWORD")),
        "LOADING" | "CLUSTERDOWN" | "MASTERDOWN" | "BUSY" | "DENIED" => {
            Err(io::Error::other(text).into())
        }
        _ => Ok(reply),
    }
}

fn denied(why: &str) -> Failure {
    io::Error::new(ErrorKind::PermissionDenied, why).into()
}

pub enum Connection {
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
        let mut connection = match tls {
            Some((config, name)) => {
                let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
                let mut tls =
                    ClientConnection::new(config.clone(), name).map_err(io::Error::other)?;
                tls.complete_io(&mut socket)?;
                Self::Tls(StreamOwned::new(tls, socket).into())
            }
            None => Self::Plain(socket),
        };
        if url.user.is_some() || url.password.is_some() {
            let password = url.password.as_deref().unwrap_or_default();
            match connection.ask(redis::pipe().cmd("AUTH").arg(&url.user).arg(password))? {
                Value::Okay => {}
                reply if refusal(&reply).is_some_and(|it| it.starts_with("ERR max number")) => {
                    return Err(io::Error::other("it has too many clients").into());
                }
                // Any other reply may quote the password.
                _ => return Err(denied("authentication failed: wrong user or password")),
            }
        }
        if url.database != 0
            && let Some(why) =
                refusal(&connection.ask(redis::pipe().cmd("SELECT").arg(url.database))?)
        {
            return Err(io::Error::other(why).into());
        }
        Ok(connection)
    }

    pub fn socket(&mut self) -> &mut Socket {
        match self {
            Self::Plain(socket) => socket,
            Self::Tls(stream) => &mut stream.sock,
        }
    }

    /// Begins a new transfer.
    pub fn renew(&mut self, patience: &Patience) {
        self.socket().renew(patience);
    }

    /// Sends the pieces of some commands.
    pub fn send(&mut self, pieces: &[&[u8]]) -> io::Result<()> {
        let stream: &mut dyn Write = match self {
            Self::Plain(socket) => socket,
            Self::Tls(stream) => stream,
        };
        pieces.iter().try_for_each(|piece| stream.write_all(piece))?;
        stream.flush()
    }

    /// All replies that are due, which together may have `bytes` bytes.
    pub fn replies(&mut self, count: usize, bytes: usize) -> Result<Vec<Value>, Failure> {
        let (mut parser, mut stream) = (Parser::new(), self.take(bytes as u64));
        (0..count).map(|_| checked(parser.parse_value(&mut stream)?)).collect()
    }

    /// Sends one command, and returns its short reply.
    pub fn ask(&mut self, command: &Pipeline) -> Result<Value, Failure> {
        self.send(&[&command.get_packed_pipeline()])?;
        Ok(self.replies(1, REPLY_BYTES)?.remove(0))
    }

    /// Reads the start of a reply, and if that is a string, returns its length. The caller then
    /// reads that many bytes, and calls [`Self::end_string`].
    pub fn begin_string(&mut self) -> Result<Option<usize>, Failure> {
        let mut line = Vec::new();
        while !line.ends_with(b"\r\n") && line.len() < REPLY_BYTES {
            let mut byte = [0];
            self.read_exact(&mut byte)?;
            line.extend(byte);
        }
        let digits = line.strip_prefix(b"$").and_then(|digits| str::from_utf8(digits).ok());
        if let Some(length) = digits.and_then(|digits| digits.trim_end().parse().ok()) {
            return Ok(Some(length));
        }
        checked(redis::parse_redis_value(&line)?).map(|_| None)
    }

    pub fn end_string(&mut self) -> io::Result<()> {
        let mut end = [0; 2];
        self.read_exact(&mut end)?;
        (end == *b"\r\n").then_some(()).ok_or_else(unexpected)
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Plain(socket) => socket.read(buffer),
            Self::Tls(stream) => stream.read(buffer),
        }
    }
}
