//! The root of a context's keys: all that its rows depend on, but for the tokens.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;

use kvkeep_compat::retired::{self, Evidence};
use kvkeep_engine::folder::{Folder, Record};
use kvkeep_engine::{Key, KeyBuilder, WatchedFile};

use super::computation::Computation;
use super::parts::CacheTensor;
use super::sample::Memory;
use crate::api;
use crate::model::Model;
use crate::process::Process;
use crate::sys::private;

/// A context's key, and the record that tells other builds of its settings.
pub fn identify(
    process: &Process,
    model: &Model,
    memory: Memory<'_>,
    computation: &Computation,
    is_lossy: bool,
) -> Result<(Key, Record), String> {
    let Memory { info, unpaged, .. } = memory;
    let folder = process.store.folder();
    let model = model.identity(folder).map_err(|e| format!("cannot identify the model: {e}"))?;
    let build = build(folder).map_err(|e| format!("cannot identify this llama.cpp: {e}"))?;

    let mut key = KeyBuilder::new("rows");
    key.bytes(&process.config.namespace).bytes(model.0);
    let mut settings = key.clone();
    key.bytes(&build).bytes(computation.signature.0);
    add_memory_and_overrides(&mut key, memory);
    let evidence = Evidence {
        cells_input: &info.cells_input,
        has_rotation_input: private::has_rotation_input(),
        has_window: !info.window.is_empty(),
        is_quantized: info.all_planes().any(|plane| plane.element_type.is_quantized()),
    };
    let key = retired::replace(key.finish(), evidence);
    // All that is computed on top of lossy rows hangs from this root too: rows, checkpoints and
    // receipts. Which planes are quantized follows from their types and sizes.
    let key = if is_lossy { KeyBuilder::new("q8_0").bytes(key.0).finish() } else { key };

    settings.number(retired::RULES).bytes(computation.hyperparameters.0).number(is_lossy.into());
    settings.number(unpaged.map_or(0, |unpaged| unpaged.layout.bytes as i64));
    add_memory_and_overrides(&mut settings, memory);
    let build = KeyBuilder::new("build").bytes(build).finish();
    Ok((key, Record::new(settings.finish(), build, computation.signature)))
}

fn add_memory_and_overrides(key: &mut KeyBuilder, Memory { info, unpaged, .. }: Memory<'_>) {
    key.number(info.planes.len() as i64);
    add_planes(key, info.all_planes());
    if let Some(window) = unpaged.and_then(|unpaged| unpaged.window.as_ref()) {
        key.number(window.span.tokens as i64);
    }
    if let Some(form) = unpaged.and_then(|unpaged| unpaged.form) {
        // Whole states are kept as llama.cpp writes them, which depends on more settings than rows do.
        key.bytes(form.0);
    }
    for value in metadata_overrides(env::args_os()) {
        key.bytes(value.as_bytes());
    }
}

pub fn add_planes<'a, 'k>(
    key: &'k mut KeyBuilder,
    planes: impl IntoIterator<Item = &'a CacheTensor>,
) -> &'k mut KeyBuilder {
    planes.into_iter().fold(key, |key, plane| {
        key.bytes(&plane.name).bytes(plane.element_type.name()).number(plane.row_bytes as i64)
    })
}

/// llama.cpp's commit, or the content of its library if it was built from anything else.
fn build(folder: &Folder) -> io::Result<Vec<u8>> {
    if let Some(version) = api::source_version() {
        return Ok(version.into());
    }
    let library = File::open(api::library().ok_or(io::ErrorKind::NotFound)?)?;
    Ok(WatchedFile::new(library)?.identity(folder)?.0.into())
}

/// A second net, for an override that escapes the graph's signature, such as one that only swaps
/// two layers' settings. llama.cpp has no call that lists them, so this covers the flag alone.
fn metadata_overrides(arguments: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let arguments: Vec<_> = arguments.collect();
    let is_override = |pair: &&[OsString]| pair[0] == "--override-kv" || pair[0] == "--override_kv";
    arguments.windows(2).filter(is_override).map(|pair| pair[1].clone()).collect()
}
