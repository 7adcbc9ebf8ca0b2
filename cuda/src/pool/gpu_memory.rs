//! A GPU's memory, as a pool's backing: reserved address space in which pages are mapped, or one
//! plain allocation where the driver lacks that.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use kvkeep_engine::config::GpuBudget;
use kvkeep_engine::kernels::{KernelError, Kernels, Place};
use kvkeep_engine::pool::{Backing, Page};
use parking_lot::Mutex;

use crate::driver::{Context, Current, DeviceBuffer, Reservation, Result, Stream, Usage};

/// The size of a page, unless the driver needs a larger one.
const PAGE_BYTES: usize = 2 << 20;

/// llama.cpp allocates while it computes, and aborts if that fails. So this much of a card stays
/// free, or a twentieth of a large one.
const LEAST_HEADROOM: usize = 1 << 30;

pub(super) struct GpuMemory {
    gpu: usize,
    budget: GpuBudget,
    bytes: usize,
    page_bytes: usize,
    space: Space,
    stream: Mutex<Stream>,
    context: Arc<Context>,
}

enum Space {
    Reserved(Reservation),
    /// There is one page.
    Plain(Mutex<Option<DeviceBuffer>>),
}

impl GpuMemory {
    pub fn new(gpu: usize, budget: GpuBudget) -> Result<Self> {
        let context = Context::primary(gpu)?;
        if context.shares_host_memory() {
            let why = format!("GPU {gpu} has the host's memory, in which the ram pool serves");
            return Err(KernelError(why));
        }
        let current = context.enter()?;
        let usage = Usage::of(&current)?;
        let whole_pages = |bytes: usize, page: usize| match bytes - bytes % page {
            0 => Err(KernelError(format!("--gpu leaves no room for a page on GPU {gpu}"))),
            bytes => Ok(bytes),
        };
        let reserved = Reservation::granularity(&current).and_then(|granularity| {
            let page_bytes = PAGE_BYTES.next_multiple_of(granularity);
            let on_an_empty_card = allowance(budget, Usage { free: usage.total, ..usage }, 0);
            let bytes = whole_pages(on_an_empty_card, page_bytes).ok()?;
            let reservation = Reservation::new(&current, bytes, granularity).ok()?;
            Some((bytes, page_bytes, Space::Reserved(reservation)))
        });
        let (bytes, page_bytes, space) = match reserved {
            Some(reserved) => reserved,
            None => {
                // It is given up as a whole, so it leaves some of the present room unused.
                let with_margin = usage.free.saturating_sub(headroom(usage) / 2);
                let room = allowance(budget, Usage { free: with_margin, ..usage }, 0);
                let bytes = whole_pages(room, PAGE_BYTES)?;
                (bytes, bytes, Space::Plain(Mutex::default()))
            }
        };
        let stream = Mutex::new(Stream::new(&current)?);
        Ok(Self { gpu, budget, bytes, page_bytes, space, stream, context: context.clone() })
    }

    fn in_context<T>(&self, work: impl FnOnce(&Current) -> Result<T>) -> io::Result<T> {
        self.context.enter().and_then(|current| work(&current)).map_err(io::Error::other)
    }

    /// Lets `queue` use our stream, and waits for that.
    fn on_stream(&self, queue: impl FnOnce(&Current, &Stream) -> Result<()>) -> io::Result<()> {
        let stream = self.stream.lock();
        self.in_context(|current| queue(current, &stream).and(stream.wait(current)))
    }
}

pub(super) fn headroom(usage: Usage) -> usize {
    LEAST_HEADROOM.max(usage.total / 20)
}

/// How much a pool may hold that has `committed` bytes of what is in use.
pub(super) fn allowance(budget: GpuBudget, usage: Usage, committed: usize) -> usize {
    let leaving = |free: usize| (committed + usage.free).saturating_sub(free.max(headroom(usage)));
    match budget {
        GpuBudget::Bytes(bytes) => leaving(0).min(bytes as usize),
        GpuBudget::Fraction(part) => leaving((usage.total as f64 * (1.0 - part)) as usize),
    }
}

