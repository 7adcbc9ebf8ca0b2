//! The flags that describe a workload.

use std::path::PathBuf;

use clap::ValueEnum;
use serde::Serialize;

use super::parse;
use crate::input::time::{DateOrder, Moment};
use crate::input::time_column::Unit;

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
    #[arg(long, value_name = "S", value_parser = parse::seed)]
    pub(super) seed: Option<u64>,

    /// How many requests to send [default: 64, or all of a trace or recording]
    #[arg(long, value_name = "N", value_parser = parse::requests)]
    pub(super) requests: Option<u64>,

    /// How long prompts and replies are [default: fixed, or what the flags below imply]
    #[arg(long, value_name = "KIND", ignore_case = true)]
    pub(super) lengths: Option<LengthKind>,

    /// The prompt's length, for fixed lengths [default: 4096]
    #[arg(long, value_name = "N", value_parser = parse::tokens)]
    pub(super) prompt_tokens: Option<u32>,

    /// The reply's length, for fixed lengths and data sets [default: 512]
    #[arg(long, value_name = "N", value_parser = parse::tokens)]
    pub(super) output_tokens: Option<u32>,

    /// The least tokens of prompt and reply together [default: 1024]; in a file, of the prompt
    #[arg(long, value_name = "N", value_parser = parse::least)]
    pub(super) min_length: Option<u32>,

    /// The most tokens of prompt and reply together [default: 4096]. It trims a trace, and
    /// filters a data set
    #[arg(long, value_name = "N", value_parser = parse::tokens)]
    pub(super) max_length: Option<u32>,

    /// The most tokens of any reply
    #[arg(long, value_name = "N", value_parser = parse::tokens)]
    pub(super) max_tokens: Option<u32>,

    /// Prompt tokens for each reply token, for uniform and zipf lengths [default: 20]
    #[arg(long, value_name = "R", value_parser = parse::factor)]
    pub(super) prefill_to_decode_ratio: Option<f64>,

    /// The skew of zipf lengths [default: 0.6]
    #[arg(long, value_name = "F", value_parser = parse::theta)]
    pub(super) theta: Option<f64>,

    /// Spread the likely zipf lengths over the range, instead of at its start
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = parse::switch)]
    pub(super) scramble: Option<bool>,

    /// The share of each prompt that is a prefix common to all, from 0 to 1 [default: 0]
    #[arg(long, value_name = "F", value_parser = parse::share)]
    pub(super) prefix_share: Option<f64>,

    /// When requests arrive [default: static, or what the flags below imply]
    #[arg(long, value_name = "KIND", ignore_case = true)]
    pub(super) arrivals: Option<ArrivalKind>,

    /// Requests a second, for poisson and gamma arrivals [default: 1]
    #[arg(long, value_name = "Q", value_parser = parse::factor)]
    pub(super) qps: Option<f64>,

    /// The gaps' standard deviation over their mean, for gamma arrivals [default: 0.5]
    #[arg(long, value_name = "F", value_parser = parse::cv)]
    pub(super) cv: Option<f64>,

    /// A trace to replay: a CSV file, or JSON lines in Mooncake's format
    #[arg(long, value_name = "FILE")]
    pub(super) trace: Option<PathBuf>,

    /// A trace to take only the lengths from, shuffled and cycled
    #[arg(long, value_name = "FILE")]
    pub(super) lengths_file: Option<PathBuf>,

    /// A trace to take only the arrivals from
    #[arg(long, value_name = "FILE")]
    pub(super) arrivals_file: Option<PathBuf>,

    /// Take only this day of a trace
    #[arg(long, value_name = "YYYY-MM-DD", value_parser = parse::date)]
    pub(super) date: Option<i64>,

    /// Take a trace from this date and time, time of day, or second on
    #[arg(long, value_name = "TIME", value_parser = parse::moment)]
    pub(super) start_time: Option<Moment>,

    /// Take a trace up to this time
    #[arg(long, value_name = "TIME", value_parser = parse::moment)]
    pub(super) end_time: Option<Moment>,

    /// How to read a trace's 01/02/2024, where none of its dates tells
    #[arg(long, value_name = "ORDER", value_parser = parse::date_order)]
    pub(super) date_order: Option<DateOrder>,

    /// What a trace's times count, if they are bare numbers [default: what its names say]
    #[arg(long, value_name = "UNIT", ignore_case = true)]
    pub(super) time_unit: Option<Unit>,

    /// Multiply a trace's prompt lengths by this [default: 1]
    #[arg(long, value_name = "F", value_parser = parse::factor)]
    pub(super) prompt_scale: Option<f64>,

    /// Multiply a trace's reply lengths by this [default: 1]
    #[arg(long, value_name = "F", value_parser = parse::factor)]
    pub(super) output_scale: Option<f64>,

    /// Multiply the gaps between a trace's arrivals by this [default: 1]
    #[arg(long, value_name = "F", value_parser = parse::time_scale)]
    pub(super) time_scale: Option<f64>,

    /// The tokens that one of a Mooncake trace's hash_ids stands for [default: 512]
    #[arg(long, value_name = "N", value_parser = parse::tokens)]
    pub(super) trace_block_size: Option<u32>,

    /// Recorded request bodies, one JSON object a line, to send as they are: chat completions,
    /// completions, responses or Anthropic's messages
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["dataset", "lengths", "lengths_file", "prompt_tokens"])]
    pub(super) replay: Option<PathBuf>,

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
    #[arg(long, value_name = "N", requires = "multi_turn", value_parser = parse::conversations)]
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
