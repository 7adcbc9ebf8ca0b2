//! `kvkeep bench serve`: loads servers that speak OpenAI's or Anthropic's API, and tells what the cache is worth.
//!
//! A [`workload`] makes requests, [`load`] sends each to an [`endpoint`] when it arrives, and the
//! [`report`] sums up the [`record`]s. The servers are [`running`] ones, or a [`comparison`]'s own.

mod address;
mod comparison;
mod endpoint;
mod http;
mod load;
mod options;
mod record;
mod report;
mod reuse;
mod running;
mod setup;
mod stream;
mod text;
mod transport;
mod workload;

use anyhow::Result;
use kvkeep_cli_common::{os, output};

use self::comparison::Comparison;
use self::load::{Load, MAX_CONCURRENCY, Rules};
pub use self::options::Args;
use self::report::{Files, Report};
use self::workload::Workload;
use super::interrupt::Interrupt;

/// What every run of the workload needs.
struct Bench<'a> {
    args: &'a Args,
    workload: Workload,
    rules: Rules,
    interrupt: &'a Interrupt,
}

impl Bench<'_> {
    fn load(&self, label: &str) -> Result<Load<'_>> {
        Load::new(label, &self.workload, &self.rules, self.interrupt)
    }
}

/// Prints the requests instead of sending them.
pub fn dry_run(args: &Args) -> Result<()> {
    Workload::open(&args.workload)?.print()
}

/// Runs the benchmark. However it ends, what has been measured is reported.
pub fn main(args: &Args, interrupt: &Interrupt) -> Result<()> {
    let workload = Workload::open(&args.workload)?;
    let concurrency = if workload.is_sequential() { 1 } else { MAX_CONCURRENCY };
    let rules = Rules {
        concurrency: args.concurrency.unwrap_or(concurrency) as usize,
        time_limit: args.time_limit.or(workload.settings.time_limit),
        is_sticky: args.sticky,
    };
    let files = Files::prepare(args, &workload.settings)?;
    let mut report = Report::new(args, &workload, &rules);
    let bench = Bench { args, workload, rules, interrupt };
    os::allow_many_files();

    output::progress(&report.config.workload);
    let result = match args.model.as_deref().filter(|_| args.url.is_empty()) {
        Some(model) => Comparison::prepare(&bench, model).and_then(|it| it.run(&mut report)),
        None => running::run(&bench, &mut report),
    };
    if report.runs.is_empty() {
        return result;
    }
    report.interrupted = interrupt.exit_code().is_some();
    if let (Err(error), false) = (&result, report.interrupted) {
        report
            .notes
            .push(format!("the benchmark failed: {}", text::excerpt(&error.to_string(), 200)));
    }
    let written = files.write(&report);
    args.format.print(&report)?;
    result.and(written).and_then(|()| report.ensure_replies())
}
