//! Finds the lengths and times of requests in the columns of a CSV file.

use std::cell::OnceCell;
use std::iter;
use std::path::Path;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};

use super::table::Table;
use super::time::{Ambiguous, DateOrder, Moment};
use super::trace::{Fields, Record, Records};
use super::{number, plain_name};

/// The names that each column goes by, the usual ones first.
const PROMPT: &[&str] = &[
    "num_prefill_tokens",
    "PromptTokenCount",
    "ContextTokens",
    "prompt_tokens",
    "prefill_tokens",
    "input_tokens",
    "input_length",
    "request_tokens",
];
const OUTPUT: &[&str] = &[
    "num_decode_tokens",
    "CompletionTokenCount",
    "GeneratedTokens",
    "output_tokens",
    "decode_tokens",
    "completion_tokens",
    "output_length",
    "response_tokens",
];
const TIME: &[&str] =
    &["arrival_time", "Time", "timestamp", "datetime", "arrived_at", "arrival_ms"];
const DATE: &[&str] = &["Date"];

/// A CSV file, and where in its rows things are.
pub struct Csv {
    table: Table,
    lengths: Option<[usize; 2]>,
    time: Option<usize>,
    date: Option<usize>,
    /// Whether the first row's time is a bare number.
    is_numeric: OnceCell<bool>,
}

/// The column of the first of `names` that is there. A unit in brackets may follow a name.
fn column(header: &[String], names: &[&str]) -> Option<usize> {
    let bare = |name: &String| plain_name(name.split(['(', '[']).next().unwrap_or(name));
    let header = Vec::from_iter(header.iter().map(bare));
    names
        .iter()
        .map(|name| plain_name(name))
        .find_map(|name| header.iter().position(|it| *it == name))
}

fn missing(table: &Table, names: &[&str]) -> Error {
    anyhow!("{}: the header has no column {}", table.place(), names[..2].join(" or "))
}

impl Csv {
    pub fn open(path: &Path) -> Result<Self> {
        let columns = |header: &[String]| [PROMPT, OUTPUT, TIME, DATE].map(|it| column(header, it));
        let table = Table::open(path, |header| columns(header).iter().flatten().count())?;
        let table = table.with_context(|| {
            format!(
                "{} has no header with the columns of a trace: num_prefill_tokens and \
                 num_decode_tokens; arrival_time; or Date, Time, PromptTokenCount and \
                 CompletionTokenCount",
                path.display()
            )
        })?;
        let [prompt, output, time, date] = columns(table.header());
        if prompt.is_some() != output.is_some() {
            return Err(missing(&table, if prompt.is_some() { OUTPUT } else { PROMPT }));
        }
        Ok(Self {
            table,
            lengths: prompt.zip(output).map(Into::into),
            time,
            date,
            is_numeric: OnceCell::new(),
        })
    }

    /// What its columns offer.
    pub fn fields(&self) -> Fields {
        Fields { lengths: self.lengths.is_some(), times: self.time.is_some() }
    }

    pub fn records(
        path: &Path,
        fields: Fields,
        order: Option<DateOrder>,
        is_filtered: bool,
    ) -> Result<Records> {
        let mut csv = Self::open(path)?;
        if fields.lengths && csv.lengths.is_none() {
            return Err(missing(&csv.table, PROMPT));
        } else if fields.times && csv.time.is_none() {
            return Err(missing(&csv.table, TIME));
        }
        let order = match order {
            None if fields.times => Self::open(path)?.date_order(is_filtered)?,
            order => order,
        };
        let mut next = move || csv.table.advance()?.then(|| csv.record(fields, order)).transpose();
        Ok(Box::new(iter::from_fn(move || next().transpose())))
    }

    fn record(&self, fields: Fields, order: Option<DateOrder>) -> Result<Record> {
        let mut record = Record { line: self.table.line, ..Record::default() };
        if fields.times {
            record.time = self.time(order)?;
        }
        if let Some([prompt, output]) = self.lengths.filter(|_| fields.lengths) {
            let tokens = |text: &str| number::tokens(text, self.table.decimals);
            (record.prompt, record.output) =
                (self.table.get(prompt, tokens)?, self.table.get(output, tokens)?);
        }
        Ok(record)
    }

    fn time(&self, order: Option<DateOrder>) -> Result<Moment> {
        let Some(column) = self.time else { return Ok(Moment::default()) };
        let number = |text: &str| number::real(text, self.table.decimals);
        let date = |text: &str| match number(text) {
            Some(serial) if serial < 1e7 => {
                Moment::of_serial(serial).map(|date| (date.day, Some(serial)))
            }
            _ => Moment::parse_date(text, order).map(|day| (Some(day), None)),
        };
        let date = self.date.map(|column| self.table.get(column, date)).transpose()?;
        let (day, serial) = date.unwrap_or_default();

        self.table.get(column, |text| {
            let name = &self.table.header()[column];
            let number = number(text);
            let is_numeric = *self.is_numeric.get_or_init(|| number.is_some());
            ensure!(
                is_numeric == number.is_some(),
                "expected {}, as in the first row",
                if is_numeric { "a number" } else { "a date or time" }
            );
            let time = match (number, serial) {
                (None, _) => Moment::parse(text, order)?,
                // Where the date is a spreadsheet's number, so is the time.
                (Some(days), Some(date)) if days < 1.0 || days.floor() == date.floor() => {
                    Moment::of_serial(days)?
                }
                (Some(millis), _) if plain_name(name).ends_with("ms") => {
                    Moment::of_seconds(millis / 1e3)?
                }
                (Some(seconds), _) => Moment::of_number(seconds)?,
            };
            // A time of day, or seconds from midnight, belong to the row's date.
            let is_dated = time.day.is_some_and(|day| day > 0);
            Ok(Moment { day: if is_dated { time.day } else { day.or(time.day) }, ..time })
        })
    }

    /// Reads on until a date shows whether the day or the month comes first.
    fn date_order(mut self, is_filtered: bool) -> Result<Option<DateOrder>> {
        let mut doubt = None;
        let (mut first_day, mut spans_days) = (None, false);
        while self.table.advance()? {
            let orders = [DateOrder::DayFirst, DateOrder::MonthFirst];
            let time = match (orders.map(|order| self.time(Some(order))), self.time(None)) {
                ([Ok(_), Err(_)], _) => return Ok(Some(DateOrder::DayFirst)),
                ([Err(_), Ok(_)], _) => return Ok(Some(DateOrder::MonthFirst)),
                ([Ok(time), _], Err(error)) if error.is::<Ambiguous>() => {
                    doubt.get_or_insert(error);
                    time
                }
                (_, time) => time?,
            };
            spans_days |= *first_day.get_or_insert(time.day) != time.day;
            // Only dates such as 1/1/2024 read the same both ways and leave the question open.
            let is_open = |text: &str| Ok(is_year_last(text));
            let mut columns = self.date.into_iter().chain(self.time);
            if !columns.any(|column| self.table.get(column, is_open).unwrap_or(false)) {
                return Ok(None);
            }
        }
        match doubt {
            Some(error) if is_filtered || spans_days => {
                bail!("{error:#}, or give --date-order day-first or month-first")
            }
            _ => Ok(Some(DateOrder::DayFirst)),
        }
    }
}

/// Whether the text opens like `1/2/2024` or `01-02-24`.
fn is_year_last(text: &str) -> bool {
    let rest = text.trim_start_matches(|it: char| it.is_ascii_digit());
    text.len() - rest.len() <= 2 && rest.starts_with(['/', '-'])
}
