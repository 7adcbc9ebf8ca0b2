//! Shifted reuse: finds runs of a prompt that the tiers hold elsewhere, and restores them.
//!
//! The [index](Texts) only suggests a source. Its prefix is then built under the prompt's own root,
//! salt and marks, and looked up and restored like any other. So no run crosses one of those, and
//! none comes from a block that is damaged or has expired.

use std::iter;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant, UNIX_EPOCH};

use parking_lot::Mutex;

use super::{Cursor, Lookup, Store};
use crate::folder::NewBlockScan;
use crate::kernels::Cell;
use crate::texts::{Match, RunLimits, TextId, Texts};
use crate::tier::Tier;
use crate::{BlockId, KvCache, Prefix};

/// How often a prompt is searched again because a source has turned out to be gone.
const MAX_RETRIES: usize = 16;
/// For how long a source's lookup serves further batches.
const SOURCE_LIFE: Duration = Duration::from_secs(1);

/// What a process knows of the tiers' texts. The scan is locked first.
#[derive(Default)]
pub(super) struct Tracked {
    scan: Mutex<NewBlockScan>,
    texts: Mutex<Texts>,
}

/// Rows of a prompt whose tokens the tiers hold at another position, or behind another prefix.
#[derive(Clone, Debug)]
pub struct MovedRun {
    /// The rows of the prompt to restore. The run's head is not among them.
    pub rows: Range<usize>,
    /// How many rows later they lie in the prompt than in their source.
    pub shift: i32,
    source: Arc<Source>,
}

/// The sources of a sequence's last runs, so that they are not looked up again for each batch.
#[derive(Clone, Debug, Default)]
pub struct RunCursor(Vec<Arc<Source>>);

/// A text that has been looked up.
#[derive(Debug)]
struct Source {
    text: TextId,
    prefix: Prefix,
    lookup: Lookup,
    found_at: Instant,
    /// Its blocks are marked as used up to this row.
    touched: AtomicUsize,
}

impl MovedRun {
    /// The prefix whose rows it takes.
    pub fn source(&self) -> &Prefix {
        &self.source.prefix
    }

    /// Where they lie in that prefix.
    pub fn source_rows(&self) -> Range<usize> {
        let start = self.rows.start.wrapping_add_signed(-(self.shift as isize));
        start..start + self.rows.len()
    }

    /// The names of the tiers that supply it.
    pub fn tiers(&self) -> Vec<&'static str> {
        let mut names =
            Vec::from_iter(self.lookup(self.rows.len()).pieces.iter().map(|it| it.tier));
        names.dedup();
        names
    }

    /// The lookup for its first rows.
    fn lookup(&self, rows: usize) -> Lookup {
        let Range { start, end } = self.source_rows();
        self.source.lookup.within(start..end.min(start + rows))
    }
}

impl Store {
    /// Has the process index what it saves from now on, and what the folder holds. Without that,
    /// [`Self::find_runs`] finds nothing.
    pub fn track_texts(&self) {
        self.common.tracked.get_or_init(Tracked::default);
    }

    /// The runs of a prompt from a row on, in order and apart. Equal tokens before that row count
    /// as a run's head, so one that goes on in the next batch is simply found again.
    pub fn find_runs(
        &self,
        prompt: &Prefix,
        from: usize,
        limits: RunLimits,
        cursor: &mut RunCursor,
    ) -> Vec<MovedRun> {
        let Some(Tracked { texts, .. }) = self.common.tracked.get() else { return Vec::new() };
        self.try_call(|store| _ = store.scan_texts(true));
        if self.remote().is_some() {
            let known = texts.lock().search(prompt, from, limits);
            let starts = iter::once(from).chain(known.iter().map(|found| found.rows.end));
            let ends = known.iter().map(|found| found.rows.start).chain([prompt.len()]);
            let gaps = Vec::from_iter(starts.zip(ends).map(|(start, end)| start..end));
            for text in self.remote_texts(prompt, &gaps) {
                self.note_text(&text, text.len());
            }
        }
        self.find_known_runs(prompt, from, limits, cursor)
    }

