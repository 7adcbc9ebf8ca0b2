//! `kvkeep bench`: measurements on real servers.

mod agents;
mod client;
mod interrupt;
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
}

/// Runs a benchmark. When it returns, its servers and temporary files are gone.
pub fn main(benchmark: Benchmark) -> Result<ExitCode> {
    let interrupt = Interrupt::catch()?;
    let result = match benchmark {
        Benchmark::Agents(args) => agents::main(&args, &interrupt),
    };
    // After a signal, any error is only its echo.
    if let Some(code) = interrupt.exit_code() {
        output::log("interrupted");
        return Ok(code);
    }
    result.map(|()| ExitCode::SUCCESS)
}
