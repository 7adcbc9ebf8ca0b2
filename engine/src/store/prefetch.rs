//! Brings a prefix's rows closer before they are needed.

use super::{Cursor, Store};
use crate::{Checkpoint, KvCache, Prefix};

impl Store {
    /// Copies the blocks of a prefix to the pools and marks them as used, while `go_on` says so.
    pub fn refresh(
        &self,
        prefix: &Prefix,
        cache: &KvCache,
        staging: &mut Vec<u8>,
        go_on: impl Fn() -> bool,
    ) {
        self.touch(prefix);
        self.promote(prefix, cache, staging, go_on);
    }

    /// Reads the files of a prefix that no pool has, so that the system keeps them in memory. With
    /// checkpoints that includes the latest, which also goes to the RAM pool.
    pub fn read_ahead(
        &self,
        prefix: &Prefix,
        has_checkpoints: bool,
        staging: &mut Vec<u8>,
        go_on: impl Fn() -> bool + Sync,
    ) {
        if self.folder_view().is_some() {
            self.load_files(prefix, 0, false, &go_on);
        }
        if has_checkpoints
            && go_on()
            && let lookup = self.look_up(prefix, 0, &mut Cursor::default())
            && let Some(found) = self.find_local_checkpoint(prefix, 1..=lookup.positions.end)
            && let Some(payload) = found.read(staging).filter(|_| found.is_slow)
        {
            let mut prefix = prefix.clone();
            prefix.truncate(found.position);
            self.save_checkpoint(&Checkpoint::from_payload(prefix, payload.into()));
        }
    }
}
