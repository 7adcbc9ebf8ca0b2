//! Gathers the misses that have one cause, and prices them.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use kvkeep_engine::counters::Reason;
use kvkeep_engine::folder::Doubt;
use kvkeep_metrics::{Miss, MissRecord};
use serde::Serialize;

use super::causes::{self, Cause};
use super::contrast::{self, Contrast};

/// A date or an id first differs at any of its tokens, which are fewer than this.
const MAX_FIELD_TOKENS: u64 = 32;

/// What some requests have had to compute.
#[derive(Default, Serialize)]
pub struct Cost {
    pub requests: u64,
    pub tokens: u64,
    pub time_s: f64,
}

/// The misses of one model that have one cause.
#[derive(Serialize)]
pub struct Group {
    pub reason: &'static str,
    pub detail: Option<String>,
    pub cause: Option<Cause>,
    pub remedy: String,
    pub model: String,
    #[serde(flatten)]
    pub cost: Cost,
    /// The least and the greatest token at which reuse ended.
    pub first_token: u64,
    pub last_token: u64,
    /// When the latest request ended, in Unix seconds.
    pub latest: f64,
    /// That of the latest request for which the folder holds the most.
    pub difference: Option<Contrast>,
}

/// One request's miss.
struct Examined<'a> {
    record: &'a MissRecord,
    miss: &'a Miss,
    contrast: Option<Contrast>,
    cause: Option<Cause>,
    time_s: f64,
}

/// The groups, the costliest first, and what new text has cost.
pub fn of(records: &[MissRecord]) -> (Vec<Group>, Cost) {
    let paces = paces(records);
    let examined = records.iter().filter_map(|it| Examined::new(it, paces[&*it.request.model]));
    let (new_text, mut misses): (Vec<_>, Vec<_>) =
        examined.partition(|it| it.miss.reason == Reason::NewText && it.cause.is_none());
    misses.sort_by_key(|it| (it.kind(), it.miss.token));
    let mut groups = Vec::from_iter(misses.chunk_by(Examined::belongs_with).map(Group::of));
    groups.sort_by(|a, b| b.cost.time_s.total_cmp(&a.cost.time_s));
    (groups, Cost::of(&new_text))
}

/// Each model's mean seconds for a token. A single request's time has its neighbours' in it.
fn paces(records: &[MissRecord]) -> BTreeMap<&str, f64> {
    let mut sums = BTreeMap::<&str, (f64, f64)>::new();
    for MissRecord { request, compute_time, .. } in records {
        let (seconds, tokens) = sums.entry(&request.model).or_default();
        *seconds += compute_time.as_secs_f64();
        *tokens += request.computed as f64;
    }
    sums.into_iter().map(|(model, (seconds, tokens))| (model, seconds / tokens.max(1.0))).collect()
}

impl<'a> Examined<'a> {
    fn new(record: &'a MissRecord, pace: f64) -> Option<Self> {
        let miss = record.request.miss.as_ref()?;
        let contrast = Contrast::of(&record.difference);
        let cause = record.needed_bytes.map(|_| Cause::Budget);
        let cause = cause.or(miss.detail.starts_with(Doubt::SUBJECT).then_some(Cause::Upgrade));
        let cause = cause.or_else(|| Cause::of(contrast.as_ref()?));
        Some(Self { record, miss, contrast, cause, time_s: pace * record.request.computed as f64 })
    }

    /// All that a group's misses have in common.
    fn kind(&self) -> (&'a str, usize, &'a str, Option<Cause>) {
        (&self.record.request.model, self.miss.reason as usize, &self.miss.detail, self.cause)
    }

    /// Whether the next one by token has the same cause.
    fn belongs_with(&self, next: &Self) -> bool {
        let leeway = match (self.miss.reason, self.cause) {
            (Reason::Diverged, None) => 0,
            (_, Some(cause)) if !cause.wanders() => MAX_FIELD_TOKENS,
            _ => u64::MAX,
        };
        self.kind() == next.kind() && next.miss.token - self.miss.token <= leeway
    }
}

impl Cost {
    fn of(misses: &[Examined<'_>]) -> Self {
        misses.iter().fold(Self::default(), |sum, it| Self {
            requests: sum.requests + 1,
            tokens: sum.tokens.saturating_add(it.record.request.computed),
            time_s: sum.time_s + it.time_s,
        })
    }
}

impl Group {
    /// There is at least one miss, and they are in the order of their tokens.
    fn of(misses: &[Examined<'_>]) -> Self {
        let Examined { record, miss, cause, .. } = misses[0];
        let needed_bytes = misses.iter().filter_map(|it| it.record.needed_bytes).max();
        let latest = misses.iter().map(|it| it.record.request.ended).max().unwrap_or(UNIX_EPOCH);
        let contrasts = misses.iter().filter_map(|it| Some((it.contrast.as_ref()?, it.record)));
        let shown =
            contrasts.max_by_key(|(it, record)| (it.sides().is_some(), record.request.ended));
        Self {
            reason: miss.reason.name(),
            detail: Some(contrast::for_json(&miss.detail)).filter(|detail| !detail.is_empty()),
            cause,
            remedy: causes::remedy(miss.reason, cause, needed_bytes.unwrap_or(0)),
            model: contrast::for_json(&record.request.model),
            cost: Cost::of(misses),
            first_token: miss.token,
            last_token: misses[misses.len() - 1].miss.token,
            latest: latest.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
            difference: shown.map(|(contrast, _)| contrast.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use kvkeep_metrics::{Difference, Request};

    use super::*;

    fn record(model: &str, reason: Reason, token: usize, days: [&str; 2]) -> MissRecord {
        let [old, new] = days.map(|day| Some(format!("It is {day}.").into_bytes()));
        let request = Request {
            ended: UNIX_EPOCH,
            model: model.into(),
            tokens: 1000,
            restored: token as u64,
            shifted: 0,
            computed: 1000 - token as u64,
            tier: None,
            restore_time: Duration::ZERO,
            miss: Some(Miss::at(token, reason)),
        };
        let difference = Difference { offset: 6, old, new };
        MissRecord {
            compute_time: Duration::from_millis(request.computed * model.len() as u64),
            request,
            needed_bytes: None,
            difference: if reason == Reason::Diverged { difference } else { Difference::default() },
        }
    }

    #[test]
    fn a_cause_is_one_group_for_each_model_and_place_and_the_slowest_comes_first() {
        let dates =
            [23, 900, 24, 23].map(|at| record("a", Reason::Diverged, at, ["Monday", "Friday"]));
        let unknown = [30, 31, 30].map(|at| record("a", Reason::Diverged, at, ["hot", "cold"]));
        let others = [
            record("a", Reason::Evicted, 0, [""; 2]),
            record("a", Reason::Evicted, 500, [""; 2]),
            record("a", Reason::NewText, 0, [""; 2]),
            record("large", Reason::Diverged, 23, ["Monday", "Friday"]),
        ];
        let (groups, new_text) = of(&[&dates[..], &unknown, &others].concat());
        let summary =
            |it: &Group| (it.cost.requests, it.cost.tokens, it.first_token, it.last_token);
        let expected = [
            (1, 977, 23, 23),
            (3, 2930, 23, 24),
            (2, 1940, 30, 30),
            (2, 1500, 0, 500),
            (1, 969, 31, 31),
            (1, 100, 900, 900),
        ];
        assert_eq!(Vec::from_iter(groups.iter().map(summary)), expected);
        assert!((groups[0].cost.time_s - 4.885).abs() < 1e-9);
        assert_eq!((new_text.requests, new_text.tokens), (1, 1000));
    }
}
