//! SmolLM2 through `tests/c/logits.c`, for whole distributions, which the server does not give.

use std::env;
use std::fmt::Write as _;
use std::fs::{self, File};
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

use crate::{Cache, Token, compile, dependency, model, our_lines, preload, tested_tokens};

/// The server's own.
const BATCH: usize = 2048;
/// kvkeep leaves a batch with more outputs alone, as in scoring a text.
const MAX_OUTPUTS: usize = 64;

/// Calls on one sequence.
#[derive(Clone, Default)]
pub struct Calls {
    text: String,
    outputs: usize,
}

/// What came of them.
pub struct Reading {
    /// The log-probabilities behind each token that wanted output.
    pub predictions: Vec<Prediction>,
    /// The tokens that had really been computed at each tally, counted below kvkeep.
    pub computed: Vec<usize>,
    /// What kvkeep logged.
    pub lines: Vec<String>,
}

/// The log-probability of each token.
pub struct Prediction(pub Vec<f32>);

impl Calls {
    /// Decodes tokens, with output for the last few.
    pub fn decode(&mut self, tokens: &[Token], outputs: usize) -> &mut Self {
        let mut rest = tokens;
        while !rest.is_empty() {
            let silent = rest.len().saturating_sub(outputs);
            let batch = rest.split_off(..rest.len().min(BATCH).min(silent + MAX_OUTPUTS)).unwrap();
            let outputs = batch.len().saturating_sub(silent);
            write!(self.text, "decode {outputs} {}", batch.len()).unwrap();
            batch.iter().for_each(|token| write!(self.text, " {token}").unwrap());
            self.text.push('\n');
        }
        self.outputs += outputs;
        self
    }

    /// Notes how many tokens have been computed so far.
    pub fn tally(&mut self) -> &mut Self {
        self.text.push_str("tally\n");
        self
    }

    /// Removes all from a position on.
    pub fn rewind(&mut self, position: usize) -> &mut Self {
        self.remove(position..i32::MAX as usize)
    }

    /// Removes some positions.
    pub fn remove(&mut self, Range { start, end }: Range<usize>) -> &mut Self {
        writeln!(self.text, "remove {start} {end}").unwrap();
        self
    }

    /// Has llama.cpp itself move some positions, so that they start at another.
    pub fn shift(&mut self, Range { start, end }: Range<usize>, to: usize) -> &mut Self {
        writeln!(self.text, "add {start} {end} {}", to as isize - start as isize).unwrap();
        self
    }

    /// Makes them without kvkeep.
    pub fn stock(&self) -> Reading {
        self.make(Command::new(program()), &[])
    }

    /// Makes them under `kvkeep run OPTIONS`.
    pub fn cached(&self, cache: &Cache, options: &str) -> Reading {
        self.make(cache.run(options, &program()), &[])
    }

    /// The same with the control for shifted reuse, which moves keys and does not turn them. It
    /// finds only rows that it has stored itself.
    pub fn unturned(&self, cache: &Cache, options: &str) -> Reading {
        self.make(cache.run(options, &program()), &["unturned"])
    }

    fn make(&self, mut command: Command, preloads: &[&str]) -> Reading {
        let preloads = env::join_paths(["count"].iter().chain(preloads).map(|it| preload(it)));
        let count = tempfile::NamedTempFile::new().unwrap();
        command.env("LD_PRELOAD", preloads.unwrap()).env("COUNT_FILE", count.path());
        let (logits, log) = feed(command.arg(model("smollm2")), &self.text);
        let rows = logits.chunks((logits.len() / self.outputs.max(1)).max(1));
        let lines = our_lines(&log);
        let tallies = log.lines().filter_map(|line| line.strip_prefix("tally ")?.parse().ok());
        let tallies = tallies.map(|all: usize| all - tested_tokens(&lines));
        Reading {
            predictions: rows.map(Prediction::of).collect(),
            computed: tallies.collect(),
            lines,
        }
    }
}

impl Prediction {
    /// From logits in the machine's byte order.
    pub fn of(logits: &[u8]) -> Self {
        let logits = logits.as_chunks().0.iter().copied().map(f32::from_ne_bytes);
        let total = logits.clone().map(|logit| f64::from(logit).exp()).sum::<f64>().ln() as f32;
        Self(logits.map(|logit| logit - total).collect())
    }

    /// The likeliest token.
    pub fn top(&self) -> Token {
        (0..self.0.len()).max_by(|&a, &b| self.0[a].total_cmp(&self.0[b])).unwrap() as Token
    }

    /// The KL divergence of another from it, in nats.
    pub fn divergence(&self, other: &Self) -> f64 {
        self.0.iter().zip(&other.0).map(|(p, q)| f64::from(p.exp() * (p - q))).sum()
    }
}

/// SmolLM2's tokens for each text. The chat template's markers count as such.
pub fn tokenize(texts: &[impl AsRef<str>]) -> Vec<Vec<Token>> {
    let input = String::from_iter(texts.iter().flat_map(|text| [text.as_ref(), "\0"]));
    let (lines, _) = feed(Command::new(program()).arg(model("smollm2")).arg("tokenize"), &input);
    let tokens = |line: &str| line.split_whitespace().map(|token| token.parse().unwrap()).collect();
    String::from_utf8(lines).unwrap().lines().map(tokens).collect()
}

fn program() -> PathBuf {
    let lib = dependency("llama/lib");
    let flags = ["-L", "-Wl,-rpath,"].map(|option| format!("{option}{}", lib.display()));
    compile("logits", "logits", "llama", &[&flags[..], &["-lllama".into()]].concat())
}

/// Runs a command on an input, and returns its output and its log.
fn feed(command: &mut Command, input: &str) -> (Vec<u8>, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    let output = command.stdin(File::open(&file).unwrap()).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{}: {log}", output.status);
    (output.stdout, log)
}
