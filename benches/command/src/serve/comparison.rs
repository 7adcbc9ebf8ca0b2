//! Starts llama-server with its cache off, as it comes, and under kvkeep, and loads each alike.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use kvkeep_cli_common::{UsageError, output};
use tempfile::TempDir;

use super::Bench;
use super::address::Address;
use super::endpoint::{Endpoint, Terms};
use super::load::{Load, Target};
use super::record::ms;
use super::report::{Outcome, Report};
use super::reuse::Reuse;
use super::setup::{Arm, Setup};
use super::workload::Vocabulary;
use crate::server::{self, CONTEXT_STEP, Server};
use crate::server_log;

const DEFAULT_SLOTS: u32 = 4;
/// llama.cpp's limit on sequences.
const MAX_SLOTS: u32 = 256;

/// The servers that are to be compared.
pub struct Comparison<'a> {
    bench: &'a Bench<'a>,
    model: &'a Path,
    setup: Setup,
    /// Holds the servers' logs and the cache folder.
    scratch: TempDir,
    vocabulary: Option<Arc<Vocabulary>>,
    build: Option<String>,
}

impl<'a> Comparison<'a> {
    /// Sizes the servers, with the help of one whose context is too small to fail for size.
    ///
    /// That also brings the model into the page cache, so the first arm has no handicap.
    pub fn prepare(bench: &'a Bench<'a>, model: &'a Path) -> Result<Self> {
        let options = &bench.args.servers;
        let workload = &bench.workload;
        if let Some(after) = options.restart_after.filter(|it| u64::from(*it) >= workload.count) {
            let count = workload.count;
            let why = format!("expected fewer than the {count} requests");
            Err(UsageError(format!("invalid value '{after}' for --restart-after: {why}")))?;
        }
        server::check(model, &options.llama_server)?;
        let count = options.count.or(workload.settings.servers).unwrap_or(1);
        let setup = Setup {
            count,
            slots: 1,
            slot_tokens: CONTEXT_STEP,
            threads: options.threads.unwrap_or_else(|| server::threads_each(count)),
            ram_mib: options.ram,
            restart_after: options.restart_after,
        };
        let scratch = TempDir::with_prefix("kvkeep-bench-").context("no temporary folder")?;
        let mut comparison = Self { bench, model, setup, scratch, vocabulary: None, build: None };

        output::progress(format_args!("loading {}", model.display()));
        let server = comparison.start_server(Arm::Off, 0)?;
        let endpoint = comparison.connect(Arm::Off, &server)?;
        comparison.vocabulary = endpoint.vocabulary().map(Arc::new);
        comparison.build = endpoint.build();
        let longest = workload.longest(|text| Ok(server.client().tokenize(text)?.len()))?;
        comparison.size_slots(longest, server.client().trained_context()?);
        Ok(comparison)
    }

    fn size_slots(&mut self, longest: u32, trained_context: u64) {
        let options = &self.bench.args.servers;
        let workload = &self.bench.workload;
        let asked = workload.settings.context.map(u64::from);
        // The server ends a reply one token before a slot is full.
        let needed = (u64::from(longest) + 1).next_multiple_of(CONTEXT_STEP);
        let fitting = needed.min(trained_context).min(asked.unwrap_or(u64::MAX));
        self.setup.slot_tokens = options.slot_tokens.map_or(fitting, u64::from).max(1);

        // A file's batch size is a limit on requests that share one KV cache of its context.
        let room = asked.map_or(u64::MAX, |context| context / self.setup.slot_tokens);
        let room = room.min(workload.count).clamp(1, MAX_SLOTS.into()) as u32;
        let slots = workload.settings.slots.map(|slots| slots.min(room));
        self.setup.slots = options.slots.or(slots).unwrap_or(DEFAULT_SLOTS);
    }

    /// Runs each arm, and adds to `report` as it goes.
    pub fn run(&self, report: &mut Report) -> Result<()> {
        report.config.servers = Some(self.setup.clone());
        report.config.build.clone_from(&self.build);
        report.config.machine.add_devices(&self.bench.args.servers.llama_server);
        // kvkeep goes first, so that a model that it passes through is refused without a long wait.
        let arms = [Arm::Kvkeep, Arm::Stock, Arm::Off].into_iter();
        for arm in arms.filter(|arm| !self.bench.args.servers.skip.contains(arm)) {
            let Setup { count, slots, slot_tokens, .. } = self.setup;
            output::progress(format_args!(
                "[{}] starting {count} x {slots} slots of {slot_tokens} tokens",
                arm.label()
            ));
            let servers = self.start_servers(arm)?;
            let target = self.target(arm, &servers)?;
            let mut outcome = Outcome::new(arm.label(), Some(Reuse::default()));
            let mut load = self.bench.load(arm.label())?;
            let result = self.serve(arm, (servers, target), &mut load, &mut outcome);
            outcome.records = load.finish();
            if let (Arm::Kvkeep, Some(reuse)) = (arm, &mut outcome.reuse) {
                reuse.computed = Reuse::of_folder(&self.cache_dir()).unwrap_or_default().computed;
            }
            report.add(Some(arm), outcome, &self.bench.workload, self.vocabulary.as_deref())?;
            result?;
        }
        Ok(())
    }

