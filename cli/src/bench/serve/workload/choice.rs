//! Makes each choice of a workload: by its flag, else by the config file, else by its default.

use std::path::PathBuf;

use anyhow::{Error, Result};
use clap::ValueEnum;
use serde_json::Value;

use super::args::*;
use super::arrivals::Arrivals;
use super::chats::{Chats, Filter};
use super::config::Config;
use super::lengths::{Length, Lengths, Totals};
use super::recipe::{Contents, Recipe, Reply};
use super::trace::{Options, Trace};
use crate::UsageError;
use crate::bench::input::text;
use crate::bench::input::trace::{Fields, Shape};

const REQUESTS: u64 = 64;
const OUTPUT_TOKENS: u32 = 512;

/// A flag is taken out of `args` when it is used, so those that remain had no effect.
struct Choices<'a> {
    args: Args,
    config: &'a Config,
    seed: u64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Provider {
    Synthetic,
    Trace,
}

/// The value of a flag, or else of a key of the config.
macro_rules! pick {
    ($choices:ident.$flag:ident, $parse:expr, $($key:tt)*) => {
        match $choices.args.$flag.take() {
            None => $choices.config.get(&format!($($key)*), $parse)?,
            flag => flag,
        }
    };
}

fn usage(message: impl Into<String>) -> Error {
    UsageError(message.into()).into()
}

/// Returns what the user should be told, too.
pub fn recipe(args: Args, config: &Config) -> Result<(Recipe, Vec<String>)> {
    let mut choices = Choices { args, config, seed: 0 };
    choices.seed = pick!(choices.seed, parse_seed, "seed").unwrap_or(42);
    let max_tokens = choices.args.max_tokens.take();
    let (requests, contents, arrivals) = match choices.whole_trace()? {
        Some((path, shape)) => choices.replay(path, shape)?,
        None => {
            let key = "synthetic_request_generator.num_requests";
            let requests = pick!(choices.requests, parse_requests, "{key}").unwrap_or(REQUESTS);
            let contents = choices.contents(requests, max_tokens)?;
            (requests, contents, choices.arrivals(requests)?)
        }
    };
    let recipe = Recipe { seed: choices.seed, requests, contents, arrivals, max_tokens };
    Ok((recipe, Vec::from_iter(choices.unused())))
}

