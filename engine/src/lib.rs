//! The cache itself. It knows neither llama.cpp nor CUDA: a KV cache is planes and cells.

pub mod config;
pub mod kernels;
mod shape;

pub use shape::{PAGE_ROWS, Shape};
