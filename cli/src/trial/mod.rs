//! Starts llama-server with the user's command line, to learn from the library what it caches.
//!
//! Nothing is forecast here. The verdict is the library's own report on a real prompt.

mod command;
mod http;
mod library_log;
mod server;

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kvkeep_cli_common::interrupt::Interrupt;
use kvkeep_compat::server_log::NO_LOGITS;
use kvkeep_engine::counters::Reason;
use kvkeep_metrics::Request;
use serde::Deserialize;
use serde_json::json;

use self::server::Server;
use crate::output::{self, printable};
use crate::settings::Settings;

/// More than the server computes again at the end of any prompt, and little enough to be quick.
const PROMPT_TOKENS: u64 = 32;
/// How long the library may take to publish a request that has been answered.
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);

/// What kvkeep will do with a model.
pub enum Verdict {
    Cached {
        /// The library's description of what it keeps.
        summary: String,
        /// Why reuse is exact although shifted reuse was asked for.
        cannot_shift: Option<String>,
        /// Why the server's replies count hits as computed.
        uncounted: Option<String>,
    },
    /// It runs uncached, for this reason.
    PassesThrough(String),
    /// The trial did not tell, for this reason.
    Unknown(String),
}

/// What a command serves.
pub enum Served {
    Model(Verdict),
    /// The names and verdicts of a router's models.
    Router(Vec<(String, Verdict)>),
}

/// All that the trials of one command have in common.
pub struct Trial<'a> {
    pub program: &'a OsStr,
    pub library: &'a Path,
    pub settings: &'a Settings,
    /// For each start of the program.
    pub timeout: Duration,
    pub interrupt: &'a Interrupt,
}

#[derive(Deserialize)]
struct RoutedModel {
    id: String,
    status: RoutedStatus,
}

#[derive(Deserialize)]
struct RoutedStatus {
    /// The command that the router would start, from the program's path on.
    args: Vec<String>,
}

/// What came of one start.
enum Started {
    Model(Verdict),
    Router(Vec<RoutedModel>),
}

impl Trial<'_> {
    /// Tries the command. A router only names its models, and each is then tried by itself.
    pub fn run(&self, arguments: &[OsString]) -> Served {
        let models = match self.start(&self.program.to_string_lossy(), arguments) {
            Started::Model(verdict) => return Served::Model(verdict),
            Started::Router(models) => models,
        };
        let try_one = |RoutedModel { id, status }| {
            let arguments = Vec::from_iter(status.args.into_iter().skip(1).map(OsString::from));
            match self.start(&id, &arguments) {
                Started::Model(verdict) => (id, verdict),
                Started::Router(_) => (id, Verdict::Unknown("its preset names no model".into())),
            }
        };
        let goes_on = |_: &RoutedModel| self.interrupt.check().is_ok();
        Served::Router(models.into_iter().take_while(goes_on).map(try_one).collect())
    }

    fn start(&self, name: &str, arguments: &[OsString]) -> Started {
        if io::stderr().is_terminal() {
            output::progress(format_args!("trying {}", printable(name)));
        }
        let started = Server::start(self, arguments).and_then(|mut server| {
            // A server that kvkeep refuses may well abort on a completion.
            ask(&mut server).or_else(|error| {
                let reason = library_log::refusal(&server.log()).ok_or(error)?;
                Ok(Started::Model(Verdict::PassesThrough(reason)))
            })
        });
        started.unwrap_or_else(|why| Started::Model(Verdict::Unknown(format!("{why:#}"))))
    }
}

fn ask(server: &mut Server<'_>) -> Result<Started> {
    server.wait_until_ready()?;
    if server.request("/props", None)?.body["role"] == "router" {
        let models = server.request("/models", None)?.into_body()?["data"].take();
        let models = serde_json::from_value(models).context("cannot read the router's models")?;
        return Ok(Started::Router(models));
    }
    judge(server).map(Started::Model)
}

fn judge(server: &mut Server<'_>) -> Result<Verdict> {
    // Some calls, such as those for a draft, are first made while tokens are generated. By then the
    // library has also looked for the prompt's counts.
    let generation = json!({"prompt": [1, 1, 1], "n_predict": 4, "ignore_eos": true});
    server.request("/completion", Some(&generation))?;
    let prompt = Vec::from_iter(2..2 + PROMPT_TOKENS);
    let reply = server.request("/completion", Some(&json!({"prompt": prompt, "n_predict": 1})))?;
    if let Some(reason) = library_log::refusal(&server.log()) {
        return Ok(Verdict::PassesThrough(reason));
    }
    // The library has then seen no batch, unless the server has warmed up.
    if reply.error().is_some_and(|error| error.contains(NO_LOGITS)) {
        return Ok(Verdict::PassesThrough("the model has no KV cache".into()));
    }
    reply.into_body()?;
    let miss = wait_for_report(server)?.miss;
    if let Some(miss) = miss.filter(|miss| miss.reason == Reason::PassedThrough) {
        return Ok(Verdict::PassesThrough(miss.detail));
    }
    let log = server.log();
    let Some(summary) = library_log::summary(&log, &server.cache_dir()) else {
        bail!("kvkeep did not say what it caches");
    };
    let cannot_shift = library_log::cannot_shift(&log);
    Ok(Verdict::Cached { summary, cannot_shift, uncounted: library_log::uncounted(&log) })
}

/// Each context reports the prompt. The target's report is the first, as a draft follows it.
fn wait_for_report(server: &mut Server<'_>) -> Result<Request> {
    let start = Instant::now();
    loop {
        let processes = kvkeep_metrics::processes(&server.cache_dir())?;
        let mut requests = processes.into_iter().flat_map(|process| process.requests);
        if let Some(request) = requests.rfind(|request| request.tokens == PROMPT_TOKENS) {
            return Ok(request);
        }
        ensure!(start.elapsed() < REPORT_TIMEOUT, "kvkeep did not report the server's prompt");
        server.pause()?;
    }
}
