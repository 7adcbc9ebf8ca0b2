//! `kvkeep run`: becomes a command, with libkvkeep preloaded.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use crate::program::{self, Obstacle, Verdict};
use crate::settings::Settings;
use crate::{export, library, os, output};

/// The arguments of `kvkeep run`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,

    /// The program to run, and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Returns only if the command cannot be started, with the exit code that a shell would give.
pub fn main(args: Args) -> Result<ExitCode> {
    let (name, arguments) = args.command.split_first().context("no command was given")?;
    let mut command = Command::new(name);
    command.args(arguments).envs(args.settings.variables()?);
    if let Some(address) = args.settings.config()?.metrics {
        export::start(address, &mut command);
    }
    attach(&mut command, name, &args.settings);

    let error = os::exec(&mut command);
    if error.kind() != ErrorKind::NotFound {
        output::log(format_args!("cannot run {}: {error}", name.display()));
        return Ok(ExitCode::from(126));
    }
    let missing = if program::find(name).is_some() { "its interpreter" } else { "command" };
    output::log(format_args!("cannot run {}: {missing} not found", name.display()));
    Ok(ExitCode::from(127))
}

/// Preloads the library if it can. Trouble with the cache never keeps a command from running.
fn attach(command: &mut Command, name: &OsStr, settings: &Settings) {
    let name_shown = name.display();
    if let Verdict::Unreachable(obstacle) = program::examine(name) {
        let is_ollama = Path::new(name).ends_with("ollama");
        let why = match obstacle {
            // Its users do not build it.
            Obstacle::StaticLlama if is_ollama => "kvkeep needs Ollama 0.30 or later".into(),
            _ => obstacle.to_string(),
        };
        output::log(format_args!("{name_shown} runs uncached: {why}"));
        // Another kind of loader would refuse the library, and musl's then refuses to start.
        // In the other cases the program's children can still use it.
        if matches!(obstacle, Obstacle::OtherArchitecture | Obstacle::OtherLibc { .. }) {
            return;
        }
    }
    match library::unpack(settings.dir().ok().as_deref()) {
        Ok(library) => library::preload(command, &library),
        Err(error) => output::log(format_args!("{name_shown} runs uncached: {error}")),
    }
}
