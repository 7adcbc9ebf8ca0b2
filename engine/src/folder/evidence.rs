//! Looks in the folder for the reason why a prompt missed.

use super::{Doubt, Folder, Label, labels, ledger};
use crate::tier::{OpenBlock, Tier};
use crate::{BlockId, Key, Prefix};

/// A search for a block's siblings gives up after this many names, or this many headers.
const MAX_NAMES: usize = 100_000;
const MAX_HEADERS: usize = 512;

impl Folder {
    /// Whether the history says that any process has dropped this block to make room.
    pub(crate) fn has_evicted(&self, id: BlockId) -> bool {
        ledger::recalls(&self.layout, self.history(), id)
    }

    /// Has a text go on as any stored one does, other than through the block `unless`, until it has
    /// at least `len` tokens. A block's name covers its first token, so only a listing can tell.
    pub(crate) fn continue_text(&self, text: &mut Prefix, len: usize, unless: BlockId) {
        if text.len() >= len {
            return;
        }
        let starts = text.len()..len;
        let ids =
            self.row_blocks(MAX_NAMES).filter(|id| starts.contains(&id.start) && *id != unless);
        let mut ids = Vec::from_iter(ids);
        ids.sort_unstable_by_key(|id| id.start);
        let mut headers = 0..MAX_HEADERS;
        for id in ids {
            if id.start == text.len()
                && headers.next().is_some()
                && let Some(file) = self.header_of(id)
            {
                text.extend(file.tokens());
                if text.block_at(id.start) != id {
                    text.truncate(id.start);
                }
            }
        }
    }

    /// The setting that differs, if the folder has a prefix's first `len` tokens under another.
    pub(crate) fn other_setting(&self, prefix: &Prefix, len: usize) -> Option<&'static str> {
        let holds = |root: Key, marks| {
            let mut other = Prefix::new(root);
            other.extend_marked(&prefix.tokens()[..len], marks);
            let next = |start: &usize| {
                let id = (*start < len).then(|| other.block_at(*start))?;
                Some(start + self.matching(id, &other).filter(|matched| *matched > 0)?)
            };
            std::iter::successors(Some(0), next).last() == Some(len)
        };
        // Only adapters mark a first token.
        let has_adapters = prefix.marks().first().is_some_and(|mark| mark.row == 0);
        if has_adapters && holds(prefix.root(), &prefix.marks()[1..]) {
            return Some("adapters");
        }
        let mut labels = labels::read_all(&self.layout).ok()?;
        let own = labels.remove(&prefix.root())?;
        let others = labels.iter().filter(|(root, _)| holds(**root, prefix.marks()));
        let nearest = others.map(|(_, label)| difference(&own, label)).max()?;
        Some(nearest.1)
    }
}

/// The greatest difference between two roots, with a number that is greater for a smaller one.
fn difference(ours: &Label, theirs: &Label) -> (usize, &'static str) {
    let records = ours.record.zip(theirs.record);
    let is_other_build = match records {
        // A smaller context of this build may have claimed a root that this one has refused.
        Some((ours, theirs)) => {
            ours.build != theirs.build || ours.doubt.is_some() && ours.settings == theirs.settings
        }
        None => ours.llama_version != theirs.llama_version,
    };
    let has_other_settings = records.is_some_and(|(ours, theirs)| ours.settings != theirs.settings);
    let doubt = match records {
        Some((ours, _)) => ours.doubt.unwrap_or(Doubt::NotChecked),
        None => Doubt::NoRecord,
    };
    let differences = [
        (ours.model_identity != theirs.model_identity, "model"),
        (ours.namespace_key != theirs.namespace_key, "namespace"),
        (ours.cache_type != theirs.cache_type, "the KV cache's type"),
        (ours.store_type != theirs.store_type, "--store-type"),
        (is_other_build && has_other_settings, "RoPE, a rotation or an override, and the build"),
        (!is_other_build, "RoPE or an override"),
    ];
    let found = differences.into_iter().enumerate().find(|(_, (differs, _))| *differs);
    found.map_or((differences.len(), doubt.detail()), |(rank, (_, name))| (rank, name))
}
