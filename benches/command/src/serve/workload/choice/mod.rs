//! Makes each choice of a workload: by its flag, else by the config file, else by its default.

/// The value of a flag, or else of a key of the config.
macro_rules! pick {
    ($choices:ident.$flag:ident, $parse:expr, $($key:tt)*) => {
        match $choices.args.$flag.take() {
            None => $choices.config.get(&format!($($key)*), $parse)?,
            flag => flag,
        }
    };
}

mod arrivals;
mod contents;

use std::path::{Path, PathBuf};

use anyhow::{Error, Result};
use clap::ValueEnum;
use kvkeep_cli_common::UsageError;
use serde_json::Value;

use super::args::{Args, ArrivalKind, LengthKind};
use super::arrivals::Arrivals;
use super::config::Config;
use super::parse;
use super::recipe::{Contents, Recipe};
use super::trace::{Options, Trace};
use crate::input::record::Fields;

const REQUESTS: u64 = 64;

/// A flag is taken out of `args` when it is used, so those that remain had no effect.
struct Choices<'a> {
    args: Args,
    config: &'a Config,
    seed: u64,
    warnings: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Provider {
    Synthetic,
    Trace,
}

fn usage(message: impl Into<String>) -> Error {
    UsageError(message.into()).into()
}

/// Also returns a line for each thing that is not as the flags or the config say.
pub fn recipe(args: Args, config: &Config) -> Result<(Recipe, Vec<String>)> {
    let mut choices = Choices { args, config, seed: 0, warnings: Vec::new() };
    choices.seed = pick!(choices.seed, parse::seed, "seed").unwrap_or(42);
    let max_tokens = choices.args.max_tokens.take();
    choices.find_recording();
    let (requests, contents, arrivals) = match choices.whole_trace()? {
        Some((path, fields)) => choices.replay(path, fields)?,
        None => {
            let key = "synthetic_request_generator.num_requests";
            let all = if choices.args.replay.is_some() { parse::MAX_REQUESTS } else { REQUESTS };
            let requests = pick!(choices.requests, parse::requests, "{key}").unwrap_or(all);
            let contents = choices.contents(requests, max_tokens)?;
            (requests, contents, choices.arrivals(requests)?)
        }
    };
    let recipe = Recipe { seed: choices.seed, requests, contents, arrivals, max_tokens };
    choices.warnings.extend(choices.unused());
    Ok((recipe, choices.warnings))
}