// SAFETY: the pages are consecutive parts of our own reservation, or one allocation. The driver
// aligns both.
unsafe impl Backing for GpuMemory {
    fn bytes(&self) -> usize {
        self.bytes
    }

    fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    fn commit(&self, page: Range<usize>) -> io::Result<Page> {
        let address = self.in_context(|current| match &self.space {
            Space::Reserved(reservation) => reservation.map(current, page.start, page.len()),
            Space::Plain(buffer) => {
                Ok(buffer.lock().insert(DeviceBuffer::new(current, page.len())?).address() as usize)
            }
        })?;
        Ok(Page { address, bytes: page.len(), place: Place::Gpu(self.gpu) })
    }

    unsafe fn release(&self, page: Page) {
        match &self.space {
            // SAFETY: nobody uses the page, and all work on it was waited for.
            Space::Reserved(reservation) => unsafe { reservation.unmap(page.address, page.bytes) },
            Space::Plain(buffer) => *buffer.lock() = None,
        }
    }

    /// A driver that cannot tell what is free gets everything back.
    fn allowance(&self, committed: usize) -> Option<usize> {
        Some(self.in_context(Usage::of).map_or(0, |usage| allowance(self.budget, usage, committed)))
    }

    fn kernels(&self) -> io::Result<Arc<dyn Kernels>> {
        crate::kernels(self.gpu).map_err(io::Error::other)
    }

    unsafe fn write(&self, address: usize, bytes: &[u8]) -> io::Result<()> {
        // The bytes may lie in the RAM pool, where a copy must stay within one registration.
        let first = bytes.as_ptr().align_offset(crate::PINNED_GRANULE).min(bytes.len());
        let (first, rest) = bytes.split_at(first);
        let pieces = [first].into_iter().chain(rest.chunks(crate::PINNED_GRANULE));
        self.on_stream(|current, stream| {
            pieces.filter(|piece| !piece.is_empty()).try_for_each(|piece| {
                let to = address + (piece.as_ptr().addr() - bytes.as_ptr().addr());
                // SAFETY: the caller answers for the address, and the stream is waited for.
                unsafe { stream.upload(current, to as u64, piece) }
            })
        })
    }

    unsafe fn read(&self, address: usize, bytes: &mut [u8]) -> io::Result<()> {
        // SAFETY: the caller answers for the address, and the stream is waited for.
        self.on_stream(|current, stream| unsafe { stream.download(current, bytes, address as u64) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;

    fn allowed_gib(budget: GpuBudget, free: usize, total: usize, committed: usize) -> usize {
        allowance(budget, Usage { free: free * GIB, total: total * GIB }, committed * GIB) / GIB
    }

    #[test]
    fn a_size_yields_to_the_headroom() {
        let size = GpuBudget::Bytes(10 << 30);
        assert_eq!(allowed_gib(size, 50, 80, 0), 10);
        assert_eq!(allowed_gib(size, 6, 80, 3), 5);
        assert_eq!(allowed_gib(size, 1, 80, 10), 7);
        assert_eq!(allowed_gib(size, 3, 8, 0), 2);
        assert_eq!(allowed_gib(size, 0, 8, 0), 0);
    }

    #[test]
    fn a_fraction_counts_what_others_use() {
        assert_eq!(allowed_gib(GpuBudget::Fraction(0.75), 50, 80, 0), 30);
        assert_eq!(allowed_gib(GpuBudget::Fraction(0.75), 10, 80, 30), 20);
        assert_eq!(allowed_gib(GpuBudget::Fraction(0.25), 50, 80, 0), 0);
        assert_eq!(allowed_gib(GpuBudget::Fraction(1.0), 50, 80, 0), 46);
    }
}
