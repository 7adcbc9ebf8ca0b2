//! The results, as JSON and in every other form. docs/benchmarking.md explains each field.

mod csv;
mod files;
mod histogram;
mod html;
mod machine;
mod plot;
mod summary;
mod table;
mod trace;

use anyhow::{Result, bail};
use serde::{Serialize, Serializer};

pub use self::files::Files;
use self::machine::Machine;
use self::summary::Summary;
use super::Args;
use super::load::Rules;
use super::record::{Record, Status};
use super::reuse::Reuse;
use super::setup::{Arm, Setup};
use super::text;
use super::workload::{Ideal, Vocabulary, Workload};

/// All that has been measured.
pub struct Report {
    pub config: Config,
    /// The servers at `--url`, or the arms of a comparison with kvkeep first.
    pub runs: Vec<Run>,
    pub interrupted: bool,
    /// What a reader has to know about the figures.
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Config {
    pub workload: String,
    seed: u64,
    requests: u64,
    concurrency: usize,
    time_limit_s: Option<f64>,
    pub model: Option<String>,
    /// llama.cpp's, if that is the server.
    pub build: Option<String>,
    kvkeep: &'static str,
    /// With `--url`, it is only the client's.
    pub machine: Machine,
    pub urls: Vec<String>,
    pub servers: Option<Setup>,
}

/// What a pass through the workload has left.
pub struct Outcome {
    label: &'static str,
    pub records: Vec<Record>,
    /// By kvkeep, if that is known.
    pub reuse: Option<Reuse>,
    /// From when to when the servers were down.
    pub restart_ms: Option<[f64; 2]>,
}

/// An outcome, summed up.
#[derive(Serialize)]
pub struct Run {
    #[serde(skip)]
    arm: Option<Arm>,
    label: &'static str,
    summary: Summary,
    restart_ms: Option<[f64; 2]>,
    requests: Vec<Record>,
}

impl Config {
    /// What was measured and where, in a line for the software and one for the machine.
    fn subject(&self) -> [String; 2] {
        let mut parts = Vec::from_iter(self.model.clone());
        parts.extend(self.build.iter().map(|build| format!("llama.cpp {build}")));
        parts.push(format!("kvkeep {}", self.kvkeep));
        parts.extend(self.urls.iter().cloned());
        parts.extend(self.servers.iter().map(|servers| {
            format!("{} x {} slots of {} tokens", servers.count, servers.slots, servers.slot_tokens)
        }));
        let whose = if self.urls.is_empty() { "Machine" } else { "The client's machine" };
        [parts.join(", "), format!("{whose}: {}", self.machine)]
    }
}

impl Outcome {
    pub fn new(label: &'static str, reuse: Option<Reuse>) -> Self {
        Self { label, records: Vec::new(), reuse, restart_ms: None }
    }
}

impl Report {
    pub fn new(args: &Args, workload: &Workload, rules: &Rules) -> Self {
        let model = args.model.as_ref().and_then(|model| model.file_name());
        let config = Config {
            workload: text::excerpt(&workload.description, 500),
            seed: workload.seed,
            requests: workload.count,
            concurrency: rules.concurrency,
            time_limit_s: rules.time_limit.map(|limit| limit.as_secs_f64()),
            model: model.map(|name| text::excerpt(&name.to_string_lossy(), 200)),
            build: None,
            kvkeep: env!("CARGO_PKG_VERSION"),
            machine: Machine::this(),
            urls: Vec::new(),
            servers: None,
        };
        let notes = workload.warnings.iter().map(|it| text::excerpt(it, 1000)).collect();
        Self { config, runs: Vec::new(), interrupted: false, notes }
    }