impl Choices<'_> {
    /// The trace to replay row by row. A `--trace` that is only good for a part becomes that.
    fn whole_trace(&mut self) -> Result<Option<(PathBuf, Shape)>> {
        let args = &mut self.args;
        let has_other_contents = args.dataset.is_some()
            || args.lengths_file.is_some()
            || args.lengths.map_or(args.prompt_tokens.is_some(), |it| it != LengthKind::Trace);
        let provider = self.config.get("request_generator.provider", parse_choice)?;
        let path = match args.trace.take() {
            None if provider == Some(Provider::Trace) && !has_other_contents => {
                let path = self.config.file("trace_request_generator.trace_file", "--trace")?;
                path.ok_or_else(|| usage("the config asks for a trace: give --trace FILE"))?
            }
            None => return Ok(None),
            Some(path) => path,
        };
        let shape = Shape::of(&path)?;
        if has_other_contents || (!shape.fields.lengths && args.lengths.is_none()) {
            let slot = if args.arrivals_file.is_some() {
                &mut args.trace
            } else {
                &mut args.arrivals_file
            };
            *slot = Some(path);
            return Ok(None);
        }
        let wants_times = args.lengths.is_none() || args.arrivals == Some(ArrivalKind::Trace);
        if shape.has_blocks || (shape.fields.times && wants_times) {
            args.lengths = None;
            return Ok(Some((path, shape)));
        }
        args.lengths_file = Some(path);
        Ok(None)
    }

    fn replay(&mut self, path: PathBuf, shape: Shape) -> Result<(u64, Contents, Arrivals)> {
        let section = "trace_request_generator";
        let requests = self.args.requests.take().unwrap_or(MAX_REQUESTS);
        let mut options = self.sizes(section, Fields { lengths: true, ..shape.fields })?;
        options.min_length = self.args.min_length.take().unwrap_or(0);
        if shape.fields.times {
            options.date_order = self.args.date_order.take();
            (options.start, options.end) = (self.args.start_time.take(), self.args.end_time.take());
        }
        let mut share = 0.0;
        if shape.has_blocks {
            options.block_size = self.args.trace_block_size.take().unwrap_or(options.block_size);
            if f64::from(options.block_size) * options.prompt_scale < 1.0 {
                let size = options.block_size;
                return Err(usage(format!(
                    "--prompt-scale must be at least 1/{size}: a token a block"
                )));
            }
        } else {
            options.day = pick!(self.date, parse_date, "{section}.date");
            share = self.args.prefix_share.take().unwrap_or(0.0);
        }
        let trace = Trace::open(path, options, requests)?;

        let is_timed = shape.fields.times && self.args.arrivals_file.is_none();
        let arrivals = match self.arrival_kind(ArrivalKind::Trace) {
            None | Some(ArrivalKind::Trace) if is_timed => {
                self.args.arrivals = None;
                let scale = pick!(self.time_scale, parse_time_scale, "{section}.time_scale_factor");
                Arrivals::Trace { trace: trace.clone(), scale: scale.unwrap_or(1.0) }
            }
            _ => self.arrivals(requests)?,
        };
        Ok((requests, Contents::Replayed { trace, share }, arrivals))
    }

    fn sizes(&mut self, section: &str, fields: Fields) -> Result<Options> {
        let prompt_scale = pick!(self.prompt_scale, parse_factor, "{section}.prefill_scale_factor");
        let output_scale = pick!(self.output_scale, parse_factor, "{section}.decode_scale_factor");
        Ok(Options {
            prompt_scale: prompt_scale.unwrap_or(1.0),
            output_scale: output_scale.unwrap_or(1.0),
            max_length: pick!(self.max_length, parse_tokens, "{section}.max_tokens"),
            ..Options::all(fields)
        })
    }

    fn contents(&mut self, requests: u64, max_tokens: Option<u32>) -> Result<Contents> {
        let Some(path) = self.args.dataset.take() else {
            let share = self.args.prefix_share.take().unwrap_or(0.0);
            return Ok(Contents::Drawn { lengths: self.lengths(requests)?, share });
        };
        let args = &mut self.args;
        let exact = args.output_tokens.take();
        let tokens = exact.or(max_tokens).unwrap_or(OUTPUT_TOKENS);
        let reply = Reply { tokens, is_exact: exact.is_some() };
        if args.request_from_text {
            return Ok(Contents::Text { text: text::read(&path)?.into(), path, reply });
        }
        let filter = Filter {
            min_length: args.min_length.take().unwrap_or(4),
            max_length: args.max_length.take().unwrap_or(if args.multi_turn { 8192 } else { 2048 }),
            multi_turn: args.multi_turn.then(|| args.conversations.take().unwrap_or(8)),
            system_role: args.system_role,
        };
        text::ensure_rereadable(&path)?;
        Ok(Contents::Chats { chats: Chats::open(path, filter, requests)?, reply })
    }

    fn lengths(&mut self, requests: u64) -> Result<Lengths> {
        let args = &mut self.args;
        let configured =
            self.config.get("synthetic_request_generator.length_provider", parse_choice)?;
        let has_range = args.min_length.or(args.max_length).is_some();
        let kind = match (args.lengths.take(), configured) {
            (Some(kind), _) => kind,
            _ if args.lengths_file.is_some() => LengthKind::Trace,
            _ if args.prompt_tokens.is_some() => LengthKind::Fixed,
            _ if args.theta.is_some() || args.scramble == Some(true) => LengthKind::Zipf,
            (_, None | Some(LengthKind::Fixed)) if has_range => LengthKind::Uniform,
            (_, configured) => configured.unwrap_or(LengthKind::Fixed),
        };
        Ok(match kind {
            LengthKind::Fixed => {
                let section = "fixed_request_length_generator";
                let prompt = pick!(self.prompt_tokens, parse_tokens, "{section}.prefill_tokens");
                let output = pick!(self.output_tokens, parse_tokens, "{section}.decode_tokens");
                let (prompt, output) = (prompt.unwrap_or(4096), output.unwrap_or(OUTPUT_TOKENS));
                Lengths::Fixed(Length { prompt, output })
            }
            LengthKind::Uniform => {
                Lengths::Uniform(self.totals("uniform_request_length_generator")?)
            }
            LengthKind::Zipf => {
                let section = "zipf_request_length_generator";
                Lengths::Zipf {
                    totals: self.totals(section)?,
                    theta: pick!(self.theta, parse_theta, "{section}.theta").unwrap_or(0.6),
                    scramble: pick!(self.scramble, parse_switch, "{section}.scramble")
                        == Some(true),
                }
            }
            LengthKind::Trace => {
                let section = "trace_request_length_generator";
                let flag = self.args.lengths_file.take();
                let path = self.file(flag, section, "lengths")?;
                let mut options = self.sizes(section, Fields { lengths: true, times: false })?;
                let least = pick!(self.min_length, parse_least, "{section}.min_tokens");
                options.min_length = least.unwrap_or(0);
                Lengths::of_trace(&Trace::open(path, options, 0)?, requests, self.seed)?
            }
        })
    }

    fn totals(&mut self, section: &str) -> Result<Totals> {
        let least = pick!(self.min_length, parse_least, "{section}.min_tokens");
        let most = pick!(self.max_length, parse_tokens, "{section}.max_tokens");
        let key = format!("{section}.prefill_to_decode_ratio");
        let ratio = pick!(self.prefill_to_decode_ratio, parse_factor, "{key}").unwrap_or(20.0);
        // A bound that is left out gives way to the other.
        let most = most.unwrap_or(least.unwrap_or(0).max(4096));
        let least = least.unwrap_or(if most < 1024 { most / 4 } else { 1024 }).max(2);
        if least > most {
            return Err(usage(format!(
                "--max-length is {most}, below the --min-length of {least}"
            )));
        }
        Ok(Totals { range: least..=most, ratio })
    }

    /// The kind that the flags name or imply, where `otherwise` would hold without them.
    fn arrival_kind(&self, otherwise: ArrivalKind) -> Option<ArrivalKind> {
        let Args { arrivals, arrivals_file, cv, qps, .. } = &self.args;
        match arrivals {
            Some(kind) => Some(*kind),
            None if arrivals_file.is_some() => Some(ArrivalKind::Trace),
            None if cv.is_some() => Some(ArrivalKind::Gamma),
            None if otherwise == ArrivalKind::Gamma => None,
            None => qps.map(|_| ArrivalKind::Poisson),
        }
    }

    fn arrivals(&mut self, requests: u64) -> Result<Arrivals> {
        let key = "synthetic_request_generator.interval_provider";
        let configured = self.config.get(key, parse_choice)?.unwrap_or(ArrivalKind::Static);
        let kind = self.arrival_kind(configured).unwrap_or(configured);
        self.args.arrivals = None;
        Ok(match kind {
            ArrivalKind::Static => Arrivals::Static,
            ArrivalKind::Poisson => {
                let qps = pick!(self.qps, parse_factor, "poisson_request_interval_generator.qps");
                Arrivals::Poisson { qps: qps.unwrap_or(1.0) }
            }
            ArrivalKind::Gamma => {
                let section = "gamma_request_interval_generator";
                Arrivals::Gamma {
                    qps: pick!(self.qps, parse_factor, "{section}.qps").unwrap_or(1.0),
                    cv: pick!(self.cv, parse_cv, "{section}.cv").unwrap_or(0.5),
                }
            }
            ArrivalKind::Trace => {
                let section = "trace_request_interval_generator";
                let flag = self.args.arrivals_file.take();
                let path = self.file(flag, section, "arrivals")?;
                let options = Options {
                    date_order: self.args.date_order.take(),
                    day: self.args.date.take(),
                    start: pick!(self.start_time, parse_moment, "{section}.start_time"),
                    end: pick!(self.end_time, parse_moment, "{section}.end_time"),
                    ..Options::all(Fields { lengths: false, times: true })
                };
                let scale = pick!(self.time_scale, parse_time_scale, "{section}.time_scale_factor");
                let trace = Trace::open(path, options, requests)?;
                Arrivals::Trace { trace, scale: scale.unwrap_or(1.0) }
            }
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

    /// A line that lists the flags without an effect.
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
