//! The Markdown table that ends a run.

use crate::targets::{Target, targets};

const HEADER: [&str; 5] = ["Id", "Median, ms", "GB/s", "Speed beside its peers", "Target"];

/// What became of one id.
pub struct Row {
    pub group: String,
    pub name: &'static str,
    /// What a run is rated by, unless it moves no rows.
    pub bytes: Option<usize>,
    /// The median time of a run. `None` if the id failed.
    pub seconds: Option<f64>,
}

pub fn print(rows: &[Row]) {
    let mut lines = vec![HEADER.map(String::from)];
    for group in rows.chunk_by(|a, b| a.group == b.group) {
        lines.extend(group.iter().map(|row| columns(row, group)));
    }
    let widths: [usize; 5] =
        std::array::from_fn(|column| lines.iter().map(|l| l[column].len()).max().unwrap_or(0));
    lines.insert(1, widths.map(|width| "-".repeat(width)));
    for line in lines {
        let padded = line.iter().zip(widths).enumerate().map(|(column, (text, width))| {
            if matches!(column, 1 | 2) {
                format!("{text:>width$}")
            } else {
                format!("{text:width$}")
            }
        });
        println!("| {} |", padded.collect::<Vec<_>>().join(" | "));
    }
}

fn columns(row: &Row, group: &[Row]) -> [String; 5] {
    let id = format!("{}/{}", row.group, row.name);
    let Some(seconds) = row.seconds else {
        return [&id, "FAILED", "", "", ""].map(String::from);
    };
    let time = format!("{:.3}", seconds * 1e3);
    let speed = row.bytes.map(|bytes| format!("{:.1}", bytes as f64 / seconds / 1e9));
    if row.name != "kvkeep" {
        return [id, time, speed.unwrap_or_default(), String::new(), String::new()];
    }

    let ratio_to = |name| Some(group.iter().find(|peer| peer.name == name)?.seconds? / seconds);
    let peers = group.iter().map(|peer| peer.name).filter(|&name| name != row.name);
    let ratios = peers.filter_map(|name| Some(format!("{:.2}x {name}", ratio_to(name)?)));
    let verdicts = targets(&row.group).map(|target| {
        let is_met = match target {
            Target::Ratio(least, peer) => ratio_to(peer).map(|ratio| ratio >= least),
            Target::Milliseconds(most) => Some(seconds * 1e3 <= most),
        };
        format!("{target}{}", is_met.map_or("", |is_met| if is_met { ": met" } else { ": MISSED" }))
    });
    [id, time, speed.unwrap_or_default(), list(ratios), list(verdicts)]
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}
