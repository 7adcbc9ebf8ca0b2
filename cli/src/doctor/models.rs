//! The check `model`: which commands get a trial, and what is said of its verdicts.

use std::ffi::OsString;
use std::{env, fmt, fs};

use kvkeep_compat::programs::CommandLine;
use serde::Serialize;

use super::{Check, Status};
use crate::output::printable;
use crate::program;
use crate::trial::{Served, Trial, Verdict};
use crate::units::Count;

/// What is known of a command's models.
pub enum Finding {
    /// Nothing, for this reason.
    NotTried(&'static str),
    Known(Served),
}

/// A router's model in the report.
#[derive(Serialize)]
pub struct RoutedModel {
    name: String,
    /// `None` if the trial did not tell.
    cached: Option<bool>,
    detail: String,
}

impl Finding {
    /// Tries the command if it is llama-server, unless its arguments settle the matter.
    pub fn of(command: &[OsString], trial: Option<&Trial<'_>>) -> Self {
        let line = CommandLine(command.to_vec());
        let is_server = line.is_server() || is_link_to_server(command);
        // A router's preset goes before a variable, though not before an argument.
        let is_off = line.turns_caching_off(|name| env::var_os(name).filter(|_| !is_server));
        let told = is_off.then_some("the program is told not to cache prompts");
        if let Some(reason) = line.measurement().or(told) {
            return Self::Known(Served::Model(Verdict::PassesThrough(reason.into())));
        }
        match trial {
            _ if !is_server => Self::NotTried("only llama-server is given a trial"),
            Some(trial) => Self::Known(trial.run(command.get(1..).unwrap_or_default())),
            None => Self::NotTried("that takes a trial"),
        }
    }

    /// Whether a trial has left it open if anything will be cached.
    pub fn is_open(&self) -> bool {
        self.count(Some(true)) == 0 && self.count(None) > 0
    }

    /// Why the command's only model gets exact reuse in place of shifted.
    pub fn cannot_shift(&self) -> Option<&str> {
        match self {
            Self::Known(Served::Model(Verdict::Cached { cannot_shift, .. })) => {
                cannot_shift.as_deref()
            }
            _ => None,
        }
    }

    /// It fails only if nothing will be cached: many routers have an embedding model too.
    pub(super) fn check(&self) -> Check {
        let cached = self.count(Some(true));
        let unknown = self.count(None);
        let total = self.verdicts().len();
        let status = match total {
            0 => Status::Note,
            _ if cached == total => Status::Ok,
            _ if cached + unknown == 0 => Status::Failed,
            _ => Status::Note,
        };
        let models = Count(total as u64, "model");
        let router = format!("the router has {models}, and {cached} will be cached");
        let detail = match self {
            Self::NotTried(why) => {
                format!("cannot tell: {why}; the verdict is logged when the program starts")
            }
            Self::Known(Served::Model(verdict)) => describe(verdict),
            _ if total == 0 => "a router without models; add -m or -hf to try one".into(),
            _ if unknown == 0 => router,
            _ => format!("{router}; cannot tell for {unknown}"),
        };
        Check::new("model", status, detail)
    }

    /// Whether clients are going to see the hits. The cache works either way.
    pub(super) fn check_counts(&self) -> Check {
        let of_cached = self.verdicts().into_iter().filter_map(|verdict| match verdict {
            Verdict::Cached { uncounted, .. } => Some(uncounted),
            _ => None,
        });
        let (status, detail) = match of_cached.max() {
            None => (Status::Note, "cannot tell: that takes a trial of a cached model".into()),
            Some(None) => (Status::Ok, "replies count restored tokens as cached".into()),
            Some(Some(why)) => (
                Status::Note,
                format!(
                    "cache_n and cached_tokens are not corrected, as {why}; `kvkeep top` shows the \
                     hits, and so does llama-server 1.0.0 with shared libraries"
                ),
            ),
        };
        Check::new("counts", status, detail)
    }

    pub fn routed_models(&self) -> Vec<RoutedModel> {
        let Self::Known(Served::Router(models)) = self else { return Vec::new() };
        let routed = |(name, verdict): &(String, Verdict)| RoutedModel {
            name: name.clone(),
            cached: is_cached(verdict),
            detail: printable(&describe(verdict)),
        };
        models.iter().map(routed).collect()
    }

    fn verdicts(&self) -> Vec<&Verdict> {
        match self {
            Self::NotTried(_) => Vec::new(),
            Self::Known(Served::Model(verdict)) => vec![verdict],
            Self::Known(Served::Router(models)) => models.iter().map(|(_, it)| it).collect(),
        }
    }

    fn count(&self, cached: Option<bool>) -> usize {
        self.verdicts().into_iter().filter(|verdict| is_cached(verdict) == cached).count()
    }
}

impl fmt::Display for RoutedModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", printable(&self.name), self.detail)
    }
}

fn is_link_to_server(command: &[OsString]) -> bool {
    let Some((name, arguments)) = command.split_first() else { return false };
    let target = program::find(name).and_then(|path| fs::canonicalize(path).ok());
    target.is_some_and(|path| CommandLine([&[path.into()], arguments].concat()).is_server())
}

fn is_cached(verdict: &Verdict) -> Option<bool> {
    match verdict {
        Verdict::Cached { .. } => Some(true),
        Verdict::PassesThrough(_) => Some(false),
        Verdict::Unknown(_) => None,
    }
}

fn describe(verdict: &Verdict) -> String {
    match verdict {
        Verdict::Cached { summary, .. } => format!("will be cached: {summary}"),
        Verdict::PassesThrough(why) => format!("passes through: {why}"),
        Verdict::Unknown(why) => format!("cannot tell: {why}"),
    }
}