    /// Adds an arm of a comparison, or with `None` the servers at `--url`.
    pub fn add(
        &mut self,
        arm: Option<Arm>,
        outcome: Outcome,
        workload: &Workload,
        vocabulary: Option<&Vocabulary>,
    ) -> Result<()> {
        let ideal = ideal_tokens(&outcome.records, workload, vocabulary);
        let summary =
            Summary::new(&outcome, workload.count, ideal.as_ref().ok().copied().flatten());
        let Outcome { label, records: requests, restart_ms, .. } = outcome;
        if requests.iter().any(|record| record.status == Status::Ok && !record.has_usage) {
            self.notes.push("a server reports no usage, so each chunk counts as a token".into());
        }
        if self.runs.is_empty() && requests.iter().any(|it| it.status == Status::Ok && it.is_whole)
        {
            let note = "some replies were not streamed, so their TTFT is their whole latency";
            self.notes.push(note.into());
        }
        if summary.tokens_restored.is_none() {
            self.notes.push("only --dir tells kvkeep's hits from the server's own".into());
        } else if summary.tokens_computed.is_none() && summary.prompt_tokens.is_some() {
            let note = "kvkeep's hits may be those of requests that did not complete, so the \
                        tokens computed are unknown";
            self.notes.push(note.into());
        }
        self.runs.push(Run { arm, label, summary, restart_ms, requests });
        ideal.map(drop)
    }

    /// Fails if a run has not completed a single request.
    pub fn ensure_replies(&self) -> Result<()> {
        let Some(run) = self.runs.iter().find(|run| run.summary.completed == 0) else {
            return Ok(());
        };
        let cause = run.errors().first().map_or("the time limit came first", |(error, _)| error);
        bail!("[{}] no request succeeded: {cause}", run.label)
    }

    fn arm(&self, arm: Arm) -> Option<&Run> {
        self.runs.iter().find(|run| run.arm == Some(arm))
    }
}

impl Run {
    /// Its colour in every chart. These can be told apart without seeing red and green.
    fn colour(&self) -> [u8; 3] {
        match self.arm {
            Some(Arm::Kvkeep) | None => [0, 114, 178],
            Some(Arm::Stock) => [230, 159, 0],
            Some(Arm::Off) => [110, 110, 110],
        }
    }

    fn completed(&self) -> impl Iterator<Item = &Record> {
        self.requests.iter().filter(|record| record.status == Status::Ok)
    }

    /// Each error and how often it came, the most frequent first.
    fn errors(&self) -> Vec<(&str, usize)> {
        let mut errors = Vec::from_iter(self.requests.iter().filter_map(|it| it.error.as_deref()));
        errors.sort_unstable();
        let mut counts = Vec::from_iter(errors.chunk_by(|a, b| a == b).map(|it| (it[0], it.len())));
        counts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        counts
    }
}

/// What one unbounded cache for all servers would have computed of the prompts that were answered.
fn ideal_tokens(
    records: &[Record],
    workload: &Workload,
    vocabulary: Option<&Vocabulary>,
) -> Result<Option<u64>> {
    let mut ideal = Ideal::new(vocabulary);
    let mut tokens = 0;
    let mut requests = workload.requests()?.enumerate();
    for record in records.iter().filter(|record| record.status == Status::Ok) {
        let request = requests.find(|(index, _)| *index == record.index);
        let Some(((_, request), length)) = request.zip(record.prompt_tokens) else {
            return Ok(None);
        };
        tokens += ideal.add(&request?.prompt, length);
    }
    Ok(Some(tokens))
}

/// The first run's fields are at the top, so that `requests` is there with and without `--url`.
impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Json<'a> {
            config: &'a Config,
            interrupted: bool,
            notes: &'a [String],
            #[serde(flatten)]
            first: Option<&'a Run>,
            stock: Option<&'a Run>,
            baseline: Option<&'a Run>,
        }
        let Self { config, runs, interrupted, notes } = self;
        let stock = self.arm(Arm::Stock);
        let baseline = self.arm(Arm::Off);
        Json { config, interrupted: *interrupted, notes, first: runs.first(), stock, baseline }
            .serialize(serializer)
    }
}
