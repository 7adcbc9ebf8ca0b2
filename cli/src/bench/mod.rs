//! `kvkeep bench`: measurements on real servers and on traces.

mod agents;
mod client;
#[expect(dead_code, reason = "only replay reads files so far")]
mod input;
mod interrupt;
mod replay;
mod server;
mod server_log;

use std::process::ExitCode;

use anyhow::Result;

use self::interrupt::Interrupt;
use crate::output;

/// The benchmarks.
#[derive(clap::Subcommand)]
pub enum Benchmark {
    /// Agents that share a long prefix take turns on several servers
    Agents(agents::Args),
    /// The eviction policy on a trace, beside LRU and the offline optimum
    Replay(replay::Args),
}

/// Runs a benchmark. When it returns, its servers and temporary files are gone.
pub fn main(benchmark: Benchmark) -> Result<ExitCode> {
    match benchmark {
        Benchmark::Agents(args) => with_servers(|interrupt| agents::main(&args, interrupt)),
        Benchmark::Replay(args) => replay::main(args).map(|()| ExitCode::SUCCESS),
    }
}

/// Runs a benchmark that has to clean up after a signal.
fn with_servers(benchmark: impl FnOnce(&Interrupt) -> Result<()>) -> Result<ExitCode> {
    let interrupt = Interrupt::catch()?;
    let result = benchmark(&interrupt);
    // After a signal, any error is only its echo.
    if let Some(code) = interrupt.exit_code() {
        output::log("interrupted");
        return Ok(code);
    }
    result.map(|()| ExitCode::SUCCESS)
}
