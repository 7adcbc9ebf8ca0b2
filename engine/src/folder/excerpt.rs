//! Excerpts: the text of a few stored tokens, kept so that it can be read only while they are stored.
//!
//! The command has no vocabulary, so the process that has one spells the tokens. It encrypts that text
//! with the tokens of the blocks that hold them. Whatever removes one of those blocks, or keeps it from
//! being written, thus takes the text away too, and need not know of it.

use super::block_file::BlockFile;
use super::layout::Layout;
use crate::tier::OpenBlock;
use crate::{BlockId, KeyBuilder, Prefix, Token};

/// It precedes the text, and tells the right tokens from others in blocks of the same names.
const CHECK: [u8; 8] = [0; 8];

/// Some text, and the blocks that it can be read with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Excerpt {
    /// In order. Each counts up to the next one's start.
    pub blocks: Vec<BlockId>,
    /// The row up to which the last one counts.
    pub end: usize,
    /// The text, encrypted.
    pub ciphertext: Vec<u8>,
}

impl Excerpt {
    /// The blocks lie along a prefix, and the text is of rows in them.
    pub(crate) fn new(prefix: &Prefix, blocks: Vec<BlockId>, end: usize, text: &[u8]) -> Self {
        let tokens = &prefix.tokens()[blocks.first().map_or(end, |id| id.start)..end];
        Self { blocks, end, ciphertext: cipher(tokens, &[&CHECK, text].concat()) }
    }

    pub(super) fn read(&self, layout: &Layout) -> Option<Vec<u8>> {
        let ends = self.blocks.iter().skip(1).map(|id| id.start).chain([self.end]);
        let mut tokens = Vec::new();
        for (id, end) in self.blocks.iter().zip(ends) {
            let file = BlockFile::examine(&layout.block_path(*id), *id).ok()?;
            tokens.extend_from_slice(file.tokens().get(..end.checked_sub(id.start)?)?);
        }
        cipher(&tokens, &self.ciphertext).strip_prefix(&CHECK).map(Vec::from)
    }
}

/// It is its own inverse.
fn cipher(tokens: &[Token], text: &[u8]) -> Vec<u8> {
    let key = KeyBuilder::new("excerpt").bytes(bytemuck::cast_slice::<_, u8>(tokens)).finish();
    let mut stream = vec![0; text.len()];
    blake3::Hasher::new_keyed(&key.0).finalize_xof().fill(&mut stream);
    stream.iter().zip(text).map(|(key, byte)| key ^ byte).collect()
}
