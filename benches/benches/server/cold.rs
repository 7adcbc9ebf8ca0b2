//! A hit whose files are not in the page cache, beside a stock slot file and plain reads.
//!
//! The servers skip their arithmetic, so that a long prompt is soon in the cache. No figure includes
//! any.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use kvkeep_tests::{Cache, preload, words};
use rustix::fs::{Advice, fadvise};
use serde_json::json;

use crate::{launch, median, restore_ms, timed};

const TOKENS: usize = 7000;
const ROUNDS: usize = 15;
const READERS: [usize; 3] = [1, 8, 32];

pub fn run() {
    let cache = Cache::default();
    let launch = launch("-c 8192 -fa on").preload(&preload("no_compute"));
    let launch = launch.path("--slot-save-path", cache.scratch());
    let prompt = words(0, TOKENS + 1);
    let request = || json!({"n_predict": 1, "logit_bias": [[300, 100]]});
    let first = launch.cached(&cache);
    first.complete_with(&prompt, request());
    first.stop();
    let stock = launch.stock();
    stock.complete_with(&prompt, request());
    let slot = |action| {
        stock.request(&format!("/slots/0?action={action}"), Some(&json!({"filename": "slot"})))
    };
    slot("save");
    let slot_file = [cache.scratch().join("slot")];
    let blocks = cache.blocks();
    let cached = launch.cached(&cache);

    // For each round, without and with the page cache: kvkeep, the slot file and each plain read.
    let round = |is_cold: bool| {
        let prepare = |files| {
            if is_cold {
                evict(files)
            }
        };
        // Another first token leaves the slot nothing to reuse.
        cached.complete_with(&words(1, 1), request());
        prepare(&blocks[..]);
        timed(&cached, &prompt, request());
        let mut times = vec![restore_ms(&cached, TOKENS)];
        prepare(&slot_file);
        times.push(slot("restore")["timings"]["restore_ms"].as_f64().unwrap());
        for readers in READERS {
            prepare(&blocks);
            times.push(read_ms(&blocks, readers));
        }
        times
    };
    let rounds = Vec::from_iter((0..ROUNDS).map(|_| [true, false].map(round)));

    let bytes: u64 = blocks.iter().map(|path| path.metadata().unwrap().len()).sum();
    println!(
        "\nRestoring {TOKENS} tokens, {} MB (medians of {ROUNDS} rounds)\n",
        bytes / 1_000_000
    );
    println!(
        "| Page cache | kvkeep, ms | Slot file, ms | Best plain read, ms | Speed / slot file | \
         Speed / plain read |"
    );
    println!("|---|---|---|---|---|---|");
    for (row, name) in ["Dropped", "Warm"].into_iter().enumerate() {
        let time = |column: usize| median(rounds.iter().map(|round| round[row][column]));
        let ours = time(0);
        let slot = time(1);
        let read = (2..2 + READERS.len()).map(time).fold(f64::INFINITY, f64::min);
        let [to_slot, to_read] = [slot / ours, read / ours];
        println!("| {name} | {ours:.1} | {slot:.1} | {read:.1} | {to_slot:.2} | {to_read:.2} |");
    }
}

/// Drops files from the page cache, which keeps what has not been written yet.
fn evict(files: &[PathBuf]) {
    for file in files.iter().map(|path| File::open(path).unwrap()) {
        file.sync_all().unwrap();
        fadvise(&file, 0, None, Advice::DontNeed).unwrap();
    }
}

/// Each reader takes one file after another, and neither checks nor keeps what it reads.
fn read_ms(files: &[PathBuf], readers: usize) -> f64 {
    let next = AtomicUsize::new(0);
    let read = || {
        let mut buffer = vec![0; 256 << 10];
        while let Some(path) = files.get(next.fetch_add(1, Ordering::Relaxed)) {
            let mut file = File::open(path).unwrap();
            fadvise(&file, 0, None, Advice::Sequential).unwrap();
            while file.read(&mut buffer).unwrap() > 0 {}
        }
    };
    let start = Instant::now();
    thread::scope(|scope| (0..readers).for_each(|_| _ = scope.spawn(read)));
    start.elapsed().as_secs_f64() * 1e3
}
