//! `kvkeep bench agents`: agents that share a long prefix take turns on several servers.
//!
//! The scenario and the names of its settings and results follow a published demo of Mooncake with
//! llama.cpp, so that the two can be compared.

mod arm;
mod config;
mod prompts;
mod report;
mod scenario;
mod sharing;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kvkeep_cli_common::options::{Options, Remote};
use kvkeep_cli_common::output::{self, Format};
use kvkeep_engine::config::REMOTE;
use kvkeep_engine::remote_tier;

use self::arm::Arm;
use self::config::Config;
use self::report::Report;
use self::scenario::Scenario;
use super::interrupt::Interrupt;
use super::server;

/// The arguments of `kvkeep bench agents`.
#[derive(clap::Args)]
pub struct Args {
    /// The model to serve
    #[arg(long, value_name = "GGUF")]
    model: PathBuf,

    /// The server to start
    #[arg(long, value_name = "PATH", default_value = "llama-server")]
    llama_server: PathBuf,

    #[command(flatten)]
    config: Config,

    #[command(flatten)]
    remote: Options<Remote>,

    #[command(flatten)]
    format: Format,

    /// Also write the report to this file, as JSON
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

impl Args {
    /// A store that only a variable names takes no part, like all the user's own cache settings.
    fn is_remote(&self) -> bool {
        self.remote.given(REMOTE.name).is_some_and(|url| !url.is_empty())
    }
}

/// Runs the scenario once for each arm, and prints the comparison.
pub fn main(args: &Args, interrupt: &Interrupt) -> Result<()> {
    check(args)?;
    let scenario = Scenario::prepare(args, interrupt)?;
    // kvkeep goes first, so that a model that it passes through is refused without a long wait.
    let cached = scenario.run(Arm::Cached)?;
    let baseline = scenario.run(Arm::Baseline)?;
    let stock = scenario.run(Arm::Stock)?;
    let warm = scenario.run(Arm::Warm)?;

    let remote =
        args.remote.remote_config()?.filter(|_| args.is_remote()).map(|it| it.url.to_string());
    let report =
        Report::new(&Config { remote, ..args.config.clone() }, &baseline, &stock, &cached, &warm);
    args.format.print(&report)?;
    if let Some(out) = &args.out {
        fs::write(out, output::to_json(&report)?)
            .with_context(|| format!("cannot write {}", out.display()))?;
    }
    Ok(())
}

/// Finds what is wrong before the benchmark has run for minutes.
fn check(args: &Args) -> Result<()> {
    args.config.check()?;
    if let Some(out) = &args.out {
        let has_folder = Path::new(".").join(out).parent().is_some_and(Path::is_dir);
        ensure!(has_folder && !out.is_dir(), "--out {} is no file in a folder", out.display());
    }
    if let Some(store) = args.remote.remote_config()?.filter(|_| args.is_remote()) {
        remote_tier::examine(&store).with_context(|| format!("cannot use {}", store.url))?;
    }
    server::check(&args.model, &args.llama_server)
}
