//! Removes blocks and checkpoints: all, or those of some roots or of some age. Running processes
//! learn of it through the ledger.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::records::{self, Purpose, Record};
use super::{Progress, Summary, for_each_block, leftovers, refuse_links};
use crate::eviction::Pins;
use crate::folder::damage::Unusable;
use crate::folder::layout::{Layout, Listed};
use crate::folder::{Label, labels, ledger, pins, stamp};
use crate::{BlockKind, Key};

/// Chooses a root by itself and its label, or else all files that have no label.
pub type RootFilter<'a> = &'a (dyn Fn(Option<(Key, &Label)>) -> bool + Sync);

/// What to remove. The default is everything but the counters and the budget.
#[derive(Clone, Copy, Default)]
pub struct Selection<'a> {
    /// Only the files of these roots.
    pub roots: Option<RootFilter<'a>>,
    /// Only files that have not been used for this long, and are not pinned.
    pub idle_for: Option<Duration>,
}

/// What was removed, and what was not.
#[derive(Debug, Default)]
pub struct Cleared {
    /// The number of blocks removed.
    pub blocks: u64,
    /// The number of checkpoints removed.
    pub checkpoints: u64,
    /// The size of both.
    pub bytes: u64,
    /// The files of a later format, which stay.
    pub newer: u64,
    /// The files that stay only because they have no label.
    pub unlabelled: u64,
}

/// What becomes of a block.
enum Fate {
    /// With its root, unless it was damaged.
    Removed(Option<Key>),
    Kept,
    KeptUnlabelled,
    KeptNewer,
}

/// Removes what it can, and then fails if there is a file that it could not remove. A dry run
/// changes nothing.
pub fn clear(
    dir: &Path,
    selection: Selection<'_>,
    dry_run: bool,
    progress: Progress<'_>,
) -> io::Result<Cleared> {
    let layout = Layout::of_cache(dir)?;
    refuse_links(&layout)?;
    let labels = labels::read_all(&layout)?;
    let is_chosen =
        |root: &Key, label| selection.roots.is_some_and(|filter| filter(Some((*root, label))));
    let chosen = labels.iter().filter(|(root, label)| is_chosen(root, label));
    let mut roots = BTreeSet::from_iter(chosen.map(|(root, _)| *root));
    if dry_run {
        return remove_files(&layout, selection, &labels, &mut roots, dry_run, progress);
    }
    // The first announcement keeps writers from adding to what is listed. The second covers what
    // they have read meanwhile, and may find room on a disk that was too full for the first.
    let _ = announce(&layout, selection, &roots);
    let cleared = remove_files(&layout, selection, &labels, &mut roots, dry_run, progress);
    let announced = announce(&layout, selection, &roots);
    cleared.and_then(|cleared| announced.map(|()| cleared))
}

/// Tells running processes of the clear. `roots` count only if the selection chooses among those.
fn announce(layout: &Layout, selection: Selection<'_>, roots: &BTreeSet<Key>) -> io::Result<()> {
    let has_blocks = layout.blocks_dir().exists();
    match ledger::examine(layout) {
        // No process of this format is using such a folder.
        Err(Unusable::Newer) => return Ok(()),
        Err(Unusable::Absent) if !has_blocks => return Ok(()),
        _ => {}
    }
    if !has_blocks || !layout.ledger_path().symlink_metadata().is_ok_and(|it| it.is_file()) {
        layout.create()?;
    }
    let announced = ledger::update(layout, |locked| {
        let idle_for = selection.idle_for.unwrap_or_default();
        let cutoff = SystemTime::now().checked_sub(idle_for).unwrap_or(UNIX_EPOCH);
        if selection.roots.is_none() {
            locked.ledger.clears.add(None, cutoff);
            return Ok(());
        }
        for root in roots {
            locked.ledger.clears.add(Some(*root), cutoff);
        }
        Ok(())
    });
    announced.map_err(|error| {
        let problem = format!(
            "running servers may keep what is cleared, as the ledger cannot tell them: {error}"
        );
        io::Error::new(error.kind(), problem)
    })
}

