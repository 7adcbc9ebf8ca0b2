//! The flags that describe a workload. A config file's values go through the same parsers.

use std::path::PathBuf;

use clap::ValueEnum;
use serde::Serialize;

use crate::bench::input::number::MAX_TOKENS;
use crate::bench::input::time::{DateOrder, Moment};

/// The most requests of a run, whose results are all kept.
pub const MAX_REQUESTS: u64 = 10_000_000;

/// The workload's flags. None has a default here, since a config file comes before that.
#[derive(Clone, Default, Serialize, clap::Args)]
#[group(id = "workload")]
#[command(next_help_heading = "Workload", allow_negative_numbers = true)]
#[serde(rename_all = "kebab-case")]
pub struct Args {
    /// Settings of the Sarathi benchmark, in YAML. Flags override them
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub(super) config: Option<PathBuf>,

    /// What the workload repeats from [default: 42]
    #[arg(long, value_name = "S", value_parser = parse_seed)]
    pub(super) seed: Option<u64>,

    /// How many requests to send [default: 64, or all of a trace]
    #[arg(long, value_name = "N", value_parser = parse_requests)]
    pub(super) requests: Option<u64>,

    /// How long prompts and replies are [default: fixed, or what the flags below imply]
    #[arg(long, value_name = "KIND", ignore_case = true)]
    pub(super) lengths: Option<LengthKind>,

    /// The prompt's length, for fixed lengths [default: 4096]
    #[arg(long, alias = "prefill-tokens", value_name = "N", value_parser = parse_tokens)]
    pub(super) prompt_tokens: Option<u32>,

    /// The reply's length, for fixed lengths and data sets [default: 512]
    #[arg(long, alias = "decode-tokens", value_name = "N", value_parser = parse_tokens)]
    pub(super) output_tokens: Option<u32>,

    /// The least tokens of prompt and reply together [default: 1024]; in a file, of the prompt
    #[arg(long, alias = "min-tokens", value_name = "N", value_parser = parse_least)]
    pub(super) min_length: Option<u32>,

    /// The most tokens of prompt and reply together [default: 4096]. It trims a trace, and
    /// filters a data set
    #[arg(long, value_name = "N", value_parser = parse_tokens)]
    pub(super) max_length: Option<u32>,

    /// The most tokens of any reply
    #[arg(long, value_name = "N", value_parser = parse_tokens)]
    pub(super) max_tokens: Option<u32>,

    /// Prompt tokens for each reply token, for uniform and zipf lengths [default: 20]
    #[arg(long, value_name = "R", value_parser = parse_factor)]
    pub(super) prefill_to_decode_ratio: Option<f64>,

    /// The skew of zipf lengths [default: 0.6]
    #[arg(long, value_name = "F", value_parser = parse_theta)]
    pub(super) theta: Option<f64>,

    /// Spread the likely zipf lengths over the range, instead of at its start
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = parse_switch)]
    pub(super) scramble: Option<bool>,

    /// The share of each prompt that is a prefix common to all, from 0 to 1 [default: 0]
    #[arg(long, alias = "shared-prefix", value_name = "F", value_parser = parse_share)]
    pub(super) prefix_share: Option<f64>,

    /// When requests arrive [default: static, or what the flags below imply]
    #[arg(long, value_name = "KIND", ignore_case = true)]
    pub(super) arrivals: Option<ArrivalKind>,

    /// Requests a second, for poisson and gamma arrivals [default: 1]
    #[arg(long, value_name = "Q", value_parser = parse_factor)]
    pub(super) qps: Option<f64>,

    /// The gaps' standard deviation over their mean, for gamma arrivals [default: 0.5]
    #[arg(long, value_name = "F", value_parser = parse_cv)]
    pub(super) cv: Option<f64>,

    /// A trace to replay: a CSV file, or JSON lines in Mooncake's format
    #[arg(long, alias = "trace-file", value_name = "FILE")]
    pub(super) trace: Option<PathBuf>,

    /// A trace to take only the lengths from, shuffled and cycled
    #[arg(long, value_name = "FILE")]
    pub(super) lengths_file: Option<PathBuf>,

    /// A trace to take only the arrivals from
    #[arg(long, value_name = "FILE")]
    pub(super) arrivals_file: Option<PathBuf>,

    /// Take only this day of a trace
    #[arg(long, value_name = "YYYY-MM-DD", value_parser = parse_date)]
    pub(super) date: Option<i64>,

    /// Take a trace from this date and time, time of day, or second on
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    pub(super) start_time: Option<Moment>,

    /// Take a trace up to this time
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    pub(super) end_time: Option<Moment>,

    /// How to read a trace's 01/02/2024, where none of its dates tells
    #[arg(long, value_name = "ORDER", value_parser = parse_date_order)]
    pub(super) date_order: Option<DateOrder>,

    /// Multiply a trace's prompt lengths by this [default: 1]
    #[arg(long, alias = "prefill-scale-factor", value_name = "F", value_parser = parse_factor)]
    pub(super) prompt_scale: Option<f64>,

    /// Multiply a trace's reply lengths by this [default: 1]
    #[arg(long, alias = "decode-scale-factor", value_name = "F", value_parser = parse_factor)]
    pub(super) output_scale: Option<f64>,

    /// Multiply the gaps between a trace's arrivals by this [default: 1]
    #[arg(long, alias = "time-scale-factor", value_name = "F", value_parser = parse_time_scale)]
    pub(super) time_scale: Option<f64>,

    /// The tokens that one of a Mooncake trace's hash_ids stands for [default: 512]
    #[arg(long, value_name = "N", value_parser = parse_tokens)]
    pub(super) trace_block_size: Option<u32>,

    /// Conversations in ShareGPT's format, or with --request-from-text any text
    #[arg(long, value_name = "FILE", conflicts_with_all = ["lengths_file", "prompt_tokens"])]
    pub(super) dataset: Option<PathBuf>,

    /// Send the whole of --dataset as the prompt of every request
    #[arg(long, requires = "dataset")]
    pub(super) request_from_text: bool,

    /// Send every user turn of a conversation with its history, instead of only the first
    #[arg(long, requires = "dataset", conflicts_with = "request_from_text")]
    pub(super) multi_turn: bool,

    /// How many conversations take turns, with --multi-turn [default: 8]
    #[arg(long, value_name = "N", requires = "multi_turn", value_parser = parse_conversations)]
    pub(super) conversations: Option<usize>,

    /// Send a system prompt under its own role, instead of at the head of the first user turn
    #[arg(long, requires = "dataset", conflicts_with = "request_from_text")]
    pub(super) system_role: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
