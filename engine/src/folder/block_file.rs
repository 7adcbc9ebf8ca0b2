//! A block's file: a header, the tokens, a checksum for each page and one for all that, then the
//! payload. `docs/format.md` has the table.

use std::fs::File;
use std::io::{self, ErrorKind, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Advice, fadvise, sendfile};
use rustix::io::{Errno, ReadWriteFlags, preadv2};

use super::damage::{self, Preamble, Unusable, ensure};
use crate::checksum::{Checksum, Hasher, checksum, seal, unseal};
use crate::config::MAX_BLOCK_SIZE;
use crate::counters::{self, Counter, Fault};
use crate::finite::NOT_FINITE;
use crate::tier::{Block, Deadline, OpenBlock};
use crate::{BlockId, Key, ParentLink, Shape, Token, staged};

const PREAMBLE: Preamble = Preamble::of(b'b');
const WRONG_PAGE: &str = "a page's checksum is wrong";
/// This much is read at a time, so that it is still in the processor's cache when it is verified.
const READ_BYTES: usize = 256 << 10;
/// Of that, this much is hashed at a time, so that whoever looks next finds it in the first level.
const HASH_BYTES: usize = 16 << 10;

const _: () = assert!(cfg!(target_endian = "little"), "files are little-endian");

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Header {
    preamble: Preamble,
    rows: u32,
    start: u64,
    token_bytes: u64,
    root: [u8; 32],
    key: [u8; 32],
    parent_link: ParentLink,
}

/// All of a block's file that comes before the payload.
pub(super) fn header(block: &Block<'_>) -> Vec<u8> {
    let shape = block.shape();
    let header = Header {
        preamble: PREAMBLE,
        rows: shape.rows as u32,
        start: block.id.start as u64,
        token_bytes: shape.token_bytes as u64,
        root: block.root.0,
        key: block.id.key.0,
        parent_link: block.parent_link,
    };
    let mut bytes = [bytemuck::bytes_of(&header), bytemuck::cast_slice(block.tokens)].concat();
    for page in 0..shape.pages() {
        bytes.extend(checksum(&block.payload[shape.page_bytes(page..page + 1)]));
    }
    seal(&bytes)
}

/// The size of a block's file.
pub(super) fn size(shape: Shape) -> u64 {
    (payload_start(shape) + shape.bytes()) as u64
}

fn payload_start(shape: Shape) -> usize {
    let checksums = (shape.pages() + 1) * size_of::<Checksum>();
    size_of::<Header>() + shape.rows * size_of::<Token>() + checksums
}

/// An open file whose header is verified.
pub(crate) struct BlockFile {
    path: PathBuf,
    file: File,
    root: Key,
    parent_link: ParentLink,
    shape: Shape,
    tokens: Vec<Token>,
    checksums: Vec<Checksum>,
    /// What its reads count for.
    deadline: Option<Deadline>,
}

impl BlockFile {
    /// Opens a file for a lookup. A damaged one is dropped.
    pub(super) fn open(path: PathBuf, id: BlockId) -> Option<Self> {
        Self::examine(&path, id).inspect_err(|why| discard(&path, why)).ok()
    }

    /// Opens a file, and changes nothing.
    pub(super) fn examine(path: &Path, id: BlockId) -> Result<Self, Unusable> {
        let (file, size) = damage::open(path)?;
        let mut header: Header = bytemuck::Zeroable::zeroed();
        // A later version's file may be shorter than our header.
        let bytes = bytemuck::bytes_of_mut(&mut header);
        let present = size.min(bytes.len() as u64) as usize;
        file.read_exact_at(&mut bytes[..present], 0)?;
        let is_later = Preamble::take_back_version(&mut bytes[..present]);
        let opened = ensure(present == bytes.len(), "it is cut short")
            .and_then(|()| Self::with_header(path, file, size, &header, id));
        if is_later { Err(Unusable::of_later_version(opened)) } else { opened }
    }

    fn with_header(
        path: &Path,
        file: File,
        size: u64,
        header: &Header,
        id: BlockId,
    ) -> Result<Self, Unusable> {
        let shape = Shape { rows: header.rows as usize, token_bytes: header.token_bytes as usize };
        ensure(header.preamble == PREAMBLE, "it is no block")?;
        ensure((header.key, header.start) == (id.key.0, id.start as u64), "it is another block")?;
        ensure((1..=MAX_BLOCK_SIZE).contains(&shape.rows), "its length is impossible")?;

        let mut sealed = bytemuck::bytes_of(header).to_vec();
        sealed.resize(payload_start(shape), 0);
        file.read_exact_at(&mut sealed[size_of::<Header>()..], size_of::<Header>() as u64)?;
        ensure(unseal(&sealed).is_some(), "its header's checksum is wrong")?;
        let payload = header.token_bytes.saturating_mul(header.rows.into());
        ensure(size == payload.saturating_add(sealed.len() as u64), "its size is wrong")?;

        let rest = &sealed[size_of::<Header>()..sealed.len() - size_of::<Checksum>()];
        let (tokens, checksums) = rest.split_at(shape.rows * size_of::<Token>());
        let tokens = tokens.as_chunks().0.iter().copied().map(Token::from_le_bytes).collect();
        let checksums = checksums.as_chunks().0.to_vec();
        let root = Key(header.root);
        let parent_link = header.parent_link;
        Ok(Self {
            path: path.into(),
            file,
            root,
            parent_link,
            shape,
            tokens,
            checksums,
            deadline: None,
        })
    }

    /// The root of its chain of keys.
    pub fn root(&self) -> Key {
        self.root
    }

    /// Its pages are going to be read in order, and each byte extends a deadline.
    pub fn stream(&mut self, deadline: &Deadline) {
        self.advise_sequential();
        self.deadline = Some(deadline.clone());
    }