/// Adds the root of each block that it removes to `roots`.
fn remove_files(
    layout: &Layout,
    selection: Selection<'_>,
    labels: &BTreeMap<Key, Label>,
    roots: &mut BTreeSet<Key>,
    dry_run: bool,
    progress: Progress<'_>,
) -> io::Result<Cleared> {
    let remove = |path: &Path| {
        let removed = if dry_run { Ok(()) } else { super::remove(path) };
        removed.map_err(|e| io::Error::new(e.kind(), format!("{}: {e}", path.display())))
    };
    let mut blocks = layout.list_blocks()?;
    let label_of = |root: Option<Key>| root.and_then(|root| Some((root, labels.get(&root)?)));
    let is_chosen = |root| selection.roots.is_none_or(|filter| filter(label_of(root)));
    if let Some(limit) = selection.idle_for {
        let pins = pins::read_all(layout, &Pins::default())?;
        let idle = |block: &Listed| stamp::used(block.used).elapsed().unwrap_or_default();
        blocks.retain(|block| idle(block) >= limit && !pins.cover(block.id));
    }
    // Children first, so that an interruption leaves no orphans.
    blocks.sort_unstable_by_key(|block| std::cmp::Reverse(block.id.start));
    let fates = for_each_block(&blocks, progress, |block| {
        let root = match Summary::read(layout, block) {
            Ok(summary) => Some(summary.root),
            Err(Unusable::Damaged(_)) => None,
            Err(Unusable::Absent) => return Ok(Fate::Kept),
            Err(Unusable::Newer) => return Ok(Fate::KeptNewer),
            Err(Unusable::Unread(error)) => return Err(error),
        };
        if !is_chosen(root) {
            return Ok(if label_of(root).is_some() { Fate::Kept } else { Fate::KeptUnlabelled });
        }
        remove(&layout.block_path(block.id)).map(|()| Fate::Removed(root))
    });

    let mut cleared = Cleared::default();
    let mut outcome = Ok(());
    for (block, fate) in blocks.iter().zip(fates) {
        if let Ok(Fate::Removed(root)) = fate {
            roots.extend(root);
        }
        outcome = outcome.and(fate.map(|fate| cleared.add(block, fate)));
    }
    outcome?;
    let is_idle = |used: Option<SystemTime>| {
        let idle = used.and_then(|used| used.elapsed().ok()).unwrap_or_default();
        selection.idle_for.is_none_or(|limit| idle >= limit)
    };
    for Record { path, verdict } in records::read_all(layout)? {
        match verdict {
            Ok(Purpose::Misses(root, used)) if is_chosen(Some(root)) && is_idle(used) => {
                remove(&path)?;
            }
            _ if selection.idle_for.is_some() => {}
            Ok(Purpose::Root(root)) if is_chosen(Some(root)) => remove(&path)?,
            Ok(Purpose::Note) | Err(Unusable::Damaged(_)) if selection.roots.is_none() => {
                remove(&path)?;
            }
            Err(Unusable::Newer) => cleared.newer += 1,
            _ => {}
        }
    }
    if selection.idle_for.is_some() {
        return Ok(cleared);
    }
    if !dry_run {
        leftovers::remove_dead_statuses(layout);
    }
    leftovers::list(layout)?.iter().try_for_each(|path| remove(path))?;
    Ok(cleared)
}

impl Cleared {
    fn add(&mut self, block: &Listed, fate: Fate) {
        match fate {
            Fate::Removed(_) => {
                self.bytes += block.bytes;
                match block.id.kind {
                    BlockKind::Rows => self.blocks += 1,
                    BlockKind::Checkpoint => self.checkpoints += 1,
                }
            }
            Fate::Kept => {}
            Fate::KeptUnlabelled => self.unlabelled += 1,
            Fate::KeptNewer => self.newer += 1,
        }
    }
}
