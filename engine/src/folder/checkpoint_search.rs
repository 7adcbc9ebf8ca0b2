//! Finds the latest checkpoint of a prefix, which may lie at any position, in a few file calls.
//!
//! A listing of `blocks/` names all checkpoints, and holds until the ledger shows a new one.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use super::block_file::BlockFile;
use super::ledger::{self, CheckpointVersion};
use super::{Folder, layout};
use crate::tier::OpenBlock;
use crate::{BlockId, Prefix};

/// One call of a listing returns about this many names.
const NAMES_PER_CALL: u64 = 256;
/// So few positions are tried sooner than the ledger is read.
const FEW_POSITIONS: usize = 3;

/// The checkpoints that the folder had, each by its position and the start of its key.
pub(super) struct Listing {
    version: Option<CheckpointVersion>,
    names: BTreeSet<(usize, [u8; 8])>,
}

impl Folder {
    /// The latest checkpoint of a prefix at one of the positions, none of which is 0.
    pub(crate) fn latest_checkpoint(
        &self,
        prefix: &Prefix,
        positions: RangeInclusive<usize>,
    ) -> Option<(usize, BlockFile)> {
        let open = |position: usize| {
            let file = self.open_file(prefix.checkpoint_at(position))?;
            (file.tokens() == &prefix.tokens()[position - 1..position]).then_some((position, file))
        };
        let mut positions = positions;
        if positions.clone().count() <= FEW_POSITIONS {
            return positions.rev().find_map(open);
        }
        let (version, files) = ledger::checkpoint_version(&self.layout).unzip();
        let known = self.checkpoints.lock().clone();
        let listing = match known.filter(|it| version.is_some() && it.version == version) {
            Some(listing) => listing,
            None => {
                // Most lie just before a prompt's end, so a large folder is first asked by name,
                // as often as its listing would take calls.
                let tries = (files.unwrap_or(0) / NAMES_PER_CALL) as usize;
                let found = positions.by_ref().rev().take(tries).find_map(open);
                if found.is_some() || positions.is_empty() {
                    return found;
                }
                self.list_checkpoints(version)?
            }
        };
        let range = (*positions.start(), [0; 8])..=(*positions.end(), [u8::MAX; 8]);
        let listed = listing.names.range(range).rev();
        listed.filter(|(at, key)| prefix.key(*at).short() == *key).find_map(|(at, _)| open(*at))
    }

    /// `version` was read before this call, so a checkpoint that the listing misses changes it.
    fn list_checkpoints(&self, version: Option<CheckpointVersion>) -> Option<Arc<Listing>> {
        let mut names = BTreeSet::new();
        for entry in layout::entries(&self.layout.blocks_dir()).ok()? {
            let name = entry.ok()?.file_name();
            if name.as_bytes().ends_with(layout::CHECKPOINT.as_bytes())
                && let Some(BlockId { key, start, .. }) =
                    name.to_str().and_then(layout::parse_block_name)
            {
                names.insert((start, key.short()));
            }
        }
        let listing = Arc::new(Listing { version, names });
        *self.checkpoints.lock() = Some(Arc::clone(&listing));
        Some(listing)
    }
}
