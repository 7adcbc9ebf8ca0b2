//! Streams the objects of a JSON file: one a line, one after the other, or in an array.

use std::io::{self, BufRead, ErrorKind, Read};
use std::iter;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::text::{self, MAX_BYTES, Text};
use super::{place, plain_name};

/// One of the file's objects.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Object(Map<String, Value>);

struct Objects {
    text: Text,
    line: u64,
    /// The line of what is being read.
    start: u64,
    is_in_array: bool,
}

/// Whether a file opens as JSON does. Since it is then read again, it must be no pipe.
pub fn is_json(path: &Path) -> Result<bool> {
    text::ensure_rereadable(path)?;
    match text::peek(&mut text::open(path)?, &mut 0)? {
        None => bail!("{} is empty", path.display()),
        Some(first) => Ok(first == b'{' || first == b'['),
    }
}

/// Converts each object, given its first line. The first error is the last item.
pub fn objects<O: DeserializeOwned, T, F: FnMut(O, u64) -> Result<T>>(
    path: &Path,
    mut convert: F,
) -> Result<impl Iterator<Item = Result<T>> + use<O, T, F>> {
    let objects = Objects { text: text::open(path)?, line: 1, start: 1, is_in_array: false };
    let path = path.to_owned();
    let mut unread = Some(objects);
    Ok(iter::from_fn(move || {
        let mut objects = unread.take()?;
        let item = objects.next().transpose()?.and_then(|object| convert(object, objects.start));
        let item = item.with_context(|| place(&path, objects.start));
        unread = item.is_ok().then_some(objects);
        Some(item)
    }))
}

impl Objects {
    fn next<O: DeserializeOwned>(&mut self) -> Result<Option<O>> {
        loop {
            let byte = text::peek(&mut self.text, &mut self.line)?;
            self.start = self.line;
            match (byte, self.is_in_array) {
                (Some(b'{'), _) => return self.object().map(Some),
                (None, false) => return Ok(None),
                (None, true) => bail!("the file ends before its array does"),
                (Some(b'['), false) | (Some(b']'), true) => self.is_in_array ^= true,
                (Some(b','), _) => {}
                (Some(byte), _) => bail!("expected a JSON object, not '{}'", byte.escape_ascii()),
            }
            self.text.consume(1);
        }
    }

    fn object<O: DeserializeOwned>(&mut self) -> Result<O> {
        // An object on a short line is parsed in place, which is several times faster.
        let buffer = self.text.buffer();
        let line = &buffer[..memchr::memchr(b'\n', buffer).unwrap_or(buffer.len())];
        let mut parser = serde_json::Deserializer::from_slice(line).into_iter();
        if let Some(Ok(object)) = parser.next() {
            let bytes = parser.byte_offset();
            self.text.consume(bytes);
            return Ok(object);
        }
        let mut reader = self.take(MAX_BYTES);
        let object = O::deserialize(&mut serde_json::Deserializer::from_reader(&mut reader));
        ensure!(reader.limit() > 0, "this object is larger than {} MiB", MAX_BYTES >> 20);
        object.map_err(|error| {
            // Its own lines count from the object's first.
            let message = error.to_string();
            let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
            match self.start + error.line().saturating_sub(1) as u64 {
                _ if error.is_eof() => anyhow!("the file ends before this object does"),
                _ if cause.contains("unicode code point") => anyhow!("this is not UTF-8"),
                line if line == self.start => anyhow!("{cause} at column {}", error.column()),
                line => anyhow!("{cause} in line {line}"),
            }
        })
    }
}

/// The parser takes single bytes, and none beyond the object's end.
impl Read for Objects {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(slot) = buffer.first_mut() else { return Err(ErrorKind::InvalidInput.into()) };
        let Some(&byte) = self.text.fill_buf()?.first() else { return Ok(0) };
        self.text.consume(1);
        self.line += u64::from(byte == b'\n');
        *slot = byte;
        Ok(1)
    }
}

impl Object {
    pub fn of(value: Value) -> Option<Self> {
        if let Value::Object(map) = value { Some(Self(map)) } else { None }
    }

    pub fn keys(&self) -> Vec<&str> {
        self.0.keys().map(String::as_str).collect()
    }

    /// Takes out the value of the first of `names` that is there and not null, in any letter case.
    pub fn take(&mut self, names: &[&str]) -> Option<Value> {
        names.iter().find_map(|name| {
            let value = self.0.remove(*name).or_else(|| {
                let name = plain_name(name);
                self.0.iter_mut().find(|(key, _)| plain_name(key) == name).map(|it| it.1.take())
            });
            value.filter(|value| !value.is_null())
        })
    }
}
