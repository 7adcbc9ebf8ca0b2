//! The thread that does all remote work that nobody waits for: writes, prefetches and timings.

use std::cell::{LazyCell, RefCell};
use std::collections::HashSet;
use std::ops::Range;
use std::sync::Weak;
use std::time::Instant;
use std::{io, mem};

use super::lookup::{Chunk, Purpose};
use super::queue::{Job, Sample, Task};
use super::{Remote, bytes_of};
use crate::counters::{self, Counter};
use crate::store::{Common, Cursor, Piece, Store};
use crate::tier::{Block, REMOTE};
use crate::{Checkpoint, KvCache, PAGE_ROWS, ParentLink, Prefix, StateFormat, finite, staged};

/// A job is dropped after this many outages, since it is likely their cause.
const MAX_ATTEMPTS: usize = 3;

struct RemoteWriter<'a> {
    remote: &'a Remote,
    store: Store,
}

pub fn run(remote: &Remote, common: &Weak<Common>) {
    let mut attempts = 0;
    let mut reported = HashSet::new();
    while let Some(task) = remote.queue.next(&remote.tier)
        && let Some(common) = common.upgrade()
    {
        let writer = RemoteWriter { remote, store: Store::viewing(common) };
        let job = match task {
            Task::Job(job) => job,
            Task::Time(sample) => {
                let began = Instant::now();
                let has_worked = writer.time(sample).is_some();
                remote.queue.finish_timing(began.elapsed(), has_worked);
                continue;
            }
        };
        if let Err(error) = writer.work(&job) {
            attempts += 1;
            // The tier logs its own outages.
            if !remote.tier.is_available() && attempts < MAX_ATTEMPTS {
                continue;
            }
            if remote.tier.is_available() && reported.insert(error.kind()) {
                log::warn!(
                    "cannot write to the remote store, so prompts may not be shared: {error}"
                );
            }
            counters::add(Counter::DroppedWrites(REMOTE), 1);
        }
        attempts = 0;
        remote.queue.finish(&job);
    }
}

