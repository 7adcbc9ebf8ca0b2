//! `kvkeep bench replay`: the eviction policy on a trace, beside LRU and the offline optimum.

mod plot;
mod policies;
mod report;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use kvkeep_cli_common::output::Format;

use self::policies::{Policy, Request};
use self::report::Report;
use super::input::record::{Fields, Hints};
use super::input::trace;

/// The arguments of `kvkeep bench replay`.
#[derive(clap::Args)]
pub struct Args {
    /// A trace in Mooncake's format: JSON lines, or a CSV file, with hash_ids
    trace: PathBuf,

    /// The cache's capacity in the trace's blocks, or several with commas between them
    #[arg(long, value_name = "N", value_delimiter = ',', required = true, value_parser = parse_capacity, allow_negative_numbers = true)]
    capacity_blocks: Vec<NonZeroUsize>,

    /// Run only these policies [default: all]
    #[arg(long, value_name = "POLICY", value_delimiter = ',', ignore_case = true)]
    policy: Vec<Policy>,

    /// Also draw the hit ratios, as an SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,

    #[command(flatten)]
    format: Format,
}

/// Replays the trace for each capacity and policy.
pub fn main(mut args: Args) -> Result<()> {
    let fields = Fields { blocks: true, ..Fields::default() };
    let records = trace::records(&args.trace, fields, Hints::default())?;
    let mut records: Vec<_> = records.collect::<Result<_>>()?;
    records.sort_by_key(|record| record.time.micros());
    let start = records.first().map_or(0, |record| record.time.micros());
    let requests = Vec::from_iter(records.into_iter().filter_map(|record| {
        let time = Duration::from_micros(record.time.micros().abs_diff(start));
        Some(Request { time, blocks: record.blocks? })
    }));
    let has_blocks = requests.iter().any(|request| !request.blocks.is_empty());
    ensure!(has_blocks, "{} has no request with hash_ids", args.trace.display());

    args.capacity_blocks.sort_unstable();
    args.capacity_blocks.dedup();
    let mut policies = Policy::value_variants().to_vec();
    policies.retain(|policy| args.policy.is_empty() || args.policy.contains(policy));
    let report = Report::of(&requests, &args.capacity_blocks, &policies);
    args.format.print(&report)?;
    args.plot.map_or(Ok(()), |path| {
        let written = plot::draw(&report).and_then(|svg| Ok(std::fs::write(&path, svg)?));
        written.with_context(|| format!("cannot write the plot {}", path.display()))
    })
}

fn parse_capacity(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.trim().parse().or(Err("expected a number of blocks from 1 on, such as 1000,3000"))
}
