//! The keys that llama.cpp computes for the same tokens at several positions.

use std::collections::BTreeMap;
use std::process::Command;

use bytemuck::pod_read_unaligned;
use kvkeep_engine::kernels::Element;
use kvkeep_tests::{compile, dependency, model};

/// Fewer than any test model's sliding window, so that a state has them all.
pub const TOKENS: usize = 40;

/// conda-forge's libraries, and the newest build.
pub const BUILDS: [&str; 2] = ["llama-9222", "llama"];

/// How llama.cpp is told to keep its cache.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub element: Element,
    /// `LLAMA_ATTN_ROT_DISABLE`.
    pub forbids_hadamard: bool,
}

/// For the first token at each of the positions, the rows of each layer that has keys.
pub fn computed(
    build: &str,
    name: &str,
    setting: Setting,
    positions: &[i32],
) -> BTreeMap<i32, Vec<Vec<u8>>> {
    let libraries = dependency(build).join("lib");
    let flags = [
        format!("-L{}", libraries.display()),
        format!("-Wl,-rpath,{},--allow-shlib-undefined", libraries.display()),
    ];
    let linked = ["-rdynamic", "-lllama", "-lggml-base", "-ldl"].map(String::from);
    let program = compile("keys", &format!("keys-{build}"), build, &[&flags[..], &linked].concat());

    let mut command = Command::new(program);
    command.arg(model(name)).arg(format!("{:?}", setting.element).to_lowercase());
    command.arg(TOKENS.to_string()).args(positions.iter().map(i32::to_string));
    command.env("LLAMA_ATTN_ROT_DISABLE", if setting.forbids_hadamard { "1" } else { "0" });
    let output = command.output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} ended with {}: {log}", output.status);
    parse(&output.stdout)
}

fn parse(mut output: &[u8]) -> BTreeMap<i32, Vec<Vec<u8>>> {
    // A state has the layers with a sliding window last.
    let mut keys = BTreeMap::<i32, BTreeMap<i32, Vec<u8>>>::new();
    while let Some((header, rest)) = output.split_at_checked(size_of::<[i32; 3]>()) {
        let [position, layer, bytes]: [i32; 3] = pod_read_unaligned(header);
        let rows;
        (rows, output) = rest.split_at(bytes as usize);
        keys.entry(position).or_default().entry(layer).or_default().extend(rows);
    }
    keys.into_iter().map(|(position, layers)| (position, layers.into_values().collect())).collect()
}
