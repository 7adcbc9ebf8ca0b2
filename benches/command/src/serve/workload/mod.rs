//! The requests of `kvkeep bench serve`: what they hold, and when they are due.
//!
//! Flags and a config file become a `Recipe`, which yields the same requests any number of times.

mod args;
mod arrivals;
mod chats;
mod choice;
mod config;
mod filler;
mod ideal;
mod lengths;
mod parse;
mod random;
mod recipe;
mod recording;
mod request;
mod settings;
#[cfg(test)]
mod tests;
mod trace;

use std::collections::BTreeSet;
use std::io::{self, BufWriter, ErrorKind, Write};

use anyhow::{Context, Result, ensure};
use kvkeep_cli_common::output;

pub use self::args::Args;
use self::config::Config;
pub use self::filler::Vocabulary;
pub use self::ideal::Ideal;
use self::recipe::Recipe;
pub use self::request::{Prompt, Request};
pub use self::settings::Settings;

/// Items that are read or made as they are needed.
type Lazy<T> = Box<dyn Iterator<Item = Result<T>> + Send>;

/// A workload whose files have been checked.
pub struct Workload {
    recipe: Recipe,
    /// How many requests it has.
    pub count: u64,
    /// The models that recorded requests ask for.
    pub models: BTreeSet<String>,
    /// What it is, in a line.
    pub description: String,
    /// What is not as the flags or the config say.
    pub warnings: Vec<String>,
    /// What it repeats from.
    pub seed: u64,
    /// What a config file asks of the run and its servers.
    pub settings: Settings,
}

impl Workload {
    /// Goes through all requests once, so that a bad line is found before any is sent.
    pub fn open(args: &Args) -> Result<Self> {
        let config = args.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
        if let Some(unknown) = config.unknown_keys() {
            output::log(unknown);
        }
        let settings = Settings::of(&config)?;
        let (recipe, warnings) = choice::recipe(args.clone(), &config)?;
        for warning in warnings.iter() {
            output::log(warning);
        }

        let mut count = 0;
        let mut models = BTreeSet::new();
        for request in recipe.requests()? {
            count += 1;
            if let Prompt::Recorded(body) = request?.prompt {
                models.extend(body.model.clone());
            }
        }
        let description = recipe.to_string();
        ensure!(count > 0, "there is nothing to send: {description}");
        if args.requests.is_some_and(|wanted| count < wanted) {
            output::log(format_args!("the file ends after {count} requests"));
        }
        let seed = recipe.seed;
        Ok(Self { recipe, count, models, description, warnings, seed, settings })
    }

    /// The requests in order of arrival. Each call starts over.
    pub fn requests(&self) -> Result<impl Iterator<Item = Result<Request>> + Send + use<>> {
        self.recipe.requests()
    }

    /// Whether the requests have an order and no times, so that each should wait for the last.
    pub fn is_sequential(&self) -> bool {
        self.recipe.is_sequential()
    }

    /// The context that holds any one request with its reply, given a way to count a text's tokens.
    pub fn longest(&self, count: impl Fn(&str) -> Result<usize>) -> Result<u32> {
        self.requests()?.try_fold(0, |most, request| Ok(request?.context(&count)?.max(most)))
    }

    /// Writes each request to stdout, as a line of JSON.
    pub fn print(&self) -> Result<()> {
        let mut stdout = BufWriter::new(io::stdout().lock());
        let mut written = Ok(());
        for request in self.requests()? {
            written = writeln!(stdout, "{}", request?.to_json());
            if written.is_err() {
                break;
            }
        }
        match written.and_then(|()| stdout.flush()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            result => result.context("cannot write the requests"),
        }
    }
}