    fn serve(
        &self,
        arm: Arm,
        (mut servers, mut target): (Vec<Server>, Target),
        load: &mut Load<'_>,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let mut count = self.setup.restart_after.map_or(usize::MAX, |after| after as usize);
        loop {
            let has_more = load.run(&target, count);
            let stopped = load.elapsed();
            let logs = servers.iter().map(Server::log).collect::<Result<Vec<_>>>()?.concat();
            let reuse = outcome.reuse.get_or_insert_default();
            for hit in server_log::restores(&logs)? {
                reuse.restored += hit.tokens;
                reuse.shifted += hit.shifted;
            }
            let has_more = has_more?;
            for server in &mut servers {
                server.ensure_alive()?;
            }
            self.bench.interrupt.check()?;
            // That completes the folder's counters. A cancelled request could keep a server long.
            if has_more || (arm == Arm::Kvkeep && load.is_idle()) {
                for server in &mut servers {
                    server.stop(self.bench.interrupt)?;
                }
            }
            if !has_more {
                return check_log(arm, &logs);
            }

            servers = self.start_servers(arm)?;
            target = self.target(arm, &servers)?;
            outcome.restart_ms = Some([stopped, load.elapsed()].map(ms));
            load.resume();
            count = usize::MAX;
        }
    }

    fn start_servers(&self, arm: Arm) -> Result<Vec<Server>> {
        (0..self.setup.count).map(|index| self.start_server(arm, index)).collect()
    }

    fn start_server(&self, arm: Arm, index: u32) -> Result<Server> {
        let Setup { slots, slot_tokens, threads, ram_mib, .. } = self.setup;
        let mut command = self.launcher(arm)?;
        server::configure(&mut command, self.model, slots, slot_tokens, threads);
        // Requests wait in the server's queue, and not for a thread to read them.
        command.args(["--threads-http", "128"]);
        command.args(&self.bench.workload.settings.server_args);
        command.args(&self.bench.args.servers.server_args);
        let cache_ram = match arm {
            Arm::Kvkeep => ram_mib.map(|_| 0),
            Arm::Stock => ram_mib,
            Arm::Off => Some(0),
        };
        if let Some(mebibytes) = cache_ram {
            command.args(["--cache-ram", &mebibytes.to_string()]);
        }
        if arm == Arm::Off {
            // Anthropic's endpoint ignores the request's own field.
            command.env("LLAMA_ARG_CACHE_PROMPT", "0");
        }
        let log = self.scratch.path().join(format!("{index}.log"));
        Server::start(command, log, self.bench.interrupt)
    }

    fn launcher(&self, arm: Arm) -> Result<Command> {
        let options = &self.bench.args.servers;
        if arm != Arm::Kvkeep {
            return Ok(Command::new(&options.llama_server));
        }
        let ram = self.setup.ram_mib.map(|it| OsString::from(format!("--ram={it}MiB")));
        let run_args = ram.iter().chain(&options.run_arg);
        server::under_kvkeep(&options.llama_server, &self.cache_dir(), run_args)
    }

    fn cache_dir(&self) -> PathBuf {
        self.scratch.path().join("cache")
    }

    fn target(&self, arm: Arm, servers: &[Server]) -> Result<Target> {
        let endpoints = servers.iter().map(|server| self.connect(arm, server));
        let endpoints = endpoints.collect::<Result<_>>()?;
        Ok(Target { endpoints, vocabulary: self.vocabulary.clone() })
    }

    fn connect(&self, arm: Arm, server: &Server) -> Result<Endpoint> {
        let timeout = self.bench.args.timeout;
        let terms = Terms { model: None, api_key: None, timeout, cache_prompt: arm != Arm::Off };
        Endpoint::connect(Address::local(server.client().address()), terms)
    }
}

/// Fails if kvkeep was not where the arm's name says.
fn check_log(arm: Arm, log: &str) -> Result<()> {
    match arm {
        Arm::Kvkeep => server_log::ensure_caching(log),
        Arm::Stock | Arm::Off => server_log::ensure_absent(log),
    }
}
