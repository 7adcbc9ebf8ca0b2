//! Reads dates and times, as programs write them and spreadsheets rewrite them.

use std::fmt;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::number::{self, Decimals};

const SECOND: i64 = 1_000_000;
const DAY: i64 = 86_400 * SECOND;
/// The start of the year 10000, in seconds.
const END_OF_TIME: f64 = 253_402_300_800.0;
/// A spreadsheet's number for the first day of 1970.
const SERIAL_1970: f64 = 25_569.0;
const MONTHS: [&str; 12] =
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
const NO_SUCH_DATE: &str = "there is no such date from 1970 on";
const EXPECTED_DATE: &str = "expected a date such as 2023-08-21";
const EXPECTED: &str = "expected a date or time such as 2023-08-21 13:05:59.25, or seconds";

/// How a date with its year at the end begins.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

/// A date, a time of day, or both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Moment {
    /// The date as it was written, in days from 1970.
    pub day: Option<i64>,
    /// Microseconds from that day's start in UTC. A time zone can take them out of the day.
    pub clock: i64,
}

impl Moment {
    /// Reads a date, a time, both, or a number of seconds from 1970.
    pub fn parse(text: &str, order: Option<DateOrder>) -> Result<Self> {
        let text = text.trim();
        let Some(colon) = text.find(':') else {
            if let Some(number) = number::real(text, Decimals::Unknown) {
                return Self::of_number(number);
            }
            ensure!(parts(text).is_some(), EXPECTED);
            return Ok(Self { day: Some(day(text, order)?), clock: 0 });
        };
        let date = text[..colon].trim_end_matches(|it: char| it.is_ascii_digit());
        let clock = clock(&text[date.len()..]).context(EXPECTED)?;
        let date = date.trim_end_matches(|it: char| it.is_whitespace() || "Tt,".contains(it));
        Ok(Self { day: (!date.is_empty()).then(|| day(date, order)).transpose()?, clock })
    }

    /// Reads a date, which may also be eight digits or have a time, into days from 1970.
    pub fn parse_date(text: &str, order: Option<DateOrder>) -> Result<i64> {
        let text = text.trim();
        match text
            .split_at_checked(4)
            .and_then(|(year, rest)| Some((year, rest.split_at_checked(2)?)))
        {
            _ if text.contains(':') => Self::parse(text, order)?.day.context(EXPECTED_DATE),
            Some((year, (month, day))) if text.len() == 8 && text.parse::<u32>().is_ok() => {
                days(year, month, day).context(NO_SUCH_DATE)
            }
            _ => day(text, order),
        }
    }

    /// Seconds, or the milli-, micro- or nanoseconds that a number too large for those must be.
    pub fn of_number(number: f64) -> Result<Self> {
        let mut readings = [1.0, 1e3, 1e6, 1e9].into_iter().map(|unit| number / unit);
        Self::of_seconds(readings.find(|seconds| *seconds < 1e11).unwrap_or(number))
    }

    pub fn of_seconds(seconds: f64) -> Result<Self> {
        ensure!((0.0..END_OF_TIME).contains(&seconds), "expected a time from 1970 to 9999");
        let micros = (seconds * 1e6).round() as i64;
        Ok(Self { day: Some(micros / DAY), clock: micros % DAY })
    }

    /// What a spreadsheet stores: days from 1900, or below 1 a time of day.
    pub fn of_serial(days: f64) -> Result<Self> {
        let millis = (days.fract() * 86_400_000.0).round() as i64;
        let day = if (0.0..1.0).contains(&days) {
            None
        } else {
            Self::of_seconds((days.floor() - SERIAL_1970) * 86_400.0)?.day
        };
        Ok(Self { day, clock: millis * 1000 })
    }

    /// Microseconds from 1970.
    pub fn micros(self) -> i64 {
        self.day.unwrap_or(0) * DAY + self.clock
    }

    /// Microseconds from `earlier` on. If that has no date, only the times of day count.
    pub fn since(self, earlier: Self) -> i64 {
        if earlier.day.is_some() {
            self.micros() - earlier.micros()
        } else {
            self.clock - earlier.clock
        }
    }

