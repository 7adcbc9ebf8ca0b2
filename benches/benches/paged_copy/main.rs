//! Paged KV copy on each back end, beside memcpy.

mod memory;
mod results;
mod workload;

use std::sync::Arc;
use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput};
use kvkeep_engine::kernels::{self, Kernels, Portable, Scalar};

use memory::{GpuBuffer, HostBuffer};
use results::{Results, YARDSTICK};
use workload::{CASES, DIRECTIONS, Direction, MODELS, Workload};

fn main() {
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    let back_ends = back_ends();
    let mut results = Results::default();
    for model in MODELS {
        for (case_name, case) in CASES {
            let workload = Workload::new(model, case);
            for (direction_name, direction) in DIRECTIONS {
                let name = format!("{direction_name}/{case_name}/{}", model.name);
                compare(&mut criterion, &mut results, &name, &workload, direction, &back_ends);
            }
        }
    }
    criterion.final_summary();
    results.print();
}

fn back_ends() -> Vec<Arc<dyn Kernels>> {
    let mut all = vec![kernels::for_host(), Arc::new(Portable), Arc::new(Scalar)];
    all.dedup_by_key(|kernels| kernels.name());
    match kvkeep_cuda::devices().and_then(|names| Ok((names, kvkeep_cuda::kernels(0)?))) {
        Ok((names, _)) if names[0].contains("stand-in") => {
            eprintln!("cuda is left out: the stand-in driver says nothing about speed");
        }
        Ok((names, cuda)) => {
            eprintln!("cuda runs on {}", names[0]);
            all.push(cuda);
        }
        Err(error) => eprintln!("cuda is left out: {error}"),
    }
    all
}

/// Times memcpy and then each back end. Buffers are made on first use, as a filter may skip all.
fn compare(
    criterion: &mut Criterion,
    results: &mut Results,
    name: &str,
    workload: &Workload,
    direction: Direction,
    back_ends: &[Arc<dyn Kernels>],
) {
    let bytes = workload.bytes();
    let mut group = criterion.benchmark_group(name);
    group.throughput(Throughput::Bytes(bytes as u64)).sampling_mode(SamplingMode::Flat);
    let allocate = || (HostBuffer::new(bytes), vec![1; workload.payload_bytes()]);
    let (mut on_host, mut on_gpu) = (None, None);

    group.bench_function(YARDSTICK, |bencher| {
        let (cache, payloads) = on_host.get_or_insert_with(allocate);
        let run = || workload.memcpy(direction, cache, payloads);
        results.measure(bencher, (name, YARDSTICK), bytes, run);
    });
    for kernels in back_ends {
        let mut checked = false;
        group.bench_function(kernels.name(), |bencher| {
            let (cache, payloads) = on_host.get_or_insert_with(allocate);
            let cache = match kernels.name() {
                "cuda" => on_gpu.get_or_insert_with(|| GpuBuffer::new(bytes)).address,
                _ => cache.address(),
            };
            // SAFETY: the cache has the workload's size, and lies where the back end works.
            let run = |direction, payloads: &mut [u8]| unsafe {
                workload.run(&**kernels, direction, cache, payloads);
            };
            if !std::mem::replace(&mut checked, true) {
                check_round_trip(payloads, run);
            }
            results.measure(bencher, (name, kernels.name()), bytes, || run(direction, payloads));
        });
    }
}

/// A back end that loses bytes is not timed.
fn check_round_trip(payloads: &mut [u8], run: impl Fn(Direction, &mut [u8])) {
    fastrand::fill(payloads);
    run(Direction::Scatter, payloads);
    let mut returned = vec![0; payloads.len()];
    run(Direction::Gather, &mut returned);
    assert!(returned == payloads, "gather did not return what scatter was given");
}
