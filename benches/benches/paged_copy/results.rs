//! Keeps the time of every run, to end with a table of ratios to memcpy.

use std::time::{Duration, Instant};

use criterion::Bencher;

/// The name of the benchmark that the others in its group are compared with.
pub const YARDSTICK: &str = "memcpy";

struct Row {
    group: String,
    name: &'static str,
    bytes: usize,
    times: Vec<Duration>,
}

impl Row {
    fn median_bytes_per_second(&self) -> f64 {
        let mut times = self.times.clone();
        times.sort();
        self.bytes as f64 / times[times.len() / 2].as_secs_f64()
    }
}

#[derive(Default)]
pub struct Results {
    rows: Vec<Row>,
}

impl Results {
    /// Lets criterion time `run`, which moves `bytes`, and takes the times down too.
    pub fn measure(
        &mut self,
        bencher: &mut Bencher,
        (group, name): (&str, &'static str),
        bytes: usize,
        mut run: impl FnMut(),
    ) {
        let mut times = Vec::new();
        bencher.iter(|| {
            let start = Instant::now();
            run();
            times.push(start.elapsed());
        });
        match self.rows.last_mut() {
            Some(row) if row.group == group && row.name == name => row.times.extend(times),
            _ => self.rows.push(Row { group: group.into(), name, bytes, times }),
        }
    }

    pub fn print(&self) {
        if self.rows.is_empty() {
            return;
        }
        println!("| {:<38} | back end |   GB/s | of memcpy |", "copy");
        println!("|{:-<40}|----------|-------:|----------:|", "");
        for rows in self.rows.chunk_by(|a, b| a.group == b.group) {
            let yardstick = rows.iter().find(|row| row.name == YARDSTICK);
            for row @ Row { group, name, .. } in rows {
                let speed = row.median_bytes_per_second();
                let ratio = yardstick.map(|yardstick| speed / yardstick.median_bytes_per_second());
                let ratio = ratio.map(|ratio| format!("{ratio:.2}")).unwrap_or_default();
                println!("| {group:<38} | {name:<8} | {:>6.1} | {ratio:>9} |", speed / 1e9);
            }
        }
    }
}