impl Choices<'_> {
    /// The trace to replay row by row. A `--trace` that is only good for a part becomes that.
    fn whole_trace(&mut self) -> Result<Option<(PathBuf, Fields)>> {
        let args = &mut self.args;
        let has_other_contents = args.dataset.is_some()
            || args.replay.is_some()
            || args.lengths_file.is_some()
            || args.lengths.map_or(args.prompt_tokens.is_some(), |it| it != LengthKind::Trace);
        let provider = self.config.get("request_generator.provider", parse::choice)?;
        let is_asked_for = args.lengths.is_some() || args.arrivals == Some(ArrivalKind::Trace);
        let path = match args.trace.take() {
            None if provider == Some(Provider::Trace) && !has_other_contents => {
                let stand_in = "its synthetic requests are sent";
                if !is_asked_for && self.lacks_trace("trace_request_generator", "--trace", stand_in)
                {
                    return Ok(None);
                }
                let path = self.config.file("trace_request_generator.trace_file", "--trace")?;
                path.ok_or_else(|| usage("the config asks for a trace: give --trace FILE"))?
            }
            None => return Ok(None),
            Some(path) => path,
        };
        let fields = Fields::of(&path)?;
        self.warn_of_missing(&path, fields, has_other_contents);
        let args = &mut self.args;
        if has_other_contents || (!fields.lengths && args.lengths.is_none()) {
            let slot = if args.arrivals_file.is_some() {
                &mut args.trace
            } else {
                &mut args.arrivals_file
            };
            *slot = Some(path);
            return Ok(None);
        }
        let wants_times = args.lengths.is_none() || args.arrivals == Some(ArrivalKind::Trace);
        if fields.blocks || (fields.times && wants_times) {
            args.lengths = None;
            return Ok(Some((path, fields)));
        }
        args.lengths_file = Some(path);
        Ok(None)
    }

    /// A column whose name is not known looks like one that the trace lacks.
    fn warn_of_missing(&mut self, path: &Path, fields: Fields, has_other_contents: bool) {
        let path = path.display();
        if !fields.times && self.arrival_kind(ArrivalKind::Static).is_none() {
            self.warnings.push(format!(
                "{path} has no times under a name such as timestamp or arrival_time, so its \
                 arrivals are not replayed"
            ));
        }
        if !fields.lengths && !has_other_contents {
            self.warnings.push(format!(
                "{path} has no lengths under names such as input_tokens and output_tokens, so \
                 they are generated"
            ));
        }
    }

    fn replay(&mut self, path: PathBuf, fields: Fields) -> Result<(u64, Contents, Arrivals)> {
        let section = "trace_request_generator";
        let requests = self.args.requests.take().unwrap_or(parse::MAX_REQUESTS);
        let mut options = self.sizes(section, Fields { lengths: true, ..fields })?;
        options.min_length = self.args.min_length.take().unwrap_or(0);
        if fields.times {
            options.date_order = self.args.date_order.take();
            options.unit = self.args.time_unit.take();
            options.day = self.args.date.take();
            options.start = self.args.start_time.take();
            options.end = self.args.end_time.take();
        }
        let mut share = 0.0;
        if fields.blocks {
            options.block_size = self.args.trace_block_size.take().unwrap_or(options.block_size);
            if f64::from(options.block_size) * options.prompt_scale < 1.0 {
                let size = options.block_size;
                return Err(usage(format!(
                    "--prompt-scale must be at least 1/{size}: a token a block"
                )));
            }
        } else {
            if options.day.is_none() {
                options.day = pick!(self.date, parse::date, "{section}.date");
            }
            share = self.args.prefix_share.take().unwrap_or(0.0);
        }
        let trace = Trace::open(path, options, requests)?;

        let is_timed = fields.times && self.args.arrivals_file.is_none();
        let arrivals = match self.arrival_kind(ArrivalKind::Trace) {
            None | Some(ArrivalKind::Trace) if is_timed => {
                self.args.arrivals = None;
                let scale =
                    pick!(self.time_scale, parse::time_scale, "{section}.time_scale_factor");
                Arrivals::of_trace(trace.clone(), scale)?
            }
            _ => self.arrivals(requests)?,
        };
        Ok((requests, Contents::Replayed { trace, share }, arrivals))
    }

    fn sizes(&mut self, section: &str, fields: Fields) -> Result<Options> {
        let prompt_scale =
            pick!(self.prompt_scale, parse::factor, "{section}.prefill_scale_factor");
        let output_scale = pick!(self.output_scale, parse::factor, "{section}.decode_scale_factor");
        Ok(Options {
            prompt_scale: prompt_scale.unwrap_or(1.0),
            output_scale: output_scale.unwrap_or(1.0),
            max_length: pick!(self.max_length, parse::tokens, "{section}.max_tokens"),
            ..Options::all(fields)
        })
    }

    /// The trace that the `part` of a workload comes from.
    fn file(&self, given: Option<PathBuf>, section: &str, part: &str) -> Result<PathBuf> {
        let flag = format!("--{part}-file");
        let path = match given {
            None => self.config.file(&format!("{section}.trace_file"), &flag)?,
            given => given,
        };
        path.ok_or_else(|| usage(format!("--{part} trace needs a file with {part}: give {flag}")))
    }

    /// Tells, with a warning, whether a `section` of the config names a trace that is not there.
    /// The Sarathi benchmark's own config does so, and is to work as it is.
    fn lacks_trace(&mut self, section: &str, flag: &str, stand_in: &str) -> bool {
        let Err(why) = self.config.file(&format!("{section}.trace_file"), flag) else {
            return false;
        };
        self.warnings.push(format!("{why}; without it, {stand_in}"));
        true
    }

    fn unused(&self) -> Option<String> {
        let Ok(Value::Object(flags)) = serde_json::to_value(&self.args) else { return None };
        let is_set = |name: &str, value: &Value| {
            !value.is_null() && (name == "scramble" || !value.is_boolean())
        };
        let unused = flags.iter().filter(|(name, value)| is_set(name, value));
        let names = Vec::from_iter(unused.map(|(name, _)| format!("--{name}")));
        (!names.is_empty()).then(|| format!("this workload has no use for {}", names.join(", ")))
    }
}
