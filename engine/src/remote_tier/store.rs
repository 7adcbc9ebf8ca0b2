//! What the remote tier asks of a store.

use std::io::{self, Read};
use std::ops::Range;

use crate::tier::Deadline;

/// Bytes under keys, which it may lose or damage at any time. Keys are ASCII, without spaces.
///
/// No call waits beyond its deadline, and each counts there the bytes that it moves.
pub trait RemoteStore: Send + Sync {
    /// Whether a call may succeed. A store that has failed says no until it has recovered.
    fn is_available(&self) -> bool;

    /// The first `bytes` bytes of each value that it has, or all of a shorter one.
    fn heads(
        &self,
        keys: &[String],
        bytes: usize,
        deadline: &Deadline,
    ) -> io::Result<Vec<Option<Vec<u8>>>>;

    /// Begins to read a value: a head of this size, and of what follows either all or a range,
    /// which is not empty.
    fn get(
        &self,
        key: &str,
        head_bytes: usize,
        range: Option<Range<usize>>,
        deadline: &Deadline,
    ) -> io::Result<Option<Incoming>>;

    /// Keeps a head and a body as one value. False if it has one of that key.
    fn add(&self, key: &str, head: &[u8], body: &[u8], deadline: &Deadline) -> io::Result<bool>;

    /// Writes small values, each in the place of any other of its key.
    fn replace(&self, values: &[(String, &[u8])], deadline: &Deadline) -> io::Result<()>;

    /// Marks values as used, and tells which of them it has.
    fn touch(&self, keys: &[String], deadline: &Deadline) -> io::Result<Vec<bool>>;

    /// Drops those of the values that it has.
    fn remove(&self, keys: &[String], deadline: &Deadline) -> io::Result<()>;
}

/// A value on its way from a store. Its head and its body are cut short where it ends.
pub struct Incoming {
    pub head: Vec<u8>,
    pub body_bytes: usize,
    /// It may be left unread.
    pub body: Box<dyn ValueBody>,
}

/// The bytes behind a value's head.
pub trait ValueBody: Read {
    /// Takes the next bytes without a copy, if they lie in memory already.
    fn read_in_place(&mut self, _count: usize) -> Option<&[u8]> {
        None
    }
}
