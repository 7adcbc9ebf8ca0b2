//! Times one id with criterion, and outlives its failure.

use std::cell::{LazyCell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use criterion::{Criterion, SamplingMode, Throughput};

use crate::setup::Run;
use crate::table::Row;

/// `None` if the filter leaves the id out, and then `prepare` is not called.
pub fn measure<'a>(
    criterion: &mut Criterion,
    (group, name): (String, &'static str),
    bytes: Option<usize>,
    prepare: impl FnOnce() -> Run<'a>,
) -> Option<Row> {
    let mut ids = criterion.benchmark_group(&group);
    ids.sampling_mode(SamplingMode::Flat);
    if let Some(bytes) = bytes {
        ids.throughput(Throughput::Bytes(bytes as u64));
    }
    let run = LazyCell::new(|| RefCell::new(prepare()));
    let mut times = Vec::new();
    // Only a panic gets out of criterion without a time being recorded.
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        ids.bench_function(name, |bencher| {
            let mut run = run.borrow_mut();
            bencher.iter(|| {
                let start = Instant::now();
                run();
                times.push(start.elapsed());
            });
        });
    }));
    times.sort_unstable();
    let seconds = match outcome {
        Ok(()) => Some(times.get(times.len() / 2)?.as_secs_f64()),
        Err(_) => None,
    };
    Some(Row { group, name, bytes, seconds })
}
