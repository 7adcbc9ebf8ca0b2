//! Each operation of a store in commands.

use std::io::{self, ErrorKind, Read};
use std::ops::Range;

use redis::Value;

use super::Valkey;
use super::client::{PooledConnection, on};
use super::connection::{Connection, Failure, refusal, unexpected};
use crate::remote_tier::store::{Incoming, RemoteStore, ValueBody};
use crate::tier::Deadline;

/// The rest of a string, which goes from the socket straight to its reader's memory.
struct Body {
    /// It is given back after the last byte.
    pooled: Option<PooledConnection>,
    left: usize,
}

impl RemoteStore for Valkey {
    fn is_available(&self) -> bool {
        self.client.prober.is_available()
    }

    fn heads(
        &self,
        keys: &[String],
        bytes: usize,
        deadline: &Deadline,
    ) -> io::Result<Vec<Option<Vec<u8>>>> {
        let commands = Vec::from_iter(keys.iter().map(|key| get_range(key, 0..bytes)));
        let head = |reply| match reply {
            Value::BulkString(head) if !head.is_empty() => Some(head),
            _ => None,
        };
        Ok(self.client.query_large(&commands, bytes, deadline)?.into_iter().map(head).collect())
    }

    fn get(
        &self,
        key: &str,
        head_bytes: usize,
        range: Option<Range<usize>>,
        deadline: &Deadline,
    ) -> io::Result<Option<Incoming>> {
        let talk = |connection: &mut Connection| match &range {
            Some(range) => begin_range(connection, key, head_bytes, range),
            None => begin_whole(connection, key, head_bytes),
        };
        let (start, pooled) = self.client.call(key, deadline, talk)?;
        let Some((head, body_bytes)) = start else { return Ok(None) };
        let mut body = Body { pooled: Some(pooled), left: body_bytes };
        // An empty one is complete already.
        body.receive(&mut [])?;
        Ok(Some(Incoming { head, body_bytes, body: Box::new(body) }))
    }

    /// The command is packed here, which spares the payload two copies.
    fn add(&self, key: &str, head: &[u8], body: &[u8], deadline: &Deadline) -> io::Result<bool> {
        let prober = &self.client.prober;
        let string = |text: &str| format!("${}\r\n{text}\r\n", text.len());
        let bytes = head.len() + body.len();
        let expiry = self.expiry_ms().to_string();
        let start = format!("*6\r\n{}{}${bytes}\r\n", string("SET"), string(key));
        let start = [start.as_bytes(), head].concat();
        let end = format!("\r\n{}{}{}", string("NX"), string("PX"), string(&expiry));
        let talk = |connection: &mut Connection| {
            connection.send_packed(&[&start, body, end.as_bytes()])?;
            let reply = connection.reply()?;
            if reply == Value::Okay && prober.config.replicas > 0 {
                let reached = connection.query(&self.wait_command())?;
                prober.check_replicas(if let Value::Int(count) = reached { count } else { 0 });
            }
            Ok(reply)
        };
        let (reply, pooled) = self.client.call(key, deadline, talk)?;
        pooled.give_back();
        match (&reply, refusal(&reply)) {
            (Value::Okay, _) => Ok(true),
            (Value::Nil, _) => Ok(false),
            (_, Some(why)) if why.starts_with("OOM") => {
                let why = "it is full; give it a maxmemory-policy such as allkeys-lru";
                Err(io::Error::new(ErrorKind::StorageFull, why))
            }
            (_, why) => Err(why.map_or_else(unexpected, io::Error::other)),
        }
    }

    fn replace(&self, values: &[(String, &[u8])], deadline: &Deadline) -> io::Result<()> {
        let set = |(key, value): &(String, &[u8])| on(key, "SET", (value, "PX", self.expiry_ms()));
        self.client.query(&Vec::from_iter(values.iter().map(set)), deadline).map(drop)
    }

    fn touch(&self, keys: &[String], deadline: &Deadline) -> io::Result<Vec<bool>> {
        let commands = Vec::from_iter(keys.iter().map(|key| on(key, "PEXPIRE", self.expiry_ms())));
        Ok(self.client.query(&commands, deadline)?.iter().map(|it| *it != Value::Int(0)).collect())
    }

    fn remove(&self, keys: &[String], deadline: &Deadline) -> io::Result<()> {
        let commands = Vec::from_iter(keys.iter().map(|key| on(key, "UNLINK", None::<&str>)));
        self.client.query(&commands, deadline).map(drop)
    }
}

impl Valkey {
    /// A store refuses an expiry that its clock cannot reach.
    fn expiry_ms(&self) -> u64 {
        self.expiry.as_millis().min(1 << 48) as u64
    }

    /// While replicas are missing, each write only asks whether they are back.
    fn wait_command(&self) -> redis::Cmd {
        let prober = &self.client.prober;
        let wait = prober.config.deadline / if prober.lacks_replicas() { 100 } else { 1 };
        redis::cmd("WAIT").arg(prober.config.replicas).arg(wait.as_millis().max(1) as u64).take()
    }
}

impl Body {
    fn receive(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        let mut pooled = self.pooled.take().ok_or(ErrorKind::UnexpectedEof)?;
        let connection = &mut pooled.connection;
        self.left -= buffer.len();
        let received = connection
            .read_exact(buffer)
            .and_then(|()| if self.left == 0 { connection.end_string() } else { Ok(()) });
        match received {
            Ok(()) if self.left == 0 => pooled.give_back(),
            Ok(()) => self.pooled = Some(pooled),
            Err(error) => return Err(pooled.lose(error)),
        }
        Ok(())
    }
}

impl ValueBody for Body {}

impl Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = buffer.len().min(self.left);
        self.receive(&mut buffer[..count]).map(|()| count)
    }
}

/// A value's head, and the length of the string that follows on the connection.
type Start = Option<(Vec<u8>, usize)>;

fn begin_whole(
    connection: &mut Connection,
    key: &str,
    head_bytes: usize,
) -> Result<Start, Failure> {
    connection.send([&*redis::cmd("GET").arg(key)])?;
    let Some(length) = connection.begin_string()? else { return Ok(None) };
    let mut head = vec![0; length.min(head_bytes)];
    connection.read_exact(&mut head)?;
    Ok(Some((head, length.saturating_sub(head_bytes))))
}

fn begin_range(
    connection: &mut Connection,
    key: &str,
    head_bytes: usize,
    range: &Range<usize>,
) -> Result<Start, Failure> {
    let range = head_bytes + range.start..head_bytes + range.end;
    connection.send([&get_range(key, 0..head_bytes).1, &get_range(key, range).1])?;
    let Some(length @ 1..) = connection.begin_string()? else { return Ok(None) };
    let mut head = vec![0; length.min(head_bytes)];
    connection.read_exact(&mut head).and_then(|()| connection.end_string())?;
    Ok(connection.begin_string()?.map(|length| (head, length)))
}

fn get_range(key: &str, range: Range<usize>) -> (String, redis::Cmd) {
    on(key, "GETRANGE", (range.start, range.end - 1))
}
