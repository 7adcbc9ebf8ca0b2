//! Tells the folder what a root stands for, so that `kvkeep ls` can name its blocks.

use kvkeep_engine::config::StoreType;
use kvkeep_engine::folder::{Label, Record};
use kvkeep_engine::{Claim, Key};

use super::parts::CacheTensor;
use super::{Attachment, GraphInfo};
use crate::api::{self, Context};
use crate::model::Model;
use crate::process::Process;

pub fn write(
    Claim { root, record }: Claim,
    process: &Process,
    context: Context,
    model: &Model,
    info: &GraphInfo,
    is_lossy: bool,
) {
    let mut types = types_of(&info.planes);
    for name in types_of(&info.window) {
        if !types.contains(&name) {
            types.push(name);
        }
    }
    types.extend(info.is_opaque.then_some("state"));
    put(root, Some(record), process, context, model, &types, is_lossy);
}

/// A draft head's rows go by its target's name, so that they are cleared with that one's.
pub fn write_for_draft(root: Key, process: &Process, target: &Attachment, planes: &[CacheTensor]) {
    put(root, None, process, target.context, &target.model, &types_of(planes), false);
}

/// The type of each stretch of a page.
fn types_of(planes: &[CacheTensor]) -> Vec<&'static str> {
    let mut types = Vec::from_iter(planes.iter().map(|plane| plane.element_type.name()));
    types.dedup();
    types
}

fn put(
    root: Key,
    record: Option<Record>,
    process: &Process,
    context: Context,
    model: &Model,
    types: &[&str],
    is_lossy: bool,
) {
    let folder = process.store.folder();
    let file = model.first_file();
    let Ok(identity) = file.identity(folder) else { return };
    let label = Label {
        model_identity: identity,
        namespace_key: Label::key_of_namespace(&process.config.namespace),
        model_path: file.path().to_string_lossy().into(),
        model_name: context.metadata(c"general.name"),
        namespace: process.config.namespace.clone(),
        store_type: if is_lossy { StoreType::Q8_0 } else { StoreType::Native }.to_string(),
        cache_type: types.join("/"),
        llama_version: api::source_version().unwrap_or_default(),
        record,
    };
    folder.label(root, &label);
}
