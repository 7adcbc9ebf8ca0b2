//! The buffers that rows pass through between host memory and the GPU.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::driver::{Current, DeviceBuffer, PinnedBuffer, Result, Stream};

/// The size of a slot: the largest row, or the largest plan of moves, and their tables.
pub(crate) const SLOT_BYTES: usize = (4 << 20) + (512 << 10);

/// How many threads can copy at once. One alone cannot fill pinned memory as fast as the bus
/// empties it.
const PAIRS: usize = 4;

/// A pinned buffer, its twin on the GPU, and the stream that works on both.
pub(crate) struct Slot {
    pub stream: Stream,
    pub host: PinnedBuffer,
    pub device: DeviceBuffer,
}

impl Slot {
    fn new(current: &Current) -> Result<Self> {
        Ok(Self {
            stream: Stream::new(current)?,
            host: PinnedBuffer::new(current, SLOT_BYTES)?,
            device: DeviceBuffer::new(current, SLOT_BYTES)?,
        })
    }
}

/// One GPU's slots, in pairs.
pub(crate) struct Staging {
    pairs: Vec<Mutex<[Slot; 2]>>,
    turn: AtomicUsize,
}

impl Staging {
    pub fn new(current: &Current) -> Result<Self> {
        let pair = |_| Ok(Mutex::new([Slot::new(current)?, Slot::new(current)?]));
        Ok(Self { pairs: (0..PAIRS).map(pair).collect::<Result<_>>()?, turn: AtomicUsize::new(0) })
    }

    /// Passes chunks through a pair of slots in turn, so that the transfer of one overlaps the
    /// kernel and the host's work for the other.
    ///
    /// `start` gets an idle slot and queues work on it. `finish` gets that slot when it is idle
    /// again. Nothing is in flight on return, not even after an error.
    pub fn pipeline<Chunk>(
        &self,
        current: &Current,
        chunks: &[Chunk],
        mut start: impl FnMut(&Chunk, &mut Slot) -> Result<()>,
        mut finish: impl FnMut(&Chunk, &Slot),
    ) -> Result<()> {
        let free = self.pairs.iter().find_map(Mutex::try_lock);
        let mut pair = free.unwrap_or_else(|| {
            self.pairs[self.turn.fetch_add(1, Ordering::Relaxed) % PAIRS].lock()
        });
        let outcome = (0..chunks.len() + 2).try_for_each(|step| {
            let slot = &mut pair[step % 2];
            if let Some(earlier) = step.checked_sub(2) {
                slot.stream.wait(current)?;
                finish(&chunks[earlier], slot);
            }
            chunks.get(step).map_or(Ok(()), |chunk| start(chunk, slot))
        });
        if outcome.is_err() {
            // The caller will reuse the cells, so a kernel must not write them later.
            for slot in pair.iter() {
                let _ = slot.stream.wait(current);
            }
        }
        outcome
    }
}
