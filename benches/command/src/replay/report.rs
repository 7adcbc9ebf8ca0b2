//! The outcome of a replay, as a table or as JSON.

use std::fmt;
use std::num::NonZeroUsize;

use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

use super::policies::{Policy, Request};

#[derive(Serialize)]
pub struct Report {
    requests: usize,
    blocks: usize,
    /// With one capacity: that of the one policy, or else kvkeep's.
    #[serde(skip_serializing_if = "Option::is_none")]
    hit_ratio: Option<f64>,
    /// By capacity, and then in the order of `policies`.
    pub results: Vec<Outcome>,
    #[serde(skip)]
    pub policies: Vec<Policy>,
}

#[derive(Serialize)]
pub struct Outcome {
    pub capacity_blocks: usize,
    pub policy: Policy,
    hit_blocks: usize,
    pub hit_ratio: f64,
}

impl Report {
    /// Runs the replays.
    pub fn of(requests: &[Request], capacities: &[NonZeroUsize], policies: &[Policy]) -> Self {
        let blocks = requests.iter().map(|request| request.blocks.len()).sum();
        let mut results = Vec::new();
        for capacity_blocks in capacities.iter().map(|capacity| capacity.get()) {
            for &policy in policies {
                let hit_blocks = policy.hits(requests, capacity_blocks);
                let hit_ratio = hit_blocks as f64 / blocks as f64;
                results.push(Outcome { capacity_blocks, policy, hit_blocks, hit_ratio });
            }
        }
        let only = if let [policy] = policies { *policy } else { Policy::Kvkeep };
        let hit_ratio = ratio_of(&results, only).filter(|_| capacities.len() == 1);
        Self { requests: requests.len(), blocks, hit_ratio, results, policies: policies.into() }
    }
}

fn ratio_of(outcomes: &[Outcome], policy: Policy) -> Option<f64> {
    outcomes.iter().find(|outcome| outcome.policy == policy).map(|outcome| outcome.hit_ratio)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let compares = [Policy::Lru, Policy::Kvkeep].iter().all(|it| self.policies.contains(it));
        let labels = self.policies.iter().map(|policy| policy.label());
        let header = ["capacity, blocks"].into_iter().chain(labels);
        let mut table = Table::new();
        table.load_style(presets::ASCII_MARKDOWN);
        table.set_header(Vec::from_iter(header.chain(compares.then_some("kvkeep / LRU"))));
        for row in self.results.chunks(self.policies.len()) {
            let mut cells = vec![row[0].capacity_blocks.to_string()];
            cells.extend(row.iter().map(|outcome| format!("{:.4}", outcome.hit_ratio)));
            if let Some((ours, lru)) = ratio_of(row, Policy::Kvkeep).zip(ratio_of(row, Policy::Lru))
            {
                cells.push(if lru > 0.0 { format!("{:.2}x", ours / lru) } else { "-".into() });
            }
            table.add_row(cells);
        }
        for column in table.column_iter_mut() {
            column.set_cell_alignment(CellAlignment::Right);
        }
        let Self { requests, blocks, .. } = self;
        write!(f, "The share of blocks hit, of {blocks} in {requests} requests\n\n{table}")
    }
}
