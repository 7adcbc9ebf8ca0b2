//! A block's file: a header, the tokens, a checksum for each page and one for all that, then the
//! payload. `docs/architecture.md` has the table.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::layout;
use crate::checksum::{Checksum, checksum, seal, unseal};
use crate::config::MAX_BLOCK_SIZE;
use crate::tier::{Block, OpenBlock};
use crate::{BlockId, FORMAT_VERSION, Shape, Token, staged};

const MAGIC: [u8; 8] = *b"kvkeep\0b";

const _: () = assert!(cfg!(target_endian = "little"), "files are little-endian");

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: u32,
    rows: u32,
    start: u64,
    token_bytes: u64,
    root: [u8; 32],
    key: [u8; 32],
}

/// All of a block's file that comes before the payload.
pub(super) fn header(block: &Block<'_>) -> Vec<u8> {
    let shape = block.shape();
    let header = Header {
        magic: MAGIC,
        version: FORMAT_VERSION,
        rows: shape.rows as u32,
        start: block.id.start as u64,
        token_bytes: shape.token_bytes as u64,
        root: block.root.0,
        key: block.id.key.0,
    };
    let mut bytes = [bytemuck::bytes_of(&header), bytemuck::cast_slice(block.tokens)].concat();
    for page in 0..shape.pages() {
        bytes.extend(checksum(&block.payload[shape.page_bytes(page..page + 1)]));
    }
    seal(&bytes)
}

fn payload_start(shape: Shape) -> usize {
    let checksums = (shape.pages() + 1) * size_of::<Checksum>();
    size_of::<Header>() + shape.rows * size_of::<Token>() + checksums
}

/// An open file whose header is verified.
pub(super) struct BlockFile {
    path: PathBuf,
    file: File,
    shape: Shape,
    tokens: Vec<Token>,
    checksums: Vec<Checksum>,
}

impl BlockFile {
    pub fn open(path: PathBuf, id: BlockId) -> Option<Self> {
        let opened = match layout::options().open(&path) {
            Ok(file) => Self::read_header(&path, file, id),
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::ACCESS | Errno::LOOP | Errno::NXIO | Errno::IO) => Err(error),
                // It is absent, or the process is out of descriptors: no fault of the file.
                _ => return None,
            },
        };
        opened.inspect_err(|error| discard(&path, error)).ok()
    }

    fn read_header(path: &Path, file: File, id: BlockId) -> io::Result<Self> {
        let mut header: Header = bytemuck::Zeroable::zeroed();
        file.read_exact_at(bytemuck::bytes_of_mut(&mut header), 0)?;
        let shape = Shape { rows: header.rows as usize, token_bytes: header.token_bytes as usize };
        ensure((header.magic, header.version) == (MAGIC, FORMAT_VERSION), "it is no block")?;
        ensure((header.key, header.start) == (id.key.0, id.start as u64), "it is another block")?;
        ensure((1..=MAX_BLOCK_SIZE).contains(&shape.rows), "its length is impossible")?;

        let mut sealed = vec![0; payload_start(shape)];
        file.read_exact_at(&mut sealed, 0)?;
        let verified = unseal(&sealed).and_then(|s| s.strip_prefix(bytemuck::bytes_of(&header)));
        let rest = verified.ok_or_else(|| damage("its header's checksum is wrong"))?;
        let size = header.token_bytes.saturating_mul(header.rows.into());
        let whole = file.metadata()?.len() == size.saturating_add(sealed.len() as u64);
        ensure(whole, "its size is wrong")?;

        let (tokens, checksums) = rest.split_at(shape.rows * size_of::<Token>());
        let tokens = tokens.as_chunks().0.iter().copied().map(Token::from_le_bytes).collect();
        let checksums = checksums.as_chunks().0.to_vec();
        Ok(Self { path: path.into(), file, shape, tokens, checksums })
    }

    fn read_pages(&self, pages: Range<usize>, buffer: &mut [u8]) -> io::Result<()> {
        let first = self.shape.page_bytes(pages.clone()).start;
        // Page by page, so that each is still in the processor's cache when it is verified.
        pages.into_iter().try_for_each(|page| {
            let bytes = self.shape.page_bytes(page..page + 1);
            let content = &mut buffer[bytes.start - first..bytes.end - first];
            self.file.read_exact_at(content, (payload_start(self.shape) + bytes.start) as u64)?;
            ensure(checksum(content) == self.checksums[page], "a page's checksum is wrong")
        })
    }
}

impl OpenBlock for BlockFile {
    fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    fn shape(&self) -> Shape {
        self.shape
    }

    fn read<'a>(&'a self, pages: Range<usize>, staging: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        let buffer = staged(staging, self.shape.page_bytes(pages.clone()).len())?;
        self.read_pages(pages, buffer).inspect_err(|error| discard(&self.path, error)).ok()?;
        Some(buffer)
    }
}

fn damage(problem: &'static str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem)
}

fn ensure(holds: bool, problem: &'static str) -> io::Result<()> {
    if holds { Ok(()) } else { Err(damage(problem)) }
}

/// Frees a damaged block's name. The ledger is not told, as its lock could keep inference waiting;
/// it overstates the size until the next count.
fn discard(path: &Path, error: &io::Error) {
    if fs::remove_file(path).or_else(|_| fs::remove_dir(path)).is_ok() {
        let cut = error.kind() == ErrorKind::UnexpectedEof;
        let problem = if cut { "it is cut short".into() } else { error.to_string() };
        log::warn!("dropped the damaged file {}: {problem}", path.display());
    }
}
