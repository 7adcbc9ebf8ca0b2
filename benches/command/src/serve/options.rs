//! The options of `kvkeep bench serve`, apart from the workload's.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use kvkeep_cli_common::output::Format;
use kvkeep_engine::config::{parse_duration, parse_size};

use super::load::MAX_CONCURRENCY;
use super::setup::Arm;
use super::workload;
use crate::up_to;

/// A time beyond this is a mistake.
const YEAR: Duration = Duration::from_secs(365 * 86_400);

/// The arguments of `kvkeep bench serve`.
#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// A server with OpenAI's API; several take the requests in turn
    #[arg(long, value_name = "URL", required_unless_present_any = ["model", "dry_run"])]
    pub url: Vec<String>,

    /// Without --url, the GGUF file on which to compare cache off, stock and kvkeep; with it, the name to ask for [default: the recorded one, or the server's first]
    #[arg(long, value_name = "GGUF|NAME")]
    pub model: Option<PathBuf>,

    /// The key of the servers at --url [env: KVKEEP_API_KEY]
    #[arg(long, value_name = "KEY", requires = "url")]
    pub api_key: Option<String>,

    /// The cache folder of the servers at --url, whose counters tell the tokens restored
    #[arg(long, value_name = "PATH", requires = "url")]
    pub dir: Option<PathBuf>,

    /// The most requests that are open at once; others queue, and their wait is reported [default: 10000, or 1 for --replay without arrivals]
    #[arg(long, value_name = "N", value_parser = up_to(MAX_CONCURRENCY.into()))]
    pub concurrency: Option<u32>,

    /// Send nothing after this time, such as 90 or 5m, and cancel what is open 10 s later
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub time_limit: Option<Duration>,

    /// A request fails after this long without a token
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_time)]
    pub timeout: Duration,

    /// Send all turns of a conversation to one server
    #[arg(long)]
    pub sticky: bool,

    /// Write results.json, requests.csv, chrome_trace.json and report.html to this folder
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,

    /// Also draw the times to the first token and the tokens computed, as an SVG file
    #[arg(long, value_name = "FILE")]
    pub plot: Option<PathBuf>,

    #[command(flatten)]
    pub format: Format,

    /// Print the requests as lines of JSON, and send none
    #[arg(long)]
    pub dry_run: bool,

    #[command(flatten)]
    pub workload: workload::Args,

    #[command(flatten)]
    pub servers: Servers,
}

/// The servers that a comparison starts.
#[derive(clap::Args)]
#[group(multiple = true, conflicts_with = "url")]
#[command(next_help_heading = "Servers, without --url")]
pub struct Servers {
    /// The server to start
    #[arg(long, value_name = "PATH", default_value = "llama-server")]
    pub llama_server: PathBuf,

    /// The number of servers [default: 1]
    #[arg(long = "servers", value_name = "N", value_parser = up_to(64))]
    pub count: Option<u32>,

    /// The slots of each server [default: 4]
    #[arg(long, value_name = "N", value_parser = up_to(256))]
    pub slots: Option<u32>,

    /// The context of each slot [default: what the longest request needs]
    #[arg(long, value_name = "TOKENS", value_parser = up_to(100_000_000))]
    pub slot_tokens: Option<u32>,

    /// The threads of each server [default: the cores, divided among the servers]
    #[arg(long, value_name = "N", value_parser = up_to(512))]
    pub threads: Option<u32>,

    /// Each server's RAM for a cache: stock's --cache-ram, or else kvkeep's pool [default: both sides keep the server's own RAM cache]
    #[arg(long, value_name = "SIZE", value_parser = parse_mebibytes)]
    pub ram: Option<u64>,

    /// Restart all servers after this many requests
    #[arg(long, value_name = "N", value_parser = up_to(u32::MAX.into()))]
    pub restart_after: Option<u32>,

    /// Leave these out of the comparison
    #[arg(long, value_name = "ARM", value_delimiter = ',')]
    pub skip: Vec<Arm>,

    /// An option for `kvkeep run`, such as --run-arg=--disk=2G; can be repeated
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    pub run_arg: Vec<OsString>,

    /// More arguments for every llama-server
    #[arg(last = true, value_name = "SERVER_ARGS")]
    pub server_args: Vec<OsString>,
}

/// Reads seconds, or a time with its unit.
fn parse_time(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
    let time = seconds.or_else(|| parse_duration(text).ok());
    time.filter(|time| !time.is_zero() && *time <= YEAR)
        .ok_or("expected seconds above 0, or a time such as 500ms, 90s or 5m, of at most a year")
}

/// Reads a size as whole MiB, since llama-server takes no other.
fn parse_mebibytes(text: &str) -> Result<u64, String> {
    match parse_size(text)? {
        bytes if bytes == 0 || (1 << 20..1 << 50).contains(&bytes) => Ok(bytes >> 20),
        _ => Err("expected 0, or a size from 1MiB to 1000TiB".into()),
    }
}