impl RemoteWriter<'_> {
    fn work(&self, job: &Job) -> io::Result<()> {
        match job {
            _ if job.is_covered_by(&self.store.follow_clears()) => Ok(()),
            Job::Rows { prefix, positions, layout, carried } => {
                self.send_rows(prefix, positions, layout, carried.as_deref())
            }
            Job::Checkpoint { prefix, carried, format } => {
                self.send_checkpoint(prefix, carried.as_deref(), format.as_deref())
            }
            Job::Remove(id) => self.remote.tier.remove(*id, &self.remote.queue.deadline()),
            Job::Prefetch { prefix, layout, checkpoint_bytes, format } => {
                self.prefetch(prefix, layout, *checkpoint_bytes, format.as_deref());
                Ok(())
            }
        }
    }

    /// The tier's blocks are cut anew, as the local ones end wherever this host's did.
    fn send_rows(
        &self,
        prefix: &Prefix,
        positions: &Range<usize>,
        layout: &KvCache,
        carried: Option<&[u8]>,
    ) -> io::Result<()> {
        let local = LazyCell::new(|| self.store.look_up(prefix, 0, &mut Cursor::default()));
        let fill = |rows: Range<usize>, payload: &mut [u8]| {
            let split = carried.map_or(rows.end, |_| positions.start.clamp(rows.start, rows.end));
            if let Some(carried) = carried.filter(|_| split < rows.end) {
                let within = split - positions.start..rows.end - positions.start;
                layout.copy_rows(carried, within, payload, split - rows.start);
            }
            split == rows.start
                || local.positions.end >= split
                    && self.assemble(
                        prefix,
                        &local.within(rows.start..split).pieces,
                        layout,
                        payload,
                    )
        };
        let mut sent: Option<Range<usize>> = None;
        for mut chunk in self.confirm(prefix, positions.clone())? {
            let mut has_cleared = false;
            while !chunk.is_whole() {
                let start = chunk.reach();
                let rows = start..chunk.positions.end.min(prefix.block_limit(start));
                let put = self.store.with_staging(|staging| {
                    let payload = staged(staging, layout.shape(rows.len()).bytes())?;
                    fill(rows.clone(), payload).then(|| {
                        let id = prefix.block_at(start);
                        let tokens = &prefix.tokens()[rows.clone()];
                        let parent_link = ParentLink::default();
                        self.put(&Block { root: prefix.root(), id, parent_link, tokens, payload })
                    })
                });
                match put.transpose()? {
                    Some(true) => {
                        chunk.extend(prefix, rows.len());
                        sent.get_or_insert(rows.clone()).end = rows.end;
                    }
                    // Another host has just taken the name.
                    Some(false) => match self.confirm(prefix, chunk.positions)?.pop() {
                        Some(confirmed) => chunk = confirmed,
                        None => return Ok(()),
                    },
                    None => break,
                }
                if chunk.reach() <= start {
                    if mem::replace(&mut has_cleared, true) {
                        break;
                    }
                    // The name is taken by a value that is no block, so remove that.
                    self.remote
                        .tier
                        .remove(prefix.block_at(start), &self.remote.queue.deadline())?;
                }
            }
            if chunk.is_whole() {
                self.remote.lookup_cache.lock().insert(prefix, &chunk);
            }
        }
        let news = sent.filter(|_| self.store.common.tracked.get().is_some());
        news.map_or(Ok(()), |rows| self.remote.announce(prefix, rows))
    }

    /// What the tier really has of the chunks that hold some positions. That counts as a use.
    fn confirm(&self, prefix: &Prefix, positions: Range<usize>) -> io::Result<Vec<Chunk>> {
        let Remote { tier, queue, lookup_cache, .. } = self.remote;
        let find_chunks = || {
            self.remote.find_chunks(prefix, positions.clone(), Purpose::Write, &queue.deadline())
        };
        let chunks = find_chunks()?;
        let ids = Vec::from_iter(chunks.iter().flat_map(|it| &it.pieces).map(|it| it.block));
        if tier.touch_all(&ids, &queue.deadline())?.contains(&false) {
            lookup_cache.lock().clear();
            return find_chunks();
        }
        Ok(chunks)
    }

    fn send_checkpoint(
        &self,
        prefix: &Prefix,
        carried: Option<&[u8]>,
        format: Option<&dyn StateFormat>,
    ) -> io::Result<()> {
        let Remote { tier, queue, .. } = self.remote;
        let id = prefix.checkpoint_at(prefix.len());
        if !self.remote.admits(prefix.root(), &queue.deadline())? {
            return Ok(());
        }
        let is_known = tier.tokens_of_all(&[id], &queue.deadline())?;
        if is_known != [None] && tier.touch_all(&[id], &queue.deadline())? == [true] {
            return Ok(());
        }
        let local = self.store.checkpoint_tiers().iter().find_map(|tier| tier.open(id));
        let mut staging = Vec::new();
        match carried.or_else(|| finite::read_checkpoint(local.as_deref()?, format, &mut staging)) {
            Some(payload) => self.put(&Checkpoint::block_of(prefix, payload)).map(drop),
            None => Ok(()),
        }
    }

    /// False if the name is taken.
    fn put(&self, block: &Block<'_>) -> io::Result<bool> {
        let is_stored = self.remote.tier.put(block, &self.remote.queue.deadline())?;
        if is_stored {
            counters::add(Counter::StoredBytes(REMOTE), block.payload.len() as u64);
        }
        Ok(is_stored)
    }

    fn prefetch(
        &self,
        prefix: &Prefix,
        layout: &KvCache,
        checkpoint_bytes: Option<usize>,
        format: Option<&dyn StateFormat>,
    ) -> Option<()> {
        let Self { remote, store } = self;
        store.host_views().next()?;
        let held = store.look_up(prefix, 0, &mut Cursor::default()).positions.end;
        let lookup = remote.lookup(prefix, held, &remote.queue.deadline())?;
        store.save_locally(prefix, lookup.positions.clone(), layout, |rows, payload| {
            self.assemble(prefix, &lookup.within(rows).pieces, layout, payload)
        });
        let most_bytes = checkpoint_bytes?;
        let end = lookup.positions.end;
        let from = store.find_local_checkpoint(prefix, 1..=end).map_or(1, |it| it.position + 1);
        let id = remote.latest_checkpoint(prefix, from..=end, &remote.queue.deadline()).ok()??;
        let mut prefix = prefix.clone();
        let mut payload = Vec::new();
        let sample = Sample { id, most_bytes };
        let token = prefix.tokens()[id.start - 1];
        remote.read_checkpoint(sample, token, format, &mut payload, &remote.queue.deadline())?;
        prefix.truncate(id.start);
        store.save_checkpoint_locally(&Checkpoint::from_payload(prefix, payload));
        Some(())
    }

    /// Fills a payload, from its first row on, with consecutive pieces of any tiers.
    fn assemble(&self, prefix: &Prefix, pieces: &[Piece], layout: &KvCache, to: &mut [u8]) -> bool {
        let views = Vec::from_iter(self.store.host_views());
        let to = RefCell::new(to);
        let copy = |piece: &Piece, staging: &mut Vec<u8>| {
            let block = match views.iter().find(|view| view.name() == piece.tier) {
                Some(local) => local.shards[0].tier.open(piece.block)?,
                None => {
                    let bytes = bytes_of(piece, layout.token_bytes());
                    self.remote.tier.stream(piece.block, bytes, &self.remote.queue.deadline())?
                }
            };
            piece.is_in(&*block, prefix, layout).then_some(())?;
            let row = piece.positions.start - piece.block.start;
            let count = piece.positions.len();
            let pages = row / PAGE_ROWS..(row + count).div_ceil(PAGE_ROWS);
            let (pages, finite_rows) = layout.read_finite(&*block, pages, staging)?;
            let row = row % PAGE_ROWS;
            let first = piece.positions.start - pieces[0].positions.start;
            layout.copy_rows(pages, row..row + count, &mut to.borrow_mut(), first);
            (row + count <= finite_rows).then_some(())
        };
        self.store.with_staging(|staging| pieces.iter().all(|it| copy(it, staging).is_some()))
    }

    /// Times a round trip, and the fetch of a block if that is there.
    fn time(&self, Sample { id, most_bytes }: Sample) -> Option<()> {
        let Remote { tier, queue, link, .. } = self.remote;
        // The first may have to connect.
        let ask = |()| {
            let deadline = queue.deadline();
            tier.tokens_of_all(&[id], &deadline).ok().map(|_| deadline.elapsed())
        };
        let [first, second] = [(); 2].map(ask);
        let round_trip = first?.min(second?);
        let deadline = queue.deadline();
        let block = tier.stream(id, None, &deadline).filter(|it| it.shape().bytes() <= most_bytes);
        let read = |staging: &mut Vec<u8>| {
            let block = block?;
            block.read(0..block.shape().pages(), staging).map(<[u8]>::len)
        };
        let bytes = self.store.with_staging(read).unwrap_or(0);
        tier.is_available().then(|| link.lock().reset(round_trip, bytes, deadline.elapsed()))
    }
}
