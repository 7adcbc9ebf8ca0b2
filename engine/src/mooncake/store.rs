//! Each operation of a store in calls to the bridge.

use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use super::channel::{Channel, EXISTS, failure};
use super::memory::MEMORY_BYTES;
use super::{Mooncake, PooledChannel};
use crate::remote_tier::store::{Incoming, RemoteStore, ValueBody};
use crate::tier::Deadline;

/// A value moves in steps of this size. A deadline sees progress only when one is complete.
const STEP_BYTES: usize = 4 << 20;
/// Mooncake's TCP transport queues no more transfers for a peer.
const MAX_RANGES: usize = 1024;
/// Room comes only a while after it was asked for: the master evicts in the background, and when it
/// has restarted, it is given memory with each process's next heartbeat.
const ROOM_WAIT: Duration = Duration::from_secs(2);
const ROOM_POLL: Duration = Duration::from_millis(20);

/// The rest of a value, which is fetched step by step.
struct Body {
    pooled: PooledChannel,
    key: String,
    /// The value's bytes that the channel's memory holds.
    held: Range<usize>,
    left: Range<usize>,
}

impl RemoteStore for Mooncake {
    fn is_available(&self) -> bool {
        self.prober.is_available()
    }

    fn heads(
        &self,
        keys: &[String],
        bytes: usize,
        deadline: &Deadline,
    ) -> io::Result<Vec<Option<Vec<u8>>>> {
        let bytes = bytes.min(MEMORY_BYTES);
        let mut heads = Vec::new();
        for keys in keys.chunks(MAX_RANGES.min(MEMORY_BYTES / bytes)) {
            self.channel(deadline)?.with(|channel| {
                let sizes = channel.call("read", &each(keys, 0..bytes))?;
                for (size, place) in sizes.into_iter().zip(channel.memory.chunks(bytes)) {
                    let head = place[..usize::try_from(size).unwrap_or(0).min(bytes)].to_vec();
                    channel.socket.advance(head.len());
                    heads.push(Some(head).filter(|head| !head.is_empty()));
                }
                Ok(())
            })?;
        }
        Ok(heads)
    }

    fn get(
        &self,
        key: &str,
        head_bytes: usize,
        range: Option<Range<usize>>,
        deadline: &Deadline,
    ) -> io::Result<Option<Incoming>> {
        let Range { start, end } = range.unwrap_or(0..usize::MAX - head_bytes);
        let pooled = self.channel(deadline)?;
        let mut body = Body { pooled, key: key.into(), held: 0..0, left: 0..head_bytes };
        let with_head = if start == 0 { end.min(STEP_BYTES) } else { 0 };
        let Some(size) = body.fetch(0..head_bytes + with_head)? else { return Ok(None) };
        let mut head = vec![0; size.min(head_bytes)];
        body.read_exact(&mut head)?;
        body.left = size.min(head_bytes + start)..size.min(head_bytes + end);
        Ok(Some(Incoming { head, body_bytes: body.left.len(), body: Box::new(body) }))
    }

    fn add(&self, key: &str, head: &[u8], body: &[u8], deadline: &Deadline) -> io::Result<bool> {
        let began = Instant::now();
        let patience = ROOM_WAIT.min(deadline.transfer().time_left().unwrap_or_default() / 2);
        loop {
            let copies = self.channel(deadline)?.with(|channel| put(channel, key, head, body));
            let is_full = copies.as_ref().is_err_and(|it| it.kind() == ErrorKind::StorageFull);
            if !is_full || self.is_full.load(Relaxed) || began.elapsed() > patience {
                self.is_full.store(is_full, Relaxed);
                return Ok(copies?.inspect(|&copies| self.prober.check_replicas(copies)).is_some());
            }
            thread::sleep(ROOM_POLL);
        }
    }

