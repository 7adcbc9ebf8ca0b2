//! Chooses what the requests hold, unless a trace is replayed.

use anyhow::Result;

use super::super::args::LengthKind;
use super::super::chats::{Chats, Filter};
use super::super::lengths::{Length, Lengths, Totals};
use super::super::recipe::{Contents, Reply};
use super::super::trace::Trace;
use super::super::{parse, recording};
use super::{Choices, usage};
use crate::input::record::Fields;
use crate::input::text;

const OUTPUT_TOKENS: u32 = 512;
const TRACE_SECTION: &str = "trace_request_length_generator";

impl Choices<'_> {
    /// A data set's chats have no tools, so one of requests with tools is a recording.
    pub(super) fn find_recording(&mut self) {
        let args = &mut self.args;
        let wants_chats = args.multi_turn || args.request_from_text;
        if let Some(path) = args.dataset.take_if(|path| !wants_chats && recording::has_tools(path))
        {
            let warning = format!("{} has tools, so it is sent as by --replay", path.display());
            self.warnings.push(warning);
            args.replay = Some(path);
        }
    }

    pub(super) fn contents(&mut self, requests: u64, max_tokens: Option<u32>) -> Result<Contents> {
        if let Some(path) = self.args.replay.take() {
            return Ok(Contents::Recorded { path });
        }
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
        Ok(Contents::Chats { chats: Chats::open(path, filter, requests)?, reply })
    }

    /// The kind that the flags name or imply, or else the config's.
    fn length_kind(&mut self) -> Result<LengthKind> {
        let args = &mut self.args;
        let configured =
            self.config.get("synthetic_request_generator.length_provider", parse::choice)?;
        let has_range = args.min_length.or(args.max_length).is_some();
        let plain = if has_range { LengthKind::Uniform } else { LengthKind::Fixed };
        Ok(match (args.lengths.take(), configured) {
            (Some(kind), _) => kind,
            _ if args.lengths_file.is_some() => LengthKind::Trace,
            _ if args.prompt_tokens.is_some() => LengthKind::Fixed,
            _ if args.theta.is_some() || args.scramble == Some(true) => LengthKind::Zipf,
            (_, None | Some(LengthKind::Fixed)) => plain,
            (_, Some(LengthKind::Trace)) => {
                let stand_in = if has_range { "lengths are uniform" } else { "lengths are fixed" };
                let is_lost = self.lacks_trace(TRACE_SECTION, "--lengths-file", stand_in);
                if is_lost { plain } else { LengthKind::Trace }
            }
            (_, Some(configured)) => configured,
        })
    }

    fn lengths(&mut self, requests: u64) -> Result<Lengths> {
        Ok(match self.length_kind()? {
            LengthKind::Fixed => {
                let section = "fixed_request_length_generator";
                let prompt = pick!(self.prompt_tokens, parse::tokens, "{section}.prefill_tokens");
                let output = pick!(self.output_tokens, parse::tokens, "{section}.decode_tokens");
                let prompt = prompt.unwrap_or(4096);
                let output = output.unwrap_or(OUTPUT_TOKENS);
                Lengths::Fixed(Length { prompt, output })
            }
            LengthKind::Uniform => {
                Lengths::Uniform(self.totals("uniform_request_length_generator")?)
            }
            LengthKind::Zipf => {
                let section = "zipf_request_length_generator";
                Lengths::Zipf {
                    totals: self.totals(section)?,
                    theta: pick!(self.theta, parse::theta, "{section}.theta").unwrap_or(0.6),
                    scramble: pick!(self.scramble, parse::switch, "{section}.scramble")
                        == Some(true),
                }
            }
            LengthKind::Trace => {
                let section = TRACE_SECTION;
                let flag = self.args.lengths_file.take();
                let path = self.file(flag, section, "lengths")?;
                let mut options =
                    self.sizes(section, Fields { lengths: true, ..Fields::default() })?;
                let least = pick!(self.min_length, parse::least, "{section}.min_tokens");
                options.min_length = least.unwrap_or(0);
                Trace::open(path, options, 0)?.shuffled_lengths(requests, self.seed)?
            }
        })
    }

    fn totals(&mut self, section: &str) -> Result<Totals> {
        let least = pick!(self.min_length, parse::least, "{section}.min_tokens");
        let most = pick!(self.max_length, parse::tokens, "{section}.max_tokens");
        let key = format!("{section}.prefill_to_decode_ratio");
        let ratio = pick!(self.prefill_to_decode_ratio, parse::factor, "{key}").unwrap_or(20.0);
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
}
