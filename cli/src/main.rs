//! The `kvkeep` command.

mod clear;
mod doctor;
mod export;
mod library;
mod ls;
mod manuals;
mod run;
mod settings;
mod stats;
mod top;
mod trial;
mod unpin;
mod verify;
mod why;

use std::env;
use std::process::ExitCode;

use clap::Parser;
use kvkeep_bench_command as bench;
use kvkeep_cli_common::{UsageError, options, os, output, program, units};

/// A prefix cache for llama.cpp: no process on this machine prefills the same prefix twice.
#[derive(Parser)]
#[command(name = "kvkeep", version)]
enum Cli {
    /// Run a llama.cpp program with the cache attached
    Run(run::Args),
    /// Show what the cache holds, and what it has saved
    Stats(settings::FolderArgs),
    /// Watch the processes on the cache, their requests, and why those miss
    Top(settings::FolderArgs),
    /// Show why recent prompts missed, the costliest cause first, and what to do
    Why(settings::FolderArgs),
    /// Undo all pins, so that their blocks can be dropped again
    Unpin(settings::FolderArgs),
    /// List the models and namespaces in the cache, with their sizes and ages
    Ls(settings::FolderArgs),
    /// Check every file of the cache, and repair it
    Verify(verify::Args),
    /// Remove all that the cache holds, or a model, a namespace or what is old
    Clear(clear::Args),
    /// Tell whether the cache will attach to a program, and if not, why
    Doctor(doctor::Args),
    /// Measure the cache on real servers, or on a trace
    #[command(subcommand)]
    Bench(bench::Benchmark),
    /// Serve the metrics for `run`
    #[command(hide = true)]
    Export(export::Args),
    /// Write the man pages and completions for `make install`
    #[command(hide = true)]
    Manuals(manuals::Args),
}

fn main() -> ExitCode {
    let parsed = Cli::try_parse_from(settings::spell_out(env::args_os()));
    let result = match parsed.unwrap_or_else(|error| options::without_logins(error).exit()) {
        Cli::Run(args) => run::main(args),
        Cli::Stats(args) => stats::main(args),
        Cli::Top(args) => top::main(args),
        Cli::Why(args) => why::main(args),
        Cli::Unpin(args) => unpin::main(args),
        Cli::Ls(args) => ls::main(args),
        Cli::Verify(args) => verify::main(args),
        Cli::Clear(args) => clear::main(args),
        Cli::Doctor(args) => doctor::main(args),
        Cli::Bench(benchmark) => bench::main(benchmark),
        Cli::Export(args) => export::main(args),
        Cli::Manuals(args) => manuals::main(args),
    };
    result.unwrap_or_else(|error| {
        output::log(format_args!("{error:#}"));
        // The same code as for the parser's own complaints.
        if error.is::<UsageError>() { ExitCode::from(2) } else { ExitCode::FAILURE }
    })
}
