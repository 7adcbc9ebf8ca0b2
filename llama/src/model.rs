//! The loaded models, each known by the files that llama.cpp opened for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use kvkeep_engine::folder::Folder;
use kvkeep_engine::{Key, KeyBuilder, WatchedFile};
use parking_lot::Mutex;

use crate::api::Context;

static MODELS: Mutex<BTreeMap<usize, Arc<Model>>> = Mutex::new(BTreeMap::new());

/// The files of a model or an adapter, in the order in which they were first opened.
pub struct Model {
    files: Vec<WatchedFile>,
}

/// Records the files of the model at `address`. If any of them escaped us, it stays unknown.
pub fn register(address: usize, opened: Vec<Option<WatchedFile>>) {
    forget(address);
    if let Some(model) = Model::of(opened).filter(|_| address != 0) {
        MODELS.lock().insert(address, Arc::new(model));
    }
}

pub fn forget(address: usize) {
    MODELS.lock().remove(&address);
}

/// What people call a context's model: its file's name, or that in its metadata if the file is not
/// called `*.gguf`.
pub fn name(context: Context) -> String {
    let file_name = |model: Arc<Model>| {
        let name = model.first_file().path().file_name()?.to_string_lossy().into_owned();
        name.to_lowercase().ends_with(".gguf").then_some(name)
    };
    let name = find(context.model()).and_then(file_name);
    let name = name.unwrap_or_else(|| context.metadata(c"general.name"));
    if name.is_empty() { "unknown".into() } else { name }
}

pub fn find(address: usize) -> Option<Arc<Model>> {
    MODELS.lock().get(&address).cloned()
}

impl Model {
    /// `None` if there are no files, or if any escaped us.
    pub fn of(opened: Vec<Option<WatchedFile>>) -> Option<Self> {
        let mut files: Vec<WatchedFile> = Vec::new();
        for file in opened {
            let file = file?;
            if !files.iter().any(|known| known.is_same_file(&file)) {
                files.push(file);
            }
        }
        (!files.is_empty()).then_some(Self { files })
    }

    /// The key of all its files' content.
    pub fn identity(&self, folder: &Folder) -> std::io::Result<Key> {
        let mut key = KeyBuilder::new("model");
        for file in &self.files {
            key.bytes(file.identity(folder)?.0);
        }
        Ok(key.finish())
    }

    /// The file that the host named. A split model has more.
    pub fn first_file(&self) -> &WatchedFile {
        &self.files[0]
    }

    /// Weights are mapped, so a write to a file changes the model that is running.
    pub fn was_written(&self) -> bool {
        self.files.iter().any(WatchedFile::was_written)
    }
}
