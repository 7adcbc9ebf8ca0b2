//! Reads the lengths and times of requests, from a CSV file or from a Mooncake trace.

use std::path::Path;

use anyhow::{Context, Result};

use super::csv_trace::Csv;
use super::time::{DateOrder, Moment};
use super::{json, mooncake, place};

/// The parts of a request that a trace has, or that are read from it.
#[derive(Clone, Copy, PartialEq)]
pub struct Fields {
    pub lengths: bool,
    pub times: bool,
}

/// What a trace offers.
#[derive(Clone, Copy)]
pub struct Shape {
    pub fields: Fields,
    /// Whether it is in Mooncake's format.
    pub has_blocks: bool,
}

/// One request. What was not asked for is zero.
#[derive(Default)]
pub struct Record {
    pub line: u64,
    pub time: Moment,
    pub prompt: u32,
    pub output: u32,
    /// An id for each block of its prompt.
    pub blocks: Option<Vec<u64>>,
}

pub(super) type Records = Box<dyn Iterator<Item = Result<Record>> + Send>;

impl Shape {
    pub fn of(path: &Path) -> Result<Self> {
        if !json::is_json(path)? {
            return Ok(Self { fields: Csv::open(path)?.fields(), has_blocks: false });
        }
        let first = mooncake::requests(path)?.next().transpose()?;
        let times = first.is_some_and(|request| request.timestamp.is_some());
        Ok(Self { fields: Fields { lengths: true, times }, has_blocks: true })
    }
}

/// The file's requests. `is_filtered` says that their dates matter, and not only their gaps.
pub fn records(
    path: &Path,
    fields: Fields,
    order: Option<DateOrder>,
    is_filtered: bool,
) -> Result<Records> {
    if json::is_json(path)? {
        let (requests, path) = (mooncake::requests(path)?, path.to_owned());
        return Ok(Box::new(requests.map(move |request| {
            let (line, request) = request.map(|request| (request.line, request))?;
            of_mooncake(request, fields).with_context(|| place(&path, line))
        })));
    }
    Csv::records(path, fields, order, is_filtered)
}

fn of_mooncake(request: mooncake::Request, fields: Fields) -> Result<Record> {
    let mut record = Record { line: request.line, ..Record::default() };
    if fields.times {
        let millis = request.timestamp.context("timestamp is missing")?;
        record.time = Moment::of_seconds(millis / 1e3).context(format!("timestamp is {millis}"))?;
    }
    if fields.lengths {
        record.prompt = request.input_length.context("input_length is missing")?;
        record.output = request.output_length.context("output_length is missing")?;
        record.blocks = Some(request.hash_ids);
    }
    Ok(record)
}
