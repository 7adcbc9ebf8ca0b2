//! The speeds that kvkeep's kernels are meant to reach.

use std::fmt;

use Target::{Milliseconds, Ratio};

#[derive(Clone, Copy)]
pub enum Target {
    /// At least this many times a peer's speed.
    Ratio(f64, &'static str),
    /// At most this time.
    Milliseconds(f64),
}

const TARGETS: &[(&str, Target)] = &[
    ("cpu-copy", Ratio(0.85, "memcpy")),
    ("cpu-defrag", Ratio(0.8, "memcpy")),
    ("cpu-quantize", Ratio(2.0, "ggml")),
    // Or else the speed of memory.
    ("cpu-quantize", Ratio(1.0, "memcpy")),
    ("cpu-dequantize", Ratio(2.0, "ggml")),
    ("cpu-rope", Ratio(0.6, "memcpy")),
    ("cpu-transfer", Ratio(0.85, "memcpy")),
    ("cpu-rope-q8_0-hadamard", Ratio(0.4, "memcpy")),
    ("cpu-quantize-transposed", Ratio(0.7, "memcpy")),
    ("cpu-defrag-transposed", Ratio(0.7, "memcpy")),
    ("cpu-distance-q8_0", Ratio(0.5, "memcpy")),
    ("cpu-blend-q8_0", Ratio(0.5, "memcpy")),
    ("cuda-copy", Ratio(0.9, "memcpy")),
    ("cuda-defrag", Ratio(0.9, "memcpy")),
    ("cuda-quantize", Ratio(0.8, "memcpy")),
    ("cuda-dequantize", Ratio(0.8, "memcpy")),
    ("cuda-rope", Ratio(0.8, "memcpy")),
    ("cuda-fused", Ratio(0.85, "memcpy")),
    ("cuda-copy-scattered", Ratio(0.85, "memcpy")),
    ("cuda-copy-pages", Ratio(0.85, "memcpy")),
    ("cuda-rope-q8_0-hadamard", Ratio(0.6, "memcpy")),
    ("cuda-quantize-transposed", Ratio(0.7, "memcpy")),
    ("cuda-defrag-transposed", Ratio(0.7, "memcpy")),
    ("cuda-distance-q8_0", Ratio(0.5, "memcpy")),
    ("cuda-blend-q8_0", Ratio(0.5, "memcpy")),
    ("cuda-transfer", Ratio(0.9, "memcpy")),
    // On an H100.
    ("cuda-transfer", Milliseconds(25.0)),
];

/// The targets of a group's `kvkeep`.
pub fn targets(group: &str) -> impl Iterator<Item = Target> {
    TARGETS.iter().filter(move |(name, _)| *name == group).map(|&(_, target)| target)
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Ratio(ratio, peer) => write!(f, "{ratio}x {peer}"),
            Milliseconds(most) => write!(f, "{most} ms"),
        }
    }
}