    /// Whether its end is in the page cache. A file system that cannot tell is taken to say no.
    pub fn is_cached(&self) -> bool {
        let last = size(self.shape) - 1;
        let read =
            preadv2(&self.file, &mut [IoSliceMut::new(&mut [0])], last, ReadWriteFlags::NOWAIT);
        !matches!(read, Err(Errno::AGAIN | Errno::OPNOTSUPP))
    }

    /// Reads it into the page cache. `POSIX_FADV_WILLNEED` would take twice the processor time, as
    /// it makes no large folios, and would queue the whole file ahead of more urgent reads.
    pub fn load(&self) -> io::Result<()> {
        self.advise_sequential();
        let nowhere = File::options().write(true).open("/dev/null")?;
        let mut offset = 0;
        while sendfile(&nowhere, &self.file, Some(&mut offset), size(self.shape) as usize)? > 0 {}
        Ok(())
    }

    /// Reads and verifies pages, as [`OpenBlock::read_watched`] does, into a buffer of their size.
    pub fn read_into(
        &self,
        pages: Range<usize>,
        buffer: &mut [u8],
        see: &mut dyn FnMut(&[u8]),
    ) -> Option<()> {
        self.unless_damaged(self.read_pages(pages, buffer, see))
    }

    /// This doubles what the system keeps in flight for the file.
    fn advise_sequential(&self) {
        let _ = fadvise(&self.file, 0, None, Advice::Sequential);
    }

    /// Verifies all pages, and has `is_finite` look at each.
    pub(super) fn verify_pages(&self, is_finite: impl Fn(&[u8]) -> bool) -> Result<(), Unusable> {
        let mut staging = Vec::new();
        (0..self.shape.pages()).try_for_each(|page| {
            let content = staged(&mut staging, self.shape.page_bytes(page..page + 1).len());
            let content = content.ok_or(Unusable::Unread(ErrorKind::OutOfMemory.into()))?;
            self.read_pages(page..page + 1, content, &mut |_| ())?;
            ensure(is_finite(content), NOT_FINITE)
        })
    }

    fn read_pages(
        &self,
        pages: Range<usize>,
        buffer: &mut [u8],
        see: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Unusable> {
        let first = self.shape.page_bytes(pages.clone()).start;
        for page in pages {
            let bytes = self.shape.page_bytes(page..page + 1);
            let mut hasher = Hasher::default();
            let place = bytes.start - first..bytes.end - first;
            self.read_hashed(bytes.start, buffer, place, &mut hasher, see)?;
            ensure(hasher.finish() == self.checksums[page], WRONG_PAGE)?;
        }
        Ok(())
    }

    /// Fills a place in a buffer with the payload from an offset on, and hashes that.
    fn read_hashed(
        &self,
        offset: usize,
        buffer: &mut [u8],
        place: Range<usize>,
        hasher: &mut Hasher,
        see: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Unusable> {
        for piece in pieces(place.clone(), READ_BYTES) {
            let offset = payload_start(self.shape) + offset + piece.start - place.start;
            self.file.read_exact_at(&mut buffer[piece.clone()], offset as u64)?;
            if let Some(deadline) = &self.deadline {
                deadline.transfer().advance(piece.len() as u64);
            }
            for piece in pieces(piece, HASH_BYTES) {
                hasher.write(&buffer[piece.clone()]);
                see(&buffer[..piece.end]);
            }
        }
        Ok(())
    }

    fn unless_damaged(&self, read: Result<(), Unusable>) -> Option<()> {
        read.inspect_err(|why| discard(&self.path, why)).ok()
    }
}

fn pieces(all: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(size).map(move |start| start..all.end.min(start + size))
}

impl OpenBlock for BlockFile {
    fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    fn parent_link(&self) -> ParentLink {
        self.parent_link
    }

    fn shape(&self) -> Shape {
        self.shape
    }

    fn read<'a>(&'a self, pages: Range<usize>, staging: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        self.read_watched(pages, staging, &mut |_| ())
    }

    fn read_watched<'a>(
        &'a self,
        pages: Range<usize>,
        staging: &'a mut Vec<u8>,
        see: &mut dyn FnMut(&[u8]),
    ) -> Option<&'a [u8]> {
        let buffer = staged(staging, self.shape.page_bytes(pages.clone()).len())?;
        self.read_into(pages, buffer, see)?;
        Some(buffer)
    }

    fn read_slices(
        &self,
        page: usize,
        sizes: &[usize],
        staging: &mut Vec<u8>,
        take: &mut dyn FnMut(usize, &[u8]) -> Option<()>,
    ) -> Option<()> {
        let mut offset = self.shape.page_bytes(page..page + 1).start;
        let mut hasher = Hasher::default();
        for (index, &size) in sizes.iter().enumerate() {
            let slice = staged(staging, size)?;
            self.unless_damaged(self.read_hashed(
                offset,
                slice,
                0..size,
                &mut hasher,
                &mut |_| (),
            ))?;
            take(index, slice)?;
            offset += size;
        }
        self.unless_damaged(ensure(hasher.finish() == self.checksums[page], WRONG_PAGE))
    }

    fn discard(&self, why: &str) {
        discard(&self.path, &Unusable::Damaged(why.into()));
    }
}

/// Frees a damaged block's name. The ledger is not told, as its lock could keep inference waiting;
/// it overstates the size until the next count.
fn discard(path: &Path, why: &Unusable) {
    if let Unusable::Damaged(problem) = why
        && damage::vacate(path).is_ok()
    {
        counters::add(Counter::Errors(Fault::Damaged), 1);
        log::warn!("dropped the damaged file {}: {problem}", path.display());
    }
}