    /// A day from 1970 as its date.
    pub fn date(day: i64) -> String {
        Self { day: Some(day), clock: 0 }.to_string()[..10].into()
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = (self.micros() / SECOND).clamp(0, END_OF_TIME as i64 - 1) as u64;
        let text = humantime::format_rfc3339(UNIX_EPOCH + Duration::from_secs(seconds)).to_string();
        let (date, clock) = (&text[..10], &text[11..19]);
        if self.day.is_some() { write!(f, "{date} {clock}") } else { write!(f, "{clock}") }
    }
}

/// Reads `H:MM[:SS[.fff]]`, with AM or PM, and with a zone.
fn clock(text: &str) -> Option<i64> {
    let end = text.find(|it: char| !it.is_ascii_digit() && !":.,".contains(it));
    let (digits, suffix) = text.split_at(end.unwrap_or(text.len()));
    let mut parts = digits.splitn(3, ':');
    let (mut hour, minute): (u8, u8) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
    let second: f64 = parts.next().map_or(Some(0.0), |it| it.replace(',', ".").parse().ok())?;

    let suffix = suffix.trim().to_ascii_lowercase().replace('.', "");
    let mut zone = suffix.as_str();
    for (half, start) in [("am", 0), ("pm", 12)] {
        if let Some(rest) = zone.strip_prefix(half) {
            (hour, zone) = ((hour <= 12).then_some(hour % 12 + start)?, rest.trim());
        }
    }
    let zone = ["z", "utc", "gmt"].iter().find_map(|it| zone.strip_prefix(it)).unwrap_or(zone);
    let ahead = match (zone.len(), zone.replace(':', "").parse::<i16>()) {
        (0, _) => 0,
        (..=3, Ok(hours)) if zone.starts_with(['+', '-']) => hours * 60,
        (..=6, Ok(both)) if zone.starts_with(['+', '-']) => both / 100 * 60 + both % 100,
        _ => return None,
    };
    let minutes = i64::from(hour) * 60 + i64::from(minute) - i64::from(ahead);
    let micros = minutes * 60 * SECOND + (second * 1e6).round() as i64;
    (hour < 24 && minute < 60 && second < 61.0).then_some(micros)
}

/// Reads a date into days from 1970.
fn day(text: &str, order: Option<DateOrder>) -> Result<i64> {
    let [a, b, c] = parts(text).context(EXPECTED_DATE)?;
    let is_name = |part: &str| part.starts_with(char::is_alphabetic);
    let (day_first, month_first) = (|| days(c, b, a), || days(c, a, b));
    let day = match order {
        _ if a.len() == 4 && !is_name(a) => days(a, b, c),
        _ if is_name(a) => month_first(),
        _ if is_name(b) => day_first(),
        Some(DateOrder::DayFirst) => day_first(),
        Some(DateOrder::MonthFirst) => month_first(),
        // No country that writes points puts the month first.
        None if text.contains('.') => day_first(),
        None => match (day_first(), month_first()) {
            (Some(one), Some(other)) if one != other => {
                let dates = Ambiguous([one, other].map(Moment::date));
                bail!(dates)
            }
            (one, other) => one.or(other),
        },
    };
    day.context(NO_SUCH_DATE)
}

/// The three words or numbers of a date.
fn parts(text: &str) -> Option<[&str; 3]> {
    let mut parts = text.split(|it: char| !it.is_alphanumeric()).filter(|part| !part.is_empty());
    let three = [parts.next()?, parts.next()?, parts.next()?];
    parts.next().is_none().then_some(three)
}

/// A date that reads both ways.
#[derive(Debug, thiserror::Error)]
#[error("that may be {} or {}: write it so", .0[0], .0[1])]
pub struct Ambiguous([String; 2]);

fn days(year: &str, month: &str, day: &str) -> Option<i64> {
    let year = match (year.len(), year.parse::<u16>().ok()?) {
        (2, year @ 70..) => 1900 + year,
        (2, year) => 2000 + year,
        (_, year) => year,
    };
    let named = || {
        let name = month.get(..3)?;
        Some(1 + MONTHS.iter().position(|it| it.eq_ignore_ascii_case(name))?)
    };
    let (month, day): (usize, u8) = (month.parse().ok().or_else(named)?, day.parse().ok()?);
    let start = humantime::parse_rfc3339(&format!("{year:04}-{month:02}-{day:02}T00:00:00Z"));
    Some(start.ok()?.duration_since(UNIX_EPOCH).ok()?.as_secs() as i64 / 86_400)
}
