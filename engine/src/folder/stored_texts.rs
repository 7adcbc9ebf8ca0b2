//! Finds out what a root holds without knowing a prompt, from a listing and the blocks' headers.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::block_file::BlockFile;
use super::{Folder, layout};
use crate::tier::OpenBlock;
use crate::{BlockId, BlockKind, Key, ParentLink, Prefix, Token};

impl Folder {
    /// The roots that have blocks. A block outlives its children, so the first ones tell.
    pub(crate) fn filled_roots(&self) -> BTreeSet<Key> {
        let first_blocks = self.row_blocks(usize::MAX).filter(|id| id.start == 0);
        first_blocks.filter_map(|id| Some(self.header_of(id)?.root())).collect()
    }

    /// A root's longest texts that have neither a salt nor a mark, up to so many tokens of each.
    pub(crate) fn longest_texts(&self, root: Key, tokens: usize) -> impl Iterator<Item = Prefix> {
        let mut blocks = Vec::from_iter(self.row_blocks(usize::MAX).filter(|id| id.start < tokens));
        blocks.sort_unstable_by_key(|id| Reverse(id.start));
        let mut plain = Prefix::new(root);
        plain.extend(&[0]);
        let provenance = ParentLink::of(&plain, 0, None).provenance;
        let mut seen = BTreeSet::new();
        blocks.into_iter().filter_map(move |last| {
            (!seen.contains(&last)).then_some(())?;
            (self.header_of(last)?.parent_link().provenance == provenance).then_some(())?;
            let mut text = Prefix::new(root);
            text.extend(&self.tokens_through(last, &mut seen)?);
            text.truncate(tokens);
            (text.block_at(last.start) == last).then_some(text)
        })
    }

    /// The tokens from position 0 to a block's end, as the links to its ancestors have them.
    fn tokens_through(&self, last: BlockId, seen: &mut BTreeSet<BlockId>) -> Option<Vec<Token>> {
        let mut file = self.header_of(last)?;
        let mut id = last;
        let mut pieces = vec![file.tokens().to_vec()];
        while id.start > 0 {
            let parent = file.parent_link().parent();
            let rows = id.start.checked_sub(parent.start).filter(|rows| *rows > 0)?;
            file = self.header_of(parent)?;
            pieces.push(file.tokens().get(..rows)?.to_vec());
            seen.insert(parent);
            id = parent;
        }
        Some(pieces.into_iter().rev().flatten().collect())
    }

    /// The blocks of rows among the first so many names.
    pub(super) fn row_blocks(&self, names: usize) -> impl Iterator<Item = BlockId> + use<> {
        let entries = std::fs::read_dir(self.layout.blocks_dir()).into_iter().flatten().take(names);
        let ids = entries.filter_map(|it| layout::parse_block_name(it.ok()?.file_name().to_str()?));
        ids.filter(|id| id.kind == BlockKind::Rows)
    }

    pub(super) fn header_of(&self, id: BlockId) -> Option<BlockFile> {
        BlockFile::examine(&self.layout.block_path(id), id).ok()
    }
}
