//! A block that is on its way from the store. Each page is verified and scattered while the next
//! arrives.

use std::cell::{RefCell, RefMut};
use std::io::{self, Read};
use std::ops::Range;

use parking_lot::Mutex;

use super::RemoteTier;
use super::store::{Incoming, ValueBody};
use super::value::{self, HEADER_BYTES, Header};
use crate::checksum::{Checksum, Hasher, checksum};
use crate::tier::{Deadline, MAX_TRANSFERS, OpenBlock};
use crate::{BlockId, Shape, Token, parallel, staged};

/// A block whose header is verified.
pub struct Reader {
    tier: RemoteTier,
    id: BlockId,
    header: Header,
    deadline: Deadline,
    /// The value's body, with the bytes of the payload that are still to come from it.
    arriving: RefCell<(Box<dyn ValueBody>, Range<usize>)>,
}

impl Reader {
    /// Asks for some bytes of a block's payload, or for all.
    pub fn open(
        tier: &RemoteTier,
        id: BlockId,
        bytes: Option<Range<usize>>,
        deadline: &Deadline,
    ) -> Option<Self> {
        let asked = bytes.filter(|bytes| !bytes.is_empty());
        let Incoming { head, body_bytes, body } =
            tier.0.get(&value::key(id), HEADER_BYTES, asked.clone(), deadline).ok()??;
        let checked = Header::parse(&head, id).and_then(|header| {
            let here = header.first_part();
            let bytes = asked.map_or(0..here, |it| it.start.min(here)..it.end.min(here));
            (body_bytes == bytes.len()).then_some((header, bytes)).ok_or("its size is wrong")
        });
        let (header, bytes) = checked.inspect_err(|why| tier.discard(id, why, deadline)).ok()?;
        let arriving = RefCell::new((body, bytes));
        Some(Self { tier: tier.clone(), id, header, deadline: deadline.clone(), arriving })
    }

    /// The value's body, moved on to some bytes of the payload. The caller has to take those.
    fn body_at(&self, bytes: Range<usize>) -> Option<RefMut<'_, dyn ValueBody>> {
        let mut arriving = self.arriving.borrow_mut();
        let (body, left) = &mut *arriving;
        (left.start <= bytes.start && bytes.end <= left.end).then_some(())?;
        io::copy(&mut body.take((bytes.start - left.start) as u64), &mut io::sink()).ok()?;
        left.start = bytes.end;
        Some(RefMut::map(arriving, |(body, _)| &mut **body))
    }

    fn verify(&self, page: usize, found: Checksum) -> Option<()> {
        if self.header.checksum_of(page) != Some(found) {
            self.discard("a page's checksum is wrong");
            return None;
        }
        Some(())
    }

    /// Fetches the parts of a checkpoint that have keys of their own, side by side.
    fn receive_other_parts(&self, mut buffer: &mut [u8]) -> Option<()> {
        let Self { tier, deadline, .. } = self;
        let mut parts = Vec::new();
        for (key, bytes) in self.header.other_parts(self.id) {
            parts.push((key, Mutex::new(buffer.split_off_mut(..bytes.len())?)));
        }
        let fetched = parallel::map_waiting(parts.len(), MAX_TRANSFERS, |index| {
            let key = &parts[index].0;
            let part = &mut **parts[index].1.lock();
            match tier.0.get(key, 0, None, deadline).ok()? {
                Some(mut value) if value.body_bytes == part.len() => {
                    value.body.read_exact(part).ok().map(|()| true)
                }
                _ => Some(false),
            }
        });
        if fetched.contains(&Some(false)) {
            // The store has evicted one, which makes the others useless.
            _ = tier.remove(self.id, deadline);
        }
        fetched.iter().all(|part| *part == Some(true)).then_some(())
    }
}

impl OpenBlock for Reader {
    fn tokens(&self) -> &[Token] {
        self.header.tokens()
    }

    fn shape(&self) -> Shape {
        self.header.shape()
    }

    fn read<'a>(&'a self, pages: Range<usize>, staging: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        let shape = self.shape();
        let first_part = self.header.first_part();
        let all = shape.page_bytes(pages.clone());
        let buffer = staged(staging, all.len())?;
        for page in pages {
            let bytes = shape.page_bytes(page..page + 1);
            let content = &mut buffer[bytes.start - all.start..bytes.end - all.start];
            let (here, elsewhere) = content.split_at_mut(bytes.end.min(first_part) - bytes.start);
            if !here.is_empty() {
                self.body_at(bytes.start..bytes.start + here.len())?.read_exact(here).ok()?;
            }
            self.receive_other_parts(elsewhere)?;
            self.verify(page, checksum(content))?;
        }
        Some(buffer)
    }

    fn discard(&self, why: &str) {
        self.tier.discard(self.id, why, &self.deadline);
    }

    fn read_slices(
        &self,
        page: usize,
        sizes: &[usize],
        staging: &mut Vec<u8>,
        take: &mut dyn FnMut(usize, &[u8]) -> Option<()>,
    ) -> Option<()> {
        let mut start = self.shape().page_bytes(page..page + 1).start;
        let mut hasher = Hasher::default();
        for (index, &size) in sizes.iter().enumerate() {
            let mut body = self.body_at(start..start + size)?;
            let slice = match body.read_in_place(size) {
                Some(slice) => slice,
                None => {
                    let slice = staged(staging, size)?;
                    body.read_exact(slice).ok()?;
                    slice
                }
            };
            hasher.write(slice);
            take(index, slice)?;
            start += size;
        }
        self.verify(page, hasher.finish())
    }
}
