//! The devices that can be measured here, and how much work each is given.

use std::sync::Arc;
use std::time::Duration;

use kvkeep_engine::kernels::{self, Kernels, Place};

use crate::case::Case;
use crate::cases;
use crate::workload::BLOCK_ROWS;

/// The tokens of a long conversation. As q8_0, their rows are 882 MB.
pub const LONG_PROMPT: usize = 28_930;

/// Far more than processors' caches hold.
const LEAST_BYTES: usize = 256 << 20;

/// The keys and values of Qwen2.5-7B's 28 layers.
pub const PLANES: usize = 56;

#[derive(Clone, Copy)]
pub struct Device {
    /// How its ids start.
    pub name: &'static str,
    /// Where its cache lies.
    pub place: Place,
    /// Otherwise cases are only checked, and are tiny.
    pub is_timed: bool,
}

impl Device {
    /// The CPU, and the first GPU if there is one. Says what each is.
    pub fn all(is_timed: bool) -> Vec<Self> {
        eprintln!("cpu runs the back end {}", kernels::for_host().name());
        let mut all = vec![Self { name: "cpu", place: Place::Heap, is_timed }];
        match kvkeep_cuda::devices().as_deref() {
            Ok([first, ..]) if is_timed && first.contains("stand-in") => {
                eprintln!("cuda is left out: the stand-in driver says nothing about speed");
            }
            Ok([first, ..]) => {
                eprintln!("cuda runs on {first}");
                all.push(Self { name: "cuda", place: Place::Gpu(0), is_timed });
            }
            Ok([]) => eprintln!("cuda is left out: there is no GPU"),
            Err(error) => eprintln!("cuda is left out: {error}"),
        }
        all
    }

    pub fn is_cpu(self) -> bool {
        self.place == Place::Heap
    }

    pub fn kernels(self) -> Arc<dyn Kernels> {
        match self.place {
            Place::Gpu(gpu) => kvkeep_cuda::kernels(gpu).expect("cannot start the CUDA back end"),
            Place::Heap | Place::Pinned => kernels::for_host(),
        }
    }

    pub fn cases(self) -> impl Iterator<Item = &'static Case> {
        cases::SHARED.iter().chain(if self.is_cpu() { cases::CPU_ONLY } else { cases::CUDA_ONLY })
    }

    /// How long each id is measured for. A GPU's times are shorter and steadier.
    pub fn measurement_time(self) -> Duration {
        Duration::from_millis(if self.is_cpu() { 500 } else { 150 })
    }

    pub fn planes(self) -> usize {
        if self.is_timed { PLANES } else { 4 }
    }

    /// How many tokens a run moves, if the cache's rows have this size.
    pub fn tokens(self, row_bytes: usize) -> usize {
        match (self.is_timed, self.is_cpu()) {
            (true, true) => LEAST_BYTES.div_ceil(PLANES * row_bytes).next_multiple_of(BLOCK_ROWS),
            (true, false) => LONG_PROMPT,
            (false, true) => 2 * BLOCK_ROWS,
            (false, false) => BLOCK_ROWS + LONG_PROMPT % BLOCK_ROWS,
        }
    }

    /// How many of them one call moves. The host's back end would share more among threads.
    pub fn call_rows(self, tokens: usize) -> usize {
        if self.is_cpu() { BLOCK_ROWS } else { tokens }
    }
}
