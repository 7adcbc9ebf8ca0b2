//! `kvkeep manuals`: writes the man pages and the shells' completions, for `make install`.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_complete::{Shell, generate};

/// Where each shell looks for completions, under `share`.
const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "kvkeep"),
    (Shell::Zsh, "zsh/site-functions", "_kvkeep"),
    (Shell::Fish, "fish/vendor_completions.d", "kvkeep.fish"),
];

/// The arguments of `kvkeep manuals`.
#[derive(clap::Args)]
pub struct Args {
    /// The `share` folder of a prefix
    share: PathBuf,
}

/// Writes all the files.
pub fn main(args: Args) -> Result<ExitCode> {
    let folder = |name| {
        let folder = args.share.join(name);
        fs::create_dir_all(&folder).map(|()| folder)
    };
    for (shell, place, file) in COMPLETIONS {
        let mut script = Vec::new();
        generate(shell, &mut public_command(), "kvkeep", &mut script);
        fs::write(folder(place)?.join(file), script)?;
    }
    clap_mangen::generate_to(public_command(), folder("man/man1")?)?;
    Ok(ExitCode::SUCCESS)
}

/// The command without its hidden subcommands, which completions would offer.
fn public_command() -> Command {
    let whole = crate::Cli::command();
    Command::new("kvkeep")
        .version(env!("CARGO_PKG_VERSION"))
        .about(whole.get_about().cloned().unwrap_or_default())
        .subcommand_required(true)
        .subcommands(whole.get_subcommands().filter(|command| !command.is_hide_set()).cloned())
}