pub enum LengthKind {
    /// --prompt-tokens and --output-tokens
    Fixed,
    /// Any total from --min-length to --max-length
    Uniform,
    /// The same range, with the short ones more likely
    Zipf,
    /// Those of --lengths-file or --trace
    Trace,
}

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
pub enum ArrivalKind {
    /// All at once
    Static,
    /// Independently, at --qps
    Poisson,
    /// At --qps, as evenly or as much in bursts as --cv says
    Gamma,
    /// Those of --arrivals-file or --trace
    Trace,
}

type Parsed<T> = Result<T, String>;

pub fn parse_within(text: &str, least: f64, most: f64) -> Parsed<f64> {
    let number = text.trim().parse().ok().filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| format!("expected a number from {least} to {most}"))
}

pub fn parse_whole(text: &str, least: u64, most: u64) -> Parsed<u64> {
    let number = parse_within(text, least as f64, most as f64).ok().filter(|it| it.fract() == 0.0);
    number.map(|it| it as u64).ok_or(format!("expected a whole number from {least} to {most}"))
}

pub fn parse_seed(text: &str) -> Parsed<u64> {
    text.trim().parse().or(Err(format!("expected a whole number from 0 to {}", u64::MAX)))
}

pub fn parse_requests(text: &str) -> Parsed<u64> {
    parse_whole(text, 1, MAX_REQUESTS)
}

pub fn parse_tokens(text: &str) -> Parsed<u32> {
    parse_whole(text, 1, MAX_TOKENS.into()).map(|tokens| tokens as u32)
}

pub fn parse_least(text: &str) -> Parsed<u32> {
    parse_whole(text, 0, MAX_TOKENS.into()).map(|tokens| tokens as u32)
}

fn parse_conversations(text: &str) -> Parsed<usize> {
    parse_whole(text, 1, 100_000).map(|count| count as usize)
}

pub fn parse_factor(text: &str) -> Parsed<f64> {
    parse_within(text, 1e-6, 1e6)
}

pub fn parse_time_scale(text: &str) -> Parsed<f64> {
    parse_within(text, 0.0, 1e6)
}

pub fn parse_theta(text: &str) -> Parsed<f64> {
    parse_within(text, 0.0, 10.0)
}

pub fn parse_cv(text: &str) -> Parsed<f64> {
    parse_within(text, 0.0, 100.0)
}

fn parse_share(text: &str) -> Parsed<f64> {
    let share = match text.trim().strip_suffix('%') {
        Some(percent) => parse_within(percent, 0.0, 100.0).map(|percent| percent / 100.0),
        None => parse_within(text, 0.0, 1.0),
    };
    share.or(Err("expected a share from 0 to 1, such as 0.8 or 80%".into()))
}

pub fn parse_switch(text: &str) -> Parsed<bool> {
    match text.trim().to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("expected true or false".into()),
    }
}

pub fn parse_choice<T: ValueEnum>(text: &str) -> Parsed<T> {
    T::from_str(text.trim(), true).map_err(|_| {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        let names: Vec<_> = values.map(|value| value.get_name().to_owned()).collect();
        format!("expected one of {}", names.join(", "))
    })
}

fn parse_date_order(text: &str) -> Parsed<DateOrder> {
    match text.trim().to_lowercase().as_str() {
        "day-first" => Ok(DateOrder::DayFirst),
        "month-first" => Ok(DateOrder::MonthFirst),
        _ => Err("expected day-first or month-first".into()),
    }
}

pub fn parse_moment(text: &str) -> Parsed<Moment> {
    Moment::parse(text, None).map_err(|error| error.to_string())
}

pub fn parse_date(text: &str) -> Parsed<i64> {
    let is_number = text.trim().parse::<f64>().is_ok();
    let day = parse_moment(text)?.day.filter(|_| !is_number);
    day.ok_or("expected a date such as 2023-08-21".into())
}
