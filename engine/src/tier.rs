//! What the places that keep blocks have in common.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::time::SystemTime;

use crate::counters::{self, Counter};
pub use crate::deadline::{Deadline, MAX_TRANSFERS, Transfer};
use crate::eviction::Path;
use crate::{BlockId, Key, ParentLink, Prefix, Shape, Token};

/// The name of the tier that hosts share.
pub const REMOTE: &str = "remote";
/// None of its blocks crosses a multiple of this, whatever a host's block size. Part of the format.
pub const REMOTE_BLOCK_ROWS: usize = 256;

/// A place on this host that keeps blocks within a budget.
///
/// The blocks of a tier form a radix tree. A block's parent is the one that holds the token before
/// its first, at its end or in its middle, so that no row is kept twice. A checkpoint is a leaf of
/// that tree, with one token and a payload that is not rows.
///
/// A tier may be used from several threads. Blocks never change. A block comes back exactly as it
/// was put, or not at all. To make room, a tier drops blocks in the order of the
/// [policy](crate::eviction). A child goes before its parent, provided that each access passes the
/// blocks along its prefix in order, from the first on.
pub trait Tier: Send + Sync {
    /// The tier's name in logs.
    fn name(&self) -> &'static str;

    /// The most bytes that it holds.
    fn budget(&self) -> u64;

    /// The block of this name, if there is one. This does not count as a use.
    fn open(&self, id: BlockId) -> Option<Box<dyn OpenBlock>>;

    /// How many tokens of the block of this name are the prefix's. This does not count as a use.
    fn matching(&self, id: BlockId, prefix: &Prefix) -> Option<usize> {
        Some(prefix.matching(id.start, self.open(id)?.tokens()))
    }

    /// Puts a block on an access's path, which counts as a use.
    fn touch(&self, id: BlockId, access: &Access);

    /// Keeps a block, and puts it on the access's path. It never drops one that is on that path.
    fn put(&self, block: &Block<'_>, access: &Access) -> io::Result<Put>;

    /// Drops a block, if it has it.
    fn remove(&self, id: BlockId) -> io::Result<()>;
}

/// A block that was found in a tier. It stays readable if the tier drops it.
pub trait OpenBlock {
    /// Its tokens: at least one.
    fn tokens(&self) -> &[Token];

    /// The link that it was stored with. Only a tier that other processes write to has to keep it.
    fn parent_link(&self) -> ParentLink {
        ParentLink::default()
    }

    /// The layout of its payload.
    fn shape(&self) -> Shape;

    /// Some of its pages, verified. The tier may use `staging` to hold them. A block that turns out
    /// to be damaged is logged and dropped, so that it can be put again.
    fn read<'a>(&'a self, pages: Range<usize>, staging: &'a mut Vec<u8>) -> Option<&'a [u8]>;

    /// The same, and shows `see` all that has been read each time that grows. Those bytes are not
    /// verified yet. The first call has a kilobyte or more, or all.
    fn read_watched<'a>(
        &'a self,
        pages: Range<usize>,
        staging: &'a mut Vec<u8>,
        see: &mut dyn FnMut(&[u8]),
    ) -> Option<&'a [u8]> {
        self.read(pages, staging).inspect(|payload| see(payload))
    }

    /// Logs and drops it as damaged. Only a tier that others write to can have such a block.
    fn discard(&self, _why: &str) {}

    /// Gives `take` one page in numbered slices, whose sizes add up to it. A tier may do so as they
    /// arrive, so they are verified only once this has returned `Some`.
    fn read_slices(
        &self,
        page: usize,
        sizes: &[usize],
        staging: &mut Vec<u8>,
        take: &mut dyn FnMut(usize, &[u8]) -> Option<()>,
    ) -> Option<()> {
        let mut rest = self.read(page..page + 1, staging)?;
        sizes.iter().enumerate().try_for_each(|(index, &size)| take(index, rest.split_off(..size)?))
    }
}

/// A block on its way into a tier.
#[derive(Clone, Copy, Debug)]
pub struct Block<'a> {
    /// The root of its chain of keys.
    pub root: Key,
    /// Its name.
    pub id: BlockId,
    /// Its parent and its scope.
    pub parent_link: ParentLink,
    /// Its tokens: at least one.
    pub tokens: &'a [Token],
    /// Their rows.
    pub payload: &'a [u8],
}

impl Block<'_> {
    /// The layout of the payload.
    pub fn shape(&self) -> Shape {
        Shape { rows: self.tokens.len(), token_bytes: self.payload.len() / self.tokens.len() }
    }
}

/// One use of a prefix. It records the blocks that it passes in each tier, from the root on.
#[derive(Debug)]
pub struct Access {
    /// When it began by the wall clock, which only expiry goes by.
    pub time: SystemTime,
    /// When a client last sent its prefix. Accesses with the same time count as one use, and a
    /// tier that was cleared since then takes no block of it.
    pub(crate) sent: SystemTime,
    /// Its path in each tier, keyed by the tier's address.
    paths: RefCell<BTreeMap<usize, Option<Path>>>,
}

impl Access {
    /// An access that begins at `time`.
    pub fn at(time: SystemTime) -> Self {
        Self { time, sent: time, paths: RefCell::default() }
    }

    /// An access along a prefix that begins now.
    pub(crate) fn along(prefix: &Prefix) -> Self {
        Self { sent: prefix.sent(), ..Self::at(SystemTime::now()) }
    }

    /// The blocks that it has passed in a tier, once it has begun there.
    pub(crate) fn path_in(&self, tier: &impl Tier) -> RefMut<'_, Option<Path>> {
        let address = std::ptr::from_ref(tier).addr();
        RefMut::map(self.paths.borrow_mut(), |paths| paths.entry(address).or_default())
    }
}

/// The result of putting a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Put {
    /// It is kept.
    Stored,
    /// Another block has its name. That one has the same first token, and may differ after it.
    Taken,
    /// It does not fit beside the access's path, it gives way to blocks that are wanted sooner, or
    /// its parent has gone or was cleared meanwhile.
    Full,
}

impl Put {
    /// Counts a put of so many bytes. `None` stands for one that failed.
    pub(crate) fn count(put: Option<&Self>, tier: &'static str, bytes: usize) {
        match put {
            Some(Self::Stored) => counters::add(Counter::StoredBytes(tier), bytes as u64),
            Some(Self::Taken) => {}
            Some(Self::Full) | None => counters::add(Counter::DroppedWrites(tier), 1),
        }
    }
}
