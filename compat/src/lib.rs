//! All that depends on llama.cpp's version. A new release of llama.cpp should change this crate
//! and no other.
//!
//! Nothing here is taken on trust. `kvkeep-llama` proves each assumption when it attaches to a
//! context, with the test in its `attach` folder that this table names.
//!
//! | Assumption | Proven by | If that fails |
//! |---|---|---|
//! | [`exports`]: which calls change a batch or a memory | Any other call is watched | The context leaves the cache |
//! | [`private_symbol!`] and [`layouts`]: the table of cells | `direct_test`, `defrag_test` | Long restores are slower; no defragmentation |
//! | [`state_format`]: positions in a state | `copy_test` | The context passes through |
//! | [`state_format`]: the size of its headers | `memory_kind` | Checkpoints are whole states |
//! | [`slot_file`] | The key in the file's receipt | That slot passes through |
//! | [`window`]: a window's state | `unpaged_test`, `self_test` | The context passes through |
//! | [`values`]: where a checkpoint has its values | `sample` | The context passes through |
//! | [`programs`]: the server's calls at a prompt's start | Each request anew | It is not cached |
//! | [`layouts`]: the server's list of tokens | Its length, at each request | Files are read ahead a batch at a time |
//! | [`slot_stats`]: a slot's counts of prompt tokens | The first prompt's counts, and the server's JSON of a sample | The server counts hits as computed |
//! | [`names`] | `copy_test`, `draft`, and the root's fingerprint | ggml moves the rows; the context passes through; a miss |
//!
//! [`server_options`] and [`server_log`] only serve `kvkeep doctor`, and [`retired`] only changes
//! keys.

pub mod exports;
pub mod layouts;
pub mod names;
pub mod programs;
pub mod retired;
pub mod server_log;
pub mod server_options;
pub mod slot_file;
pub mod slot_stats;
pub mod state_format;
mod symbols;
pub mod values;
pub mod window;