    fn replace(&self, values: &[(String, &[u8])], deadline: &Deadline) -> io::Result<()> {
        for values in values.chunks(MAX_RANGES) {
            let ranges = Vec::from_iter(values.iter().map(|(key, value)| (&**key, 0..value.len())));
            let bytes = Vec::from_iter(values.iter().map(|(_, value)| *value)).concat();
            (bytes.len() <= MEMORY_BYTES).then_some(()).ok_or(ErrorKind::FileTooLarge)?;
            self.channel(deadline)?.with(|channel| {
                channel.memory[..bytes.len()].copy_from_slice(&bytes);
                channel.socket.advance(bytes.len());
                channel.call("replace", &ranges)
            })?;
        }
        Ok(())
    }

    fn touch(&self, keys: &[String], deadline: &Deadline) -> io::Result<Vec<bool>> {
        Ok(self.ask_master("touch", keys, deadline)?.iter().map(|reply| *reply > 0).collect())
    }

    fn remove(&self, keys: &[String], deadline: &Deadline) -> io::Result<()> {
        self.ask_master("remove", keys, deadline).map(drop)
    }
}

impl Mooncake {
    fn ask_master(&self, verb: &str, keys: &[String], deadline: &Deadline) -> io::Result<Vec<i64>> {
        self.channel(deadline)?.with(|channel| channel.call(verb, &each(keys, 0..0)))
    }
}

/// Writes a new value, and returns the number of its copies. `None` if the key is taken.
pub fn put(channel: &mut Channel, key: &str, head: &[u8], body: &[u8]) -> io::Result<Option<i64>> {
    let accepted = |reply: i64| if reply < 0 { Err(failure(reply)) } else { Ok(reply) };
    match channel.call_one("begin", key, 0..head.len() + body.len())? {
        EXISTS => return Ok(None),
        reply => accepted(reply)?,
    };
    let mut written = 0;
    for step in head.chunks(STEP_BYTES).chain(body.chunks(STEP_BYTES)) {
        channel.memory[..step.len()].copy_from_slice(step);
        accepted(channel.call_one("write", key, written..written + step.len())?)?;
        channel.socket.advance(step.len());
        written += step.len();
    }
    accepted(channel.call_one("commit", key, 0..0)?).map(Some)
}

fn each(keys: &[String], range: Range<usize>) -> Vec<(&str, Range<usize>)> {
    keys.iter().map(|key| (&**key, range.clone())).collect()
}

impl Body {
    /// Brings some of the value's bytes into the memory, and returns its size if it is there.
    fn fetch(&mut self, range: Range<usize>) -> io::Result<Option<usize>> {
        self.pooled.with(|channel| {
            let size = usize::try_from(channel.call_one("read", &self.key, range.clone())?).ok();
            self.held = range.start..range.end.min(size.unwrap_or(0));
            channel.socket.advance(self.held.len());
            Ok(size)
        })
    }

    /// The next bytes, as far as one step has them. A value that has gone meanwhile ends early.
    fn next_step(&mut self) -> io::Result<Range<usize>> {
        let Range { start, end } = self.left;
        if start < end && !self.held.contains(&start) {
            self.fetch(start..end.min(start + STEP_BYTES))?;
        }
        Ok(start..end.min(self.held.end).max(start))
    }

    /// Takes some of those.
    fn take_held(&mut self, count: usize) -> Option<&[u8]> {
        let offset = self.left.start.saturating_sub(self.held.start);
        self.left.start += count;
        self.pooled.channel.as_ref()?.memory.get(offset..offset + count)
    }
}

impl Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = buffer.len().min(self.next_step()?.len());
        let bytes = self.take_held(count).ok_or(ErrorKind::UnexpectedEof)?;
        buffer[..count].copy_from_slice(bytes);
        Ok(count)
    }
}

impl ValueBody for Body {
    fn read_in_place(&mut self, count: usize) -> Option<&[u8]> {
        (count <= self.next_step().ok()?.len()).then(|| self.take_held(count))?
    }
}
