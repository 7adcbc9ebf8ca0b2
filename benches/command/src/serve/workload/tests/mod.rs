//! Workloads from their flags and files.

mod chats;
mod config;
mod distributions;
mod prefixes;
mod recordings;
mod saved;
mod times;
mod traces;

use std::fs;

use anyhow::Result;
use clap::Parser;
use kvkeep_cli_common::UsageError;
use tempfile::TempDir;

use super::{Args, Prompt, Request, Workload};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    args: Args,
}

/// A folder of input files. In flags, `@name` is one of them.
struct Files(TempDir);

impl Files {
    fn new(files: &[(&str, &str)]) -> Self {
        let folder = Self(TempDir::new().unwrap());
        for (name, content) in files.iter() {
            folder.write(name, content);
        }
        folder
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), content).unwrap();
    }

    fn args(&self, flags: &str) -> Result<Args> {
        let folder = format!("{}/", self.0.path().display());
        let flags = flags.split_whitespace().map(|flag| flag.replace('@', &folder));
        Ok(Flags::try_parse_from(["serve".into()].into_iter().chain(flags))?.args)
    }

    fn open(&self, flags: &str) -> Result<Workload> {
        Workload::open(&self.args(flags)?)
    }

    fn requests(&self, flags: &str) -> Vec<Request> {
        self.open(flags).unwrap().requests().unwrap().map(Result::unwrap).collect()
    }

    /// For each request: its arrival in milliseconds, its prompt's tokens and its reply's.
    fn rows(&self, flags: &str) -> Vec<(u128, u32, u32)> {
        let row = |it: &Request| (it.arrival.as_millis(), length(it), it.output_tokens);
        self.requests(flags).iter().map(row).collect()
    }

    /// Demands a refusal that has these words, and tells whether it exits as a wrong option does.
    #[track_caller]
    fn refuses(&self, flags: &str, words: &str) -> bool {
        let Err(error) = self.open(flags) else { panic!("{flags} is taken, but: {words}") };
        assert!(format!("{error:#}").contains(words), "{flags}: {error:#}\nlacks: {words}");
        error.is::<UsageError>() || error.is::<clap::Error>()
    }
}

fn requests(flags: &str) -> Vec<Request> {
    Files::new(&[]).requests(flags)
}

fn length(request: &Request) -> u32 {
    let Prompt::Filler(filler) = &request.prompt else { panic!("{request:?} is no filler") };
    filler.len()
}

#[test]
fn without_flags_there_are_64_fixed_requests_at_once() {
    let files = Files::new(&[]);
    assert_eq!(files.rows(""), [(0, 4096, 512); 64]);
    let workload = files.open("--max-tokens 4").unwrap();
    assert_eq!(
        (workload.count, workload.longest(|_| panic!()).unwrap(), workload.seed),
        (64, 4100, 42)
    );
}

#[test]
fn a_seed_repeats_its_requests_and_another_does_not() {
    for kinds in ["--lengths uniform --arrivals poisson", "--scramble --cv 2"] {
        let first = requests(&format!("{kinds} --seed 1"));
        assert_eq!(first, requests(&format!("{kinds} --seed 1")));
        assert_eq!(first[..9], requests(&format!("{kinds} --seed 1 --requests 9")));
        let other = requests(&format!("{kinds} --seed 2"));
        assert!(first.iter().zip(&other).skip(1).all(|(a, b)| a.arrival != b.arrival));
        assert!(!first.iter().map(length).eq(other.iter().map(length)));
    }
}

#[test]
fn other_arrivals_leave_the_prompts_as_they_are() {
    let prompts = |flags| Vec::from_iter(requests(flags).into_iter().map(|it| it.prompt));
    assert_eq!(prompts("--lengths zipf"), prompts("--lengths zipf --qps 3"));
}

#[test]
fn a_parameter_implies_its_generator() {
    for (short, long) in [
        ("--qps 3", "--arrivals poisson --qps 3"),
        ("--cv 2", "--arrivals GAMMA --cv 2 --qps 1"),
        ("--theta 1", "--lengths zipf --theta 1 --min-length 1024 --max-length 4096"),
        ("--max-length 200", "--lengths uniform --min-length 50 --max-length 200"),
        ("--prefix-share 80%", "--prefix-share 0.8"),
    ] {
        assert_eq!(requests(short), requests(long), "{short}");
    }
}

#[test]
fn flags_without_an_effect_are_named() {
    let notes = |flags| Files::new(&[]).open(flags).unwrap().warnings;
    let note = notes("--arrivals static --qps 2 --lengths fixed --scramble");
    assert_eq!(note, ["this workload has no use for --qps, --scramble"]);
    assert!(notes("--arrivals gamma --qps 2 --lengths zipf --scramble --seed 1").is_empty());
}

#[test]
fn an_absurd_value_is_a_wrong_option() {
    let files = Files::new(&[]);
    let flags = "requests prompt-tokens output-tokens max-length max-tokens qps prompt-scale \
                 prefill-to-decode-ratio min-length theta cv prefix-share time-scale seed";
    for (index, flag) in flags.split(' ').enumerate() {
        let zero = (index < 8).then_some("0");
        for value in ["-1", "NaN", "inf", "1e30", "many"].into_iter().chain(zero) {
            assert!(files.refuses(&format!("--{flag} {value}"), &format!("for '--{flag} ")));
        }
    }
    for (flags, words) in [
        ("--requests 1.5", "expected a whole number from 1 to 10000000"),
        ("--lengths normal", "fixed, uniform, zipf, trace"),
        ("--min-length 9 --max-length 8", "--max-length is 8, below the --min-length of 9"),
        ("--lengths trace", "give --lengths-file"),
        ("--arrivals trace", "give --arrivals-file"),
        ("--request-from-text", "--dataset"),
        ("--date 2023-02-30", "no such date"),
        ("--date 01/02/2024", "may be 2024-02-01 or 2024-01-02"),
        ("--qps 0.000001 --requests 1000", "over ten years"),
    ] {
        assert!(files.refuses(flags, words), "{flags}");
    }
}
