//! Working memory that starts on a cache line.

use bytemuck::{Pod, Zeroable};

use super::matrix::Matrix;
use super::span::LINE;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; LINE]);

/// Room for a matrix whose rows start on cache lines and do not evict each other. It is left
/// uninitialized: each byte is written before it is read.
pub(super) struct ScratchMatrix {
    lines: Vec<Line>,
    stride: usize,
}

impl ScratchMatrix {
    pub fn new(rows: usize, row_bytes: usize) -> Self {
        let row_lines = row_bytes.div_ceil(LINE) | 1;
        Self { lines: Vec::with_capacity(rows * row_lines), stride: row_lines * LINE }
    }

    pub fn matrix(&mut self) -> Matrix {
        Matrix { start: self.lines.as_mut_ptr().cast(), stride: self.stride }
    }
}

/// Room for a row's values.
pub(super) struct ScratchRow {
    lines: Vec<Line>,
    values: usize,
}

impl ScratchRow {
    pub fn new(values: usize) -> Self {
        Self { lines: vec![Line::zeroed(); (values * size_of::<f32>()).div_ceil(LINE)], values }
    }

    pub fn values(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.values]
    }
}
