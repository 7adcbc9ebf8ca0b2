//! Every fault ends in right rows, which `restore` checks, and in a folder that heals.

mod disks;
mod files;
mod newer;
mod processes;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use kvkeep_engine::folder::upkeep::{self, Fault, Finding};
use kvkeep_engine::folder::{Counters, Label};
use kvkeep_engine::{Checkpoint, CheckpointChain, Key, Prefix, Role, Store, WatchedFile};

use crate::support::{prefix, restore, save, store, tree};

const RECEIPT: (Key, &[u8]) = (Key([7; 32]), b"a receipt");
const STATE: [u8; 500] = [9; 500];

/// A store that pins the first block of each prompt.
fn pinning(dir: &Path) -> Store {
    store(dir, |config| config.pin = 100)
}

fn prompt() -> Prefix {
    prefix(0..600)
}

/// Does all that a server does with a folder, and checks whatever comes back from it. True if
/// nothing was missing.
fn serve(store: &Store) -> bool {
    let folder = store.folder();
    let prompt = prompt();
    let model = WatchedFile::new(File::open("Cargo.toml").unwrap()).unwrap();
    let identity = model.identity(folder).unwrap();
    assert_eq!(identity, model.identity_beside("/dev/null".as_ref()).unwrap());
    folder.label(prompt.root(), &label(identity));

    folder.peer_leases(&prompt);
    let _lease = folder.lease(&prompt, 0..prompt.len());
    let restored = restore(store, &prompt);
    let found = store.find_checkpoint(&prompt, prompt.len()..=prompt.len());
    let payload = found.and_then(|found| found.read(&mut Vec::new()).map(<[u8]>::to_vec));
    let receipt = folder.notes("receipt").get(RECEIPT.0);

    let mut chain = CheckpointChain::default();
    chain.push(prompt.len(), Role::Lasting);
    let checkpoint = Checkpoint::new(prompt.clone(), STATE.into(), &chain);
    assert!(payload.iter().all(|payload| payload == checkpoint.payload()));
    assert!(receipt.iter().all(|receipt| receipt == RECEIPT.1));

    store.count(Counters { hits: 1, ..Counters::default() });
    save(store, &prompt);
    store.save_checkpoint(&checkpoint);
    folder.notes("receipt").put(RECEIPT.0, RECEIPT.1);
    restored == prompt.len() && payload.is_some() && receipt.is_some()
}

fn label(model_identity: Key) -> Label {
    let [model_path, model_name, namespace, store_type, cache_type, llama_version] =
        ["/model.gguf", "Model", "", "native", "f16", "1"].map(String::from);
    let namespace_key = Label::key_of_namespace(&namespace);
    Label {
        model_identity,
        namespace_key,
        model_path,
        model_name,
        namespace,
        store_type,
        cache_type,
        llama_version,
        record: None,
    }
}

fn verify(dir: &Path, dry_run: bool) -> Vec<Finding> {
    upkeep::verify(dir, dry_run, &|_, _, _| true, &|_, _| {}).unwrap().findings
}

/// Only a count of the files shows that one has changed its size in place.
#[track_caller]
fn assert_sound(dir: &Path, case: &str) {
    let mut findings = verify(dir, true);
    findings.retain(|finding| finding.fault != Fault::Miscounted);
    assert!(findings.is_empty(), "{case}: {findings:?}");
}

/// The content of each regular file but the tag, which is only for other programs.
fn contents(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let files = tree(dir)
        .into_iter()
        .filter(|(path, metadata)| metadata.is_file() && !path.ends_with("CACHEDIR.TAG"));
    files.map(|(path, _)| (path.clone(), fs::read(path).unwrap())).collect()
}
