//! Reads a trace in Mooncake's format: a JSON object for each request.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::json::{self, Object};
use super::number::{self, Decimals};
use super::quoted;

/// One request. Other fields are ignored.
pub struct Request {
    /// Where in the file it begins.
    pub line: u64,
    /// When it arrives, in milliseconds.
    pub timestamp: Option<f64>,
    /// The tokens of its prompt.
    pub input_length: Option<u32>,
    /// The tokens of its reply.
    pub output_length: Option<u32>,
    /// A number for each 512 tokens of its prompt. Equal numbers stand for equal prefixes.
    pub hash_ids: Vec<u64>,
}

/// A trace's requests, one at a time.
pub fn requests(path: &Path) -> Result<impl Iterator<Item = Result<Request>> + use<>> {
    json::objects(path, |mut object, line| {
        let Some(Value::Array(ids)) = object.take(&["hash_ids"]) else {
            bail!("expected a list of hash_ids, as in Mooncake's traces");
        };
        let real = |text: &str| number::real(text, Decimals::Point).context("expected a number");
        let tokens = |text: &str| number::tokens(text, Decimals::Point);
        Ok(Request {
            line,
            timestamp: field(&mut object, "timestamp", real)?,
            input_length: field(&mut object, "input_length", tokens)?,
            output_length: field(&mut object, "output_length", tokens)?,
            hash_ids: ids.iter().map(id).collect::<Result<_>>()?,
        })
    })
}

fn field<T>(
    object: &mut Object,
    name: &str,
    parse: impl Fn(&str) -> Result<T>,
) -> Result<Option<T>> {
    let Some(value) = object.take(&[name]) else { return Ok(None) };
    let text = text_of(&value);
    parse(&text).map(Some).with_context(|| format!("{name} is {}", quoted(&text)))
}

fn id(value: &Value) -> Result<u64> {
    let written = || {
        let text = text_of(value);
        let digits = text.trim().strip_suffix(".0").unwrap_or(text.trim());
        let id = digits.parse().or_else(|_| digits.parse().map(i64::cast_unsigned));
        id.ok().with_context(|| format!("hash_ids has {}, which is no whole number", quoted(&text)))
    };
    value.as_u64().map_or_else(written, Ok)
}

fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}
