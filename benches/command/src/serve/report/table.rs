//! The results as tables and remarks, for the terminal and for the page.

use std::{fmt, iter};

use comfy_table::{CellAlignment, Table, presets};
use kvkeep_cli_common::units::Count;

use super::summary::{Spread, Summary, ratio};
use super::{Report, Run};

/// A mean wait for the client beyond this is queueing, and gets rows of its own.
const NOTICEABLE_QUEUE_MS: f64 = 5.0;
/// The most kinds of error that are listed for a run.
const SHOWN_ERRORS: usize = 5;

/// A table's cells, the header first.
pub type Rows = Vec<Vec<String>>;

type Measure<T> = (&'static str, fn(&Summary) -> Option<T>);

const TIMES: [Measure<Spread>; 5] = [
    ("TTFT", |it| it.ttft_ms),
    ("TPOT", |it| it.tpot_ms),
    ("inter-token", |it| it.itl_ms),
    ("end-to-end", |it| it.latency_ms),
    ("queue in the client", |it| it.queue_ms),
];

const TIMES_WITH_QUEUE: [Measure<Spread>; 2] = [
    ("TTFT with queue", |it| it.ttft_with_queue_ms),
    ("end-to-end with queue", |it| it.latency_with_queue_ms),
];

/// A row that no run has a value for is left out.
const TOTALS: [Measure<String>; 16] = [
    ("completed", |it| Some(it.completed.to_string())),
    ("failed", |it| Some(share(it.failed, it.failed_ratio))),
    ("truncated", |it| Some(share(it.truncated, it.truncated_ratio))),
    ("cancelled", |it| (it.cancelled > 0).then(|| it.cancelled.to_string())),
    ("not sent", |it| (it.unsent > 0).then(|| it.unsent.to_string())),
    ("duration, s", |it| Some(format!("{:.2}", it.duration_s))),
    ("requests/s", |it| Some(format!("{:.2}", it.requests_per_s))),
    ("prompt tokens/s", |it| it.prompt_tokens.map(|_| format!("{:.1}", it.prompt_tokens_per_s))),
    ("output tokens/s", |it| Some(format!("{:.1}", it.output_tokens_per_s))),
    ("prompt tokens", |it| Some(it.prompt_tokens?.to_string())),
    ("cached by the server", |it| of_prompts(it, it.tokens_cached)),
    ("restored by kvkeep", |it| of_prompts(it, it.tokens_restored)),
    ("shifted by kvkeep", |it| of_prompts(it, it.tokens_shifted.filter(|tokens| *tokens > 0))),
    ("computed", |it| of_prompts(it, it.tokens_computed)),
    ("an ideal cache computes", |it| of_prompts(it, it.tokens_ideal)),
    ("computed / ideal", |it| {
        let ideal = it.tokens_ideal.filter(|ideal| *ideal > 0)?;
        Some(format!("{:.3}", it.tokens_computed? as f64 / ideal as f64))
    }),
];

fn share(count: impl fmt::Display, ratio: f64) -> String {
    format!("{count} ({:.1}%)", 100.0 * ratio)
}

fn of_prompts(summary: &Summary, tokens: Option<u64>) -> Option<String> {
    Some(share(tokens?, ratio(tokens? as f64, summary.prompt_tokens? as f64)))
}

impl Report {
    /// The table of times, and that of totals.
    pub(super) fn tables(&self) -> [Rows; 2] {
        [self.times(), self.totals()]
    }

    fn times(&self) -> Rows {
        let mut queues = self.runs.iter().filter_map(|run| run.summary.queue_ms);
        let has_queue = queues.any(|queue| queue.mean > NOTICEABLE_QUEUE_MS);
        let mut rows = vec![["ms", "mean", "median", "p90", "p99"].map(String::from).into()];
        for (name, spread) in TIMES.iter().chain(TIMES_WITH_QUEUE.iter().filter(|_| has_queue)) {
            for run in &self.runs {
                let name = run.arm.map_or(name.to_string(), |_| format!("{name}, {}", run.label));
                let times = spread(&run.summary).map(|it| [it.mean, it.median, it.p90, it.p99]);
                let cells = (0..4).map(|i| times.map_or("-".into(), |it| format!("{:.2}", it[i])));
                rows.push(iter::once(name).chain(cells).collect());
            }
        }
        rows
    }

    fn totals(&self) -> Rows {
        let header = iter::once("").chain(self.runs.iter().map(|run| run.label));
        let mut rows = vec![header.map(String::from).collect()];
        for (name, total) in TOTALS {
            let cells = Vec::from_iter(self.runs.iter().map(|run| total(&run.summary)));
            if cells.iter().any(Option::is_some) {
                let cells = cells.into_iter().map(|cell| cell.unwrap_or("-".into()));
                rows.push(iter::once(name.into()).chain(cells).collect());
            }
        }
        rows
    }

    /// The gains, the errors and the notes, a line for each.
    pub(super) fn remarks(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some((kvkeep, others)) = self.runs.split_first() {
            lines.extend(others.iter().filter_map(|other| gain(kvkeep, other)));
        }
        for run in &self.runs {
            for (error, count) in run.errors().into_iter().take(SHOWN_ERRORS) {
                let count = Count(count as u64, "request");
                lines.push(format!("[{}] {count} failed: {error}", run.label));
            }
        }
        lines.extend(self.interrupted.then(|| "Interrupted: these are the results so far.".into()));
        lines.extend(self.notes.iter().map(|note| format!("Note: {note}.")));
        lines
    }
}

/// Runs are only compared if both answered as many requests.
fn gain(kvkeep: &Run, other: &Run) -> Option<String> {
    let [ours, theirs] = [kvkeep, other].map(|run| &run.summary);
    let ttft = ratio(ours.ttft_with_queue_ms?.mean, theirs.ttft_with_queue_ms?.mean);
    let queued = if ours.queue_ms?.mean > NOTICEABLE_QUEUE_MS { " with queue" } else { "" };
    let tokens = ratio(ours.tokens_computed? as f64, theirs.tokens_computed? as f64);
    (ours.completed == theirs.completed).then(|| {
        format!(
            "kvkeep against {}: mean TTFT{queued} {:+.1}%, tokens computed {:+.1}%, throughput {:.2}x",
            other.label,
            100.0 * (ttft - 1.0),
            100.0 * (tokens - 1.0),
            ratio(ours.requests_per_s, theirs.requests_per_s)
        )
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tables = self.tables().map(|mut rows| {
            let mut table = Table::new();
            table.load_style(presets::ASCII_MARKDOWN).set_header(rows.remove(0)).add_rows(rows);
            for column in table.column_iter_mut().skip(1) {
                column.set_cell_alignment(CellAlignment::Right);
            }
            table.to_string()
        });
        let text =
            [self.config.subject().join("\n"), tables.join("\n\n"), self.remarks().join("\n")]
                .join("\n\n");
        f.write_str(text.trim_end())
    }
}
