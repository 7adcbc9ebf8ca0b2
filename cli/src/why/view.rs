//! The report of `kvkeep why`, for people.

use std::fmt;
use std::time::UNIX_EPOCH;

use indicatif::HumanCount;
use unicode_width::UnicodeWidthStr;

use super::Report;
use super::contrast::{Contrast, for_terminal};
use super::groups::{Cost, Group};
use crate::output::printable;
use crate::units::{Age, Count};

const MAX_GROUPS: usize = 10;
/// The characters that are shown on either side of a difference.
const CONTEXT: usize = 40;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for group in self.misses.iter().take(MAX_GROUPS) {
            writeln!(f, "{group}\n")?;
        }
        if self.misses.len() > MAX_GROUPS {
            let more = Count((self.misses.len() - MAX_GROUPS) as u64, "cheaper cause");
            writeln!(f, "--json also lists {more}.")?;
        }
        let dir = printable(&self.dir);
        match (self.misses.len(), self.new_text.requests) {
            (0, 0) => write!(f, "No misses are recorded in {dir}."),
            (_, 0) => write!(f, "No other misses are recorded in {dir}."),
            _ => write!(f, "Text that was new to {dir}: {}.", self.new_text),
        }
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} lost, ", self.reason, self.cost)?;
        match (self.first_token, self.last_token) {
            (first, last) if first < last => writeln!(f, "at tokens {first} to {last}")?,
            (token, _) if self.cost.requests > 1 => writeln!(f, "all at token {token}")?,
            (token, _) => writeln!(f, "at token {token}")?,
        }
        let age = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64() - self.latest;
        writeln!(f, "  model   {}, last {} ago", printable(&self.model), Age(age as u64))?;
        if let Some(detail) = &self.detail {
            writeln!(f, "  detail  {}", printable(detail))?;
        }
        if let Some(contrast) = &self.difference {
            writeln!(f, "{contrast}")?;
        }
        write!(f, "  remedy  {}", self.remedy)
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let requests = Count(self.requests, "request");
        let decimals = if self.time_s < 1.0 { 3 } else { 1 };
        write!(f, "{requests}, {} tokens and {:.decimals$} s", HumanCount(self.tokens), self.time_s)
    }
}

impl fmt::Display for Contrast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = self.before.char_indices().nth_back(CONTEXT - 1).map_or(0, |(at, _)| at);
        let before = for_terminal(&self.before[start..]);
        for (name, side) in [("old", &self.old), ("new", &self.new)] {
            match side.as_ref().map(|text| String::from_iter(text.chars().take(CONTEXT))) {
                Some(after) => writeln!(f, "  {name}     {before}{}", for_terminal(&after))?,
                None => writeln!(f, "  {name}     (not in the folder)")?,
            }
        }
        write!(f, "          {}^", " ".repeat(before.width()))
    }
}
