//! `kvkeep doctor`: whether the cache will attach, with which back end, and if not, why.

mod models;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, fmt};

use anyhow::{Result, anyhow, ensure};
use kvkeep_cli_common::interrupt::Interrupt;
use kvkeep_engine::config::{RemoteConfig, Reuse, StoreType, parse_duration};
use kvkeep_engine::{folder, kernels, valkey};
use serde::Serialize;

use self::models::{Finding, RoutedModel};
use crate::library;
use crate::output::{self, Format, printable};
use crate::program::{self, Verdict};
use crate::settings::Settings;
use crate::trial::Trial;
use crate::units::Size;

/// The arguments of `kvkeep doctor`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,

    #[command(flatten)]
    format: Format,

    /// Start no server, and so do not tell whether its models are cached
    #[arg(long)]
    no_trial: bool,

    /// How long the trial of one model may take
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
    timeout: Duration,

    /// The program to examine, as it would be given to `run`. Only llama-server is started, offline
    /// and on a private socket
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(Serialize)]
struct Report {
    /// `None` if only running the command would tell.
    will_attach: Option<bool>,
    checks: Vec<Check>,
    /// Empty unless the command is a router.
    models: Vec<RoutedModel>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Neither good nor bad.
    Note,
    /// The cache will not attach, or not reach its remote store.
    Failed,
}

