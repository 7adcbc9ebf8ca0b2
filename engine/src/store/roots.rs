//! Keeps apart the rows of processes that have the same key and yet compute other rows.

use super::Store;
use crate::{Fingerprint, Key, KeyBuilder};

/// More kinds of rows under one key mean that the process does not compute the same rows twice.
const MAX_VARIANTS: i64 = 8;

impl Store {
    /// The root for a process with this key and this fingerprint: the key itself, unless the folder
    /// has other rows under that. An error says why there is none.
    pub fn claim_root(&self, key: Key, fingerprint: Fingerprint) -> Result<Key, &'static str> {
        let variant = |number| KeyBuilder::new("variant").bytes(key.0).number(number).finish();
        let mut roots = [key].into_iter().chain((1..MAX_VARIANTS).map(variant));
        let root = loop {
            let root = roots.next();
            let root =
                root.ok_or("it computes other rows than every earlier start with these settings")?;
            if self.folder().admits(root, &fingerprint).ok_or("the cache folder does not answer")? {
                break root;
            }
        };
        if root != key {
            log::info!("an earlier start with these settings computed other rows; they stay apart");
        }
        if let Some(remote) = self.remote() {
            remote.fingerprints.add(root, fingerprint);
        }
        Ok(root)
    }
}
