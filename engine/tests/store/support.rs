//! A make-believe model, whose rows are a hash of their prefix.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use kvkeep_engine::config::Config;
use kvkeep_engine::eviction::PinError;
use kvkeep_engine::folder::upkeep;
use kvkeep_engine::kernels::{self, Cell, Layout, Plane};
use kvkeep_engine::{
    Cursor, KeyBuilder, KvCache, Lookup, MovedRun, PlaneGroup, Prefix, Store, Token,
};

pub const TOKEN_BYTES: usize = 64;
const ROW_BYTES: usize = TOKEN_BYTES / 2;

pub fn prefix(tokens: impl IntoIterator<Item = Token>) -> Prefix {
    let mut prefix = Prefix::new(KeyBuilder::new("test").finish());
    prefix.extend(&Vec::from_iter(tokens));
    prefix
}

pub fn store(dir: &Path, change: impl FnOnce(&mut Config)) -> Store {
    let mut config = Config::new(dir.into());
    // A busy machine must not turn a hit into a miss.
    config.disk_deadline = Duration::from_secs(600);
    change(&mut config);
    Store::open(&config).unwrap()
}

/// Two planes, in which position `n` has cell `n`.
struct Memory {
    bytes: Vec<u8>,
    cache: KvCache,
}

impl Memory {
    fn new(mut bytes: Vec<u8>) -> Self {
        let start = bytes.as_mut_ptr() as usize;
        let cells = bytes.len() / TOKEN_BYTES;
        let plane = |offset| {
            let address = start + offset * cells;
            Plane::opaque(address, cells, ROW_BYTES, offset, Layout::Rows)
        };
        let planes = vec![plane(0), plane(ROW_BYTES)];
        let group =
            PlaneGroup { kernels: kernels::for_host(), planes, place: Some(kernels::Place::Heap) };
        // SAFETY: the bytes live as long as the cache, and only one call at a time uses them.
        Self { cache: unsafe { KvCache::new(vec![group]) }.unwrap(), bytes }
    }

    /// With the rows of a prefix at `positions`, and zeros elsewhere.
    fn computed(prefix: &Prefix, positions: Range<usize>) -> Self {
        let mut bytes = vec![0; prefix.len() * TOKEN_BYTES];
        for position in positions {
            let key = prefix.key(position + 1).0;
            bytes[position * ROW_BYTES..][..ROW_BYTES].copy_from_slice(&key);
            bytes[(prefix.len() + position) * ROW_BYTES..][..ROW_BYTES]
                .copy_from_slice(&key.map(|b| !b));
        }
        Self::new(bytes)
    }
}

pub fn cells(positions: Range<usize>) -> Vec<Cell> {
    positions.map(|position| Cell(position as u32)).collect()
}

/// Offers a prefix's rows from position `from` on.
pub fn save_from(store: &Store, prefix: &Prefix, from: usize) {
    let memory = Memory::computed(prefix, from..prefix.len());
    store.save(prefix, from..prefix.len(), &memory.cache, &mut Vec::new(), |positions, payload| {
        memory.cache.gather(&cells(positions), payload).is_ok()
    });
}

/// A cache that only tells the size of rows.
pub fn empty_cache() -> KvCache {
    Memory::computed(&prefix([]), 0..0).cache
}

pub fn fit_budget(store: &Store) {
    store.fit_budget(&empty_cache());
    maintain(store);
}

/// Does all the work that is due now or in a moment.
pub fn maintain(store: &Store) {
    let is_soon = |time: Instant| time < Instant::now() + Duration::from_millis(10);
    while store.maintain(Instant::now()).is_some_and(is_soon) {}
}

pub fn clear(dir: &Path) {
    upkeep::clear(dir, Default::default(), false, &|_, _| {}).unwrap();
}

pub fn pin(store: &Store, pinned: &Prefix) -> Result<(), PinError> {
    store.pin(pinned, &Memory::computed(&prefix([0]), 0..0).cache)
}

pub fn save(store: &Store, prefix: &Prefix) {
    save_from(store, prefix, 0);
}

/// Restores from position `from` on, checks the rows, and returns where they end.
pub fn restore_from(store: &Store, prefix: &Prefix, from: usize, cursor: &mut Cursor) -> usize {
    restore_plan(store, prefix, &store.look_up(prefix, from, cursor))
}

/// The same for a plan that was made earlier.
pub fn restore_plan(store: &Store, prefix: &Prefix, plan: &Lookup) -> usize {
    let from = plan.positions.start;
    let memory = Memory::computed(prefix, 0..0);
    let end = store.restore(plan, prefix, &memory.cache, &cells(plan.positions.clone()));
    let expected = Memory::computed(prefix, from..end);
    for plane in [0, prefix.len()] {
        let known = plane * ROW_BYTES..(plane + end) * ROW_BYTES;
        assert!(memory.bytes[known.clone()] == expected.bytes[known], "wrong rows were restored");
    }
    end
}

/// Restores a run, checks that it has its source's rows, and returns how many there are.
pub fn restore_run(store: &Store, run: &MovedRun) -> usize {
    let source = run.source();
    let memory = Memory::computed(run.source(), 0..0);
    let start = (run.rows.start as i32 - run.shift) as usize;
    let filled = store.restore_run(run, &memory.cache, &cells(start..start + run.rows.len()));
    assert!(memory.bytes == Memory::computed(source, start..start + filled).bytes);
    filled
}

pub fn restore(store: &Store, prefix: &Prefix) -> usize {
    restore_from(store, prefix, 0, &mut Cursor::default())
}

/// The file of the block that starts at a position of a prefix.
pub fn block_file(dir: &Path, prefix: &Prefix, start: usize) -> PathBuf {
    dir.join(format!("blocks/{}-{start}.kv", prefix.block_at(start).key))
}

/// Every file and folder below `dir`.
pub fn tree(dir: &Path) -> Vec<(PathBuf, fs::Metadata)> {
    let mut all = Vec::new();
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let Ok(metadata) = entry.metadata() else { continue };
        if metadata.is_dir() {
            all.extend(tree(&entry.path()));
        }
        all.push((entry.path(), metadata));
    }
    all
}
