//! A harness that runs the released `kvkeep` on the real llama-server, as a user would.
//!
//! It panics on any failure, as its callers are tests and benchmarks.

mod cache;
mod devices;
mod library;
mod mooncake;
mod paths;
mod prefix;
mod proxy;
mod reader;
mod reply;
mod server;
mod valkey;

pub use cache::Cache;
pub use devices::{RpcServer, vulkan_variables};
pub use library::{library_dir, library_flags, library_header};
pub use mooncake::Mooncake;
pub use paths::{cargo, compile, dependency, model, preload, root, target_dir};
pub use prefix::{build_dir, cmake, installed, make, succeed};
pub use proxy::Proxy;
pub use reader::{Calls, Prediction, Reading, tokenize};
pub use reply::Reply;
pub use rustix::process::Signal;
pub use server::{Launch, Server, wait_until};
pub use valkey::Valkey;

/// A token's id.
pub type Token = u32;

/// Tokens that are ordinary words in every test model. Prompts of different seeds below 253 differ
/// in their first token.
pub fn words(seed: u64, count: usize) -> Vec<Token> {
    let mut random = fastrand::Rng::with_seed(seed);
    let first = std::iter::once(259 + (seed % 253) as Token);
    first.chain(std::iter::repeat_with(|| random.u32(259..512))).take(count).collect()
}

/// A prompt followed by [`words`].
pub fn then(start: &[Token], seed: u64, count: usize) -> Vec<Token> {
    [start, &words(seed, count)].concat()
}

/// The length of the difference, as a share of the length of `theirs`.
pub fn relative_error(ours: &[f32], theirs: &[f32]) -> f64 {
    assert_eq!(ours.len(), theirs.len());
    let square = |value: f32| f64::from(value) * f64::from(value);
    let difference: f64 = ours.iter().zip(theirs).map(|(ours, theirs)| square(ours - theirs)).sum();
    (difference / theirs.iter().copied().map(square).sum::<f64>()).sqrt()
}

/// The lines that kvkeep wrote to a log, without their common start.
pub fn our_lines(log: &str) -> Vec<String> {
    log.lines().filter_map(|line| Some(line.split_once("kvkeep: ")?.1.into())).collect()
}

/// The tokens that those lines say kvkeep has computed to test its contexts.
pub fn tested_tokens(lines: &[String]) -> usize {
    let count = |line: &String| {
        let (count, _) = line.split_once("tested with ")?.1.split_once(' ')?;
        count.parse::<usize>().ok()
    };
    lines.iter().filter_map(count).sum()
}