    /// The same among the texts that the index has already. It neither lists the folder nor asks the
    /// remote tier for texts, so it may be called after each run of a batch.
    pub fn find_known_runs(
        &self,
        prompt: &Prefix,
        from: usize,
        limits: RunLimits,
        cursor: &mut RunCursor,
    ) -> Vec<MovedRun> {
        let Some(Tracked { texts, .. }) = self.common.tracked.get() else { return Vec::new() };
        cursor.0.retain(|source| source.found_at.elapsed() < SOURCE_LIFE);
        let mut runs = Vec::new();
        for _ in 0..=MAX_RETRIES {
            let matches = texts.lock().search(prompt, from, limits);
            let run = |found| self.find_source(found, prompt, texts, cursor);
            runs = Vec::from_iter(matches.iter().filter_map(run));
            if runs.len() == matches.len() {
                break;
            }
        }
        runs
    }

    /// Fills `cells` with a run's first rows, and rotates their keys. Returns for how many that
    /// worked. This counts as a use of its source.
    pub fn restore_run(&self, run: &MovedRun, cache: &KvCache, cells: &[Cell]) -> usize {
        let lookup = run.lookup(cells.len());
        let Source { prefix, touched, .. } = &*run.source;
        let end = self.restore_shifted(&lookup, prefix, cache, cells, run.shift);
        let before = touched.load(Ordering::Relaxed);
        if end > before {
            // An access starts at the root, so one for each batch would be quadratic.
            let len = prefix.len().min(end.max(2 * before));
            touched.store(len, Ordering::Relaxed);
            self.touch_first(prefix, len);
            self.note_text(prefix, end);
            self.touch_remote(prefix, len, cache);
        }
        end - lookup.positions.start
    }

    /// Tells the index of a prefix's first rows, which have been saved or used.
    pub(super) fn note_text(&self, prefix: &Prefix, len: usize) {
        if let Some(tracked) = self.common.tracked.get() {
            tracked.texts.lock().add_prefix(prefix, len, this_second());
        }
    }

    /// Reads some of what others have written. Returns when to go on with that.
    pub(super) fn scan_texts(&self, is_awaited: bool) -> Option<Instant> {
        let Tracked { scan, texts } = self.common.tracked.get()?;
        let folder = self.folder();
        let mut scan = scan.lock();
        if folder.budget() == 0 || is_awaited && scan.is_long() {
            return None;
        }
        scan.step(folder, |id, used| learn(texts, folder, id, used))
    }

    /// The run of a match, if the tiers still hold it. If not, the index is told.
    fn find_source(
        &self,
        found: &Match,
        prompt: &Prefix,
        texts: &Mutex<Texts>,
        RunCursor(sources): &mut RunCursor,
    ) -> Option<MovedRun> {
        let &Match { ref rows, text, source_end } = found;
        let supplies = |it: &Source| it.text == text && it.lookup.positions.end >= source_end;
        if !sources.iter().any(|source| supplies(source)) {
            let prefix = texts.lock().prefix_of(found, prompt)?;
            let cursor = &mut Cursor::default();
            let local = self.look_up(&prefix, 0, cursor);
            let remote = self.look_up_remote(&prefix, local.positions.end, cursor);
            let lookup = local.then(remote);
            texts.lock().cut(text, lookup.positions.end..prefix.len());
            let found_at = Instant::now();
            let touched = AtomicUsize::new(0);
            sources.push(Arc::new(Source { text, prefix, lookup, found_at, touched }));
        }
        let source = Arc::clone(sources.iter().rfind(|source| supplies(source))?);
        let shift = i32::try_from(rows.end as i64 - source_end as i64).ok()?;
        // The index may have changed since the search.
        let theirs = source.prefix.tokens().get(source_end - rows.len()..source_end)?;
        (*theirs == prompt.tokens()[rows.clone()]).then(|| MovedRun {
            rows: rows.clone(),
            shift,
            source,
        })
    }
}

/// Adds a block to the index if that lacks it, after its missing ancestors. Returns how many were
/// opened.
fn learn(texts: &Mutex<Texts>, tier: &dyn Tier, mut id: BlockId, used: u64) -> u64 {
    let mut chain = Vec::new();
    let used = used.min(this_second());
    let mut is_wanted = texts.lock().wants(id, used);
    while is_wanted && let Some(block) = tier.open(id) {
        let parent_link = block.parent_link();
        chain.push((id, parent_link, block.tokens().to_vec()));
        is_wanted =
            parent_link.parent().start < id.start && !texts.lock().has_parent(id, &parent_link);
        id = parent_link.parent();
    }
    for (id, parent_link, tokens) in chain.iter().rev() {
        texts.lock().add_block(*id, parent_link, tokens, used);
    }
    chain.len() as u64
}

fn this_second() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