/// Prints the report, and fails if a check does.
pub fn main(args: Args) -> Result<ExitCode> {
    // Refuses the settings that `run` would refuse.
    args.settings.variables()?;
    let config = args.settings.config()?;
    let folder = check_folder(&args.settings, config.disk);
    let library = check_library(args.settings.dir().ok().as_deref());
    let program = args.command.first().map(|name| (name.as_os_str(), program::examine(name)));
    let command = check_command(program.as_ref());
    let remote = args.settings.remote_config()?.map(|config| check_remote(&config));
    let cuda = check_cuda();
    let is_reached = command.status == Status::Ok;

    let finding = match (&library, program) {
        (Ok(library), Some((program, _))) if is_reached && folder.is_ok() => {
            let interrupt = &Interrupt::catch()?;
            let Args { ref settings, timeout, .. } = args;
            let trial = Trial { program, library, settings, timeout, interrupt };
            let finding = Finding::of(&args.command, (!args.no_trial).then_some(&trial));
            if let Some(code) = interrupt.exit_code() {
                output::log("interrupted");
                return Ok(code);
            }
            finding
        }
        _ => Finding::NotTried("that takes a command to which kvkeep can attach"),
    };
    let mut checks = vec![
        Check::required("folder", folder),
        Check::required("library", library.map(|path| path.display().to_string())),
        Check::new("cpu", Status::Ok, kernels::for_host().name()),
        cuda,
        check_store(config.store_type),
        check_reuse(config.reuse, finding.cannot_shift()),
        command,
        finding.check(),
        finding.check_counts(),
    ];
    checks.extend(remote);

    let has_failed = checks.iter().any(|check| check.status == Status::Failed);
    // The local tiers go on without a remote one.
    let is_fatal = |check: &Check| check.status == Status::Failed && check.name != "remote";
    let is_certain = is_reached && !finding.is_open();
    let will_attach =
        if checks.iter().any(is_fatal) { Some(false) } else { is_certain.then_some(true) };
    args.format.print(&Report { will_attach, checks, models: finding.routed_models() })?;
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn check_folder(settings: &Settings, disk: Option<u64>) -> Result<String> {
    let dir = settings.dir()?;
    let shown = dir.display();
    folder::check(&dir).map_err(|why| anyhow!("cannot use {shown}: {why}; give another --dir"))?;
    let budget = match (disk, folder::remembered_budget(&dir)) {
        (Some(0), _) => "no blocks, as --disk is 0".into(),
        (Some(given), Some(before)) if given != before => {
            format!("a budget of {} in place of {}", Size(given), Size(before))
        }
        (Some(given), _) => format!("a budget of {}", Size(given)),
        (None, Some(bytes)) => format!("the budget of {} that it remembers", Size(bytes)),
        (None, None) => {
            format!("a budget of {}, as it remembers none", Size(folder::budget_of(&dir)))
        }
    };
    Ok(format!("{shown}, with {budget}"))
}

/// Preloads the library into a second copy of this command, which can fail without harm.
fn check_library(cache_dir: Option<&Path>) -> Result<PathBuf> {
    let path = library::unpack(cache_dir)?;
    let trial = Command::new(env::current_exe()?)
        .arg("--version")
        .env("LD_PRELOAD", &path)
        .env("LD_BIND_NOW", "1")
        .output()?;
    // The loader only complains about a preload that it cannot load, and carries on.
    let stderr = String::from_utf8_lossy(&trial.stderr);
    let is_loaded = trial.status.success() && !stderr.contains("cannot be preloaded");
    ensure!(is_loaded, "cannot load {} ({}): {}", path.display(), trial.status, stderr.trim());
    Ok(path)
}

/// Without CUDA the cache still works, so this never fails.
fn check_cuda() -> Check {
    match kvkeep_cuda::devices() {
        Ok(names) => Check::new("cuda", Status::Ok, names.join(", ")),
        Err(why) => Check::new("cuda", Status::Note, format_args!("not used: {why}")),
    }
}

fn check_store(store_type: StoreType) -> Check {
    match store_type {
        StoreType::Native => Check::new("store", Status::Ok, "native, which is lossless"),
        StoreType::Q8_0 => {
            let detail = "q8_0, which is lossy, for rows of f16, bf16 and f32; others stay native";
            Check::new("store", Status::Note, detail)
        }
    }
}

fn check_remote(config: &RemoteConfig) -> Check {
    let found = valkey::examine(config).map_err(|why| anyhow!("cannot use {}: {why}", config.url));
    Check::required("remote", found)
}

fn check_reuse(reuse: Reuse, cannot_shift: Option<&str>) -> Check {
    let detail = match (reuse, cannot_shift) {
        (Reuse::Exact, _) => return Check::new("reuse", Status::Ok, "exact"),
        (_, Some(reason)) => format!("exact, since the model cannot shift: {reason}"),
        (_, None) => "shifted, which is approximate, for a model that can shift".into(),
    };
    Check::new("reuse", Status::Note, detail)
}

fn check_command(program: Option<&(&OsStr, Verdict)>) -> Check {
    let Some((name, verdict)) = program else {
        return Check::new("command", Status::Note, "none given; add `-- llama-server`");
    };
    let (status, finding) = match verdict {
        Verdict::Reachable { libllama } => (Status::Ok, format!("uses {}", libllama.display())),
        Verdict::BuiltIn => (Status::Ok, "has kvkeep built in".into()),
        Verdict::Unreachable(obstacle) => (Status::Failed, obstacle.to_string()),
        Verdict::CannotStart(why) => (Status::Failed, why.clone()),
        Verdict::Unknown(why) => (Status::Note, format!("cannot tell: {why}")),
    };
    Check::new("command", status, format_args!("{}: {finding}", name.display()))
}

impl Check {
    fn new(name: &'static str, status: Status, detail: impl fmt::Display) -> Self {
        Self { name, status, detail: printable(&detail.to_string()) }
    }

    fn required(name: &'static str, result: Result<String>) -> Self {
        match result {
            Ok(detail) => Self::new(name, Status::Ok, detail),
            Err(error) => Self::new(name, Status::Failed, format_args!("{error:#}")),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Check { name, status, detail } in &self.checks {
            let status = match status {
                Status::Ok => "ok",
                Status::Note => "note",
                Status::Failed => "FAILED",
            };
            writeln!(f, "{status:7} {name:8} {detail}")?;
            for model in self.models.iter().filter(|_| *name == "model") {
                writeln!(f, "{:16} {model}", "")?;
            }
        }
        let has_failed = self.checks.iter().any(|check| check.status == Status::Failed);
        f.write_str(match self.will_attach {
            Some(true) if has_failed => "\nkvkeep will attach, with its local tiers alone.",
            None if has_failed => {
                "\nOnly the local tiers are ready. Whether kvkeep attaches depends on the command."
            }
            Some(true) => "\nkvkeep will attach.",
            Some(false) => "\nkvkeep will not attach.",
            None => "\nThis machine is ready. Whether kvkeep attaches depends on the command.",
        })
    }
}
