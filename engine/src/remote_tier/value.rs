//! A block as a store keeps it: its key, and a value with a header and then the payload.
//! `docs/format.md` has the table.

use std::ops::Range;

use bytemuck::Zeroable;

use crate::checksum::{Checksum, checksum, unseal};
use crate::tier::{Block, REMOTE_BLOCK_ROWS};
use crate::{BlockId, BlockKind, Key, PAGE_ROWS, Shape, Token};

/// Every key begins with the format's version, so releases never meet each other's values.
pub const KEY_START: &str = "kvkeep:1:";
/// The size of a [`Header`].
pub const HEADER_BYTES: usize = size_of::<Header>();
/// No payload is larger.
pub const MAX_BYTES: u64 = 16 << 30;
/// A checkpoint's payload is cut into values of this size, which a cluster spreads over its nodes.
const PART_BYTES: usize = 16 << 20;
const MAGIC: [u8; 8] = *b"kvkeepv1";

/// What a value begins with.
#[derive(Clone, Copy, bytemuck::Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    magic: [u8; 8],
    kind: u32,
    rows: u32,
    start: u64,
    token_bytes: u64,
    key: [u8; 32],
    tokens: [Token; REMOTE_BLOCK_ROWS],
    pages: [Checksum; REMOTE_BLOCK_ROWS / PAGE_ROWS],
    seal: Checksum,
}

/// The key of a block's value.
pub fn key(id: BlockId) -> String {
    let extension = if id.kind == BlockKind::Rows { "kv" } else { "state" };
    format!("{KEY_START}{}-{}.{extension}", id.key, id.start)
}

/// The key of a note.
pub fn note_key(name: Key) -> String {
    format!("{KEY_START}{name}.note")
}

fn kind(id: BlockId) -> u32 {
    u32::from(id.kind == BlockKind::Checkpoint)
}

impl Header {
    /// A block's header, unless the block is too large.
    pub fn of(block: &Block<'_>) -> Option<Self> {
        let shape = block.shape();
        let mut header = Self {
            magic: MAGIC,
            kind: kind(block.id),
            rows: shape.rows as u32,
            start: block.id.start as u64,
            token_bytes: shape.token_bytes as u64,
            key: block.id.key.0,
            ..Self::zeroed()
        };
        header.tokens.get_mut(..shape.rows)?.copy_from_slice(block.tokens);
        for page in 0..shape.pages() {
            header.pages[page] = checksum(&block.payload[shape.page_bytes(page..page + 1)]);
        }
        header.seal = checksum(&header.bytes()[..HEADER_BYTES - size_of::<Checksum>()]);
        (block.payload.len() as u64 <= MAX_BYTES).then_some(header)
    }

    /// Verifies what was found under a block's key. An error says what is wrong with it.
    pub fn parse(bytes: &[u8], id: BlockId) -> Result<Self, &'static str> {
        let header: Self = bytemuck::try_pod_read_unaligned(bytes).or(Err("it is cut short"))?;
        let Self { rows, start, token_bytes, .. } = header;
        let most_rows = if id.kind == BlockKind::Rows { REMOTE_BLOCK_ROWS as u32 } else { 1 };
        if header.magic != MAGIC || unseal(bytes).is_none() {
            Err("its header's checksum is wrong")
        } else if (header.kind, header.key, start) != (kind(id), id.key.0, id.start as u64) {
            Err("it is another block")
        } else if !(1..=most_rows).contains(&rows) || token_bytes > MAX_BYTES / u64::from(rows) {
            Err("its length is impossible")
        } else {
            Ok(header)
        }
    }

    /// As it is stored.
    pub fn bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }

    /// The block's tokens.
    pub fn tokens(&self) -> &[Token] {
        &self.tokens[..self.rows as usize]
    }

    /// The layout of its payload.
    pub fn shape(&self) -> Shape {
        Shape { rows: self.rows as usize, token_bytes: self.token_bytes as usize }
    }

    /// The checksum of one of its pages.
    pub fn checksum_of(&self, page: usize) -> Option<Checksum> {
        self.pages.get(page).copied()
    }

    /// How much of the payload lies behind the header, in the same value.
    pub fn first_part(&self) -> usize {
        let bytes = self.shape().bytes();
        if self.kind == 0 { bytes } else { bytes.min(PART_BYTES) }
    }

    /// The keys of the rest of the payload, each with its bytes. They cover the content, so that
    /// the parts of two hosts that write at once never mix.
    pub fn other_parts(&self, id: BlockId) -> Vec<(String, Range<usize>)> {
        let bytes = self.shape().bytes();
        let seal = u128::from_be_bytes(self.seal);
        let part = |(start, number): (usize, usize)| {
            (format!("{}.{seal:032x}.{number}", key(id)), start..bytes.min(start + PART_BYTES))
        };
        (self.first_part()..bytes).step_by(PART_BYTES).zip(1..).map(part).collect()
    }
}
