//! The pools of a KV cache that is spread over make-believe GPUs and the CPU.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use kvkeep_engine::config::{Config, GpuBudget};
use kvkeep_engine::kernels::Place::{self, Gpu, Heap, Pinned};
use kvkeep_engine::kernels::{
    Cell, KernelError, Kernels, Layout, MovePlan, Part, Plane, Scalar, Values,
};
use kvkeep_engine::pool::{Backing, Driver};
use kvkeep_engine::{Buffer, Cursor, KvCache, PayloadMut, PlaneGroup, Prefix, Store};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::pool::pretence;
use crate::support::{cells, prefix, store};

const CELLS: usize = 600;
const ROW_BYTES: usize = 32;
const ONE_GPU: [Place; 4] = [Gpu(0); 4];
const SPLIT: [Place; 4] = [Gpu(0), Gpu(1), Gpu(0), Heap];

/// It remembers the conditions of each GPU's backing, which tell whether that is alive.
#[derive(Default)]
struct Pretender(Mutex<Vec<Arc<dyn Send + Sync>>>);

impl Driver for Pretender {
    fn pinned(&self, _: usize, bytes: usize) -> io::Result<Box<dyn Backing>> {
        Ok(pretence(bytes, Pinned).0)
    }

    fn on_gpu(&self, gpu: usize, budget: GpuBudget) -> io::Result<Box<dyn Backing>> {
        let GpuBudget::Bytes(bytes) = budget else { return Err(io::ErrorKind::Unsupported.into()) };
        let (backing, conditions) = pretence(bytes as usize, Gpu(gpu));
        self.0.lock().push(conditions);
        Ok(backing)
    }
}

impl Pretender {
    fn gpu_pools(&self) -> usize {
        self.0.lock().iter().filter(|conditions| Arc::strong_count(conditions) > 1).count()
    }
}

/// The places of the payloads of each call.
type Calls = Arc<Mutex<Vec<Vec<Place>>>>;

struct Recorder(Calls);

impl Kernels for Recorder {
    fn name(&self) -> &'static str {
        "recorder"
    }

    unsafe fn gather(&self, planes: &[Plane], parts: &[Part]) -> Result<Values, KernelError> {
        self.0.lock().push(parts.iter().map(|part| part.place).collect());
        // SAFETY: the caller's guarantees are passed on, and all memory is really the host's.
        unsafe { Scalar.gather(planes, parts) }
    }

    unsafe fn scatter(
        &self,
        planes: &[Plane],
        parts: &[Part],
        shift: i32,
    ) -> Result<(), KernelError> {
        self.0.lock().push(parts.iter().map(|part| part.place).collect());
        // SAFETY: as above.
        unsafe { Scalar.scatter(planes, parts, shift) }
    }

    unsafe fn rope(&self, _: &[Plane], _: &[Cell], _: i32) -> Result<(), KernelError> {
        unreachable!("the store turns no keys")
    }

    unsafe fn defrag(&self, _: &[Plane], _: &MovePlan) -> Result<(), KernelError> {
        unreachable!("the store moves no cells")
    }
}

/// Four planes, in which position `n` has cell `n`, and their view of a process's store.
struct Context {
    bytes: Vec<u8>,
    cache: KvCache,
    store: Store,
    calls: Calls,
}

impl Context {
    fn new(process: &Store, driver: &Pretender, places: [Place; 4]) -> Self {
        let mut bytes = vec![0; 4 * CELLS * ROW_BYTES];
        let calls = Calls::default();
        let start = bytes.as_mut_ptr() as usize;
        let plane = |index| {
            let offset = index * ROW_BYTES;
            Plane::opaque(start + offset * CELLS, CELLS, ROW_BYTES, offset, Layout::Rows)
        };
        let group = |place| PlaneGroup {
            kernels: Arc::new(Recorder(calls.clone())),
            planes: (0..4).filter(|&index| places[index] == place).map(plane).collect(),
            place: Some(place),
        };
        let groups = [Heap, Gpu(0), Gpu(1)].into_iter().filter(|p| places.contains(p)).map(group);
        // SAFETY: the bytes live as long as the cache, and only one call at a time uses them.
        let cache = unsafe { KvCache::new(groups.collect()) }.unwrap();
        Self { store: process.for_cache(&cache, driver), bytes, cache, calls }
    }

    /// Computes a prefix and saves it from its cells. Returns the calls that this took.
    fn save(&mut self, prefix: &Prefix) -> Vec<Vec<Place>> {
        self.bytes.copy_from_slice(&rows(prefix, prefix.len()));
        let Self { store, cache, .. } = self;
        store.save_live(
            prefix,
            0..prefix.len(),
            cache,
            &mut Vec::new(),
            |positions, planes, to| planes.gather_all(vec![(&cells(positions), to)]).is_ok(),
        );
        std::mem::take(&mut self.calls.lock())
    }

    /// Restores and checks what there is of a prefix. Returns what each tier supplied.
    fn restore(&mut self, prefix: &Prefix) -> Vec<(&'static str, Range<usize>)> {
        self.bytes.fill(0);
        self.calls.lock().clear();
        let plan = self.store.look_up(prefix, 0, &mut Cursor::default());
        let end = self.store.restore(&plan, prefix, &self.cache, &cells(plan.positions.clone()));
        assert!(end == plan.positions.end && self.bytes == rows(prefix, end), "wrong rows");
        let tiers = plan.pieces.chunk_by(|a, b| a.tier == b.tier);
        tiers.map(|p| (p[0].tier, p[0].positions.start..p[p.len() - 1].positions.end)).collect()
    }
}

/// A cache with a prefix's rows up to `end`.
fn rows(prefix: &Prefix, end: usize) -> Vec<u8> {
    let row =
        |plane: u8, at| if at < end { prefix.key(at + 1).0.map(|b| b ^ plane) } else { [0; 32] };
    (0..4).flat_map(|plane| (0..CELLS).flat_map(move |at| row(plane, at))).collect()
}

fn process(change: impl FnOnce(&mut Config)) -> (TempDir, Store, Pretender) {
    let dir = tempfile::tempdir().unwrap();
    let store = store(dir.path(), |config| {
        config.gpu = GpuBudget::Bytes(1 << 20);
        config.ram = Some(1 << 20);
        change(config);
    });
    (dir, store, Pretender::default())
}

#[test]
fn a_block_is_gathered_once_on_the_gpu_and_once_for_both_the_ram_pool_and_the_folder() {
    let (dir, process, driver) = process(|_| {});
    let calls = Context::new(&process, &driver, ONE_GPU).save(&prefix(0..300));
    assert_eq!(calls, [[Gpu(0)], [Pinned], [Gpu(0)], [Pinned]]);
    let mut other = Context::new(&store(dir.path(), |_| {}), &driver, [Heap; 4]);
    assert_eq!(other.restore(&prefix(0..400)), [("disk", 0..300)]);
}

#[test]
fn all_that_lies_in_pools_is_scattered_in_one_call_from_where_it_lies() {
    let (_dir, process, driver) = process(|config| config.gpu = GpuBudget::Bytes(40_000));
    let mut context = Context::new(&process, &driver, ONE_GPU);
    context.save(&prefix(0..600));
    assert_eq!(context.restore(&prefix(0..590)), [("gpu", 0..256), ("ram", 256..590)]);
    assert_eq!(*context.calls.lock(), [[Gpu(0), Pinned, Pinned]]);
}

#[test]
fn a_clear_empties_the_pools_of_all_devices() {
    let (dir, process, driver) = process(|_| {});
    let mut context = Context::new(&process, &driver, SPLIT);
    let prompt = prefix(0..300);
    context.save(&prompt);
    crate::support::clear(dir.path());
    context.save(&prompt);
    assert_eq!(context.restore(&prompt), []);
}

#[test]
fn each_device_keeps_its_own_planes() {
    let (_dir, process, driver) = process(|_| {});
    let mut context = Context::new(&process, &driver, SPLIT);
    context.save(&prefix(0..300));
    assert_eq!(context.restore(&prefix(0..400)), [("gpu", 0..300)]);
    assert_eq!(*context.calls.lock(), [[Gpu(0); 2], [Gpu(1); 2], [Heap; 2]]);
}

#[test]
fn only_a_context_with_the_same_placement_hits_in_the_gpu_tier() {
    let (_dir, process, driver) = process(|_| {});
    let mut first = Context::new(&process, &driver, SPLIT);
    first.save(&prefix(0..300));
    for (places, tier) in [
        (SPLIT, "gpu"),
        ([Gpu(0), Gpu(0), Gpu(1), Heap], "ram"),
        ([Gpu(0), Heap, Gpu(0), Gpu(1)], "ram"),
        (ONE_GPU, "ram"),
        ([Heap; 4], "ram"),
    ] {
        let mut other = Context::new(&process, &driver, places);
        assert_eq!(other.restore(&prefix(0..300)), [(tier, 0..300)], "{places:?}");
    }
}

#[test]
fn shares_that_have_evicted_different_blocks_never_give_wrong_rows() {
    let (_dir, process, driver) = process(|config| {
        config.disk = Some(0);
        config.ram = Some(0);
        config.gpu = GpuBudget::Bytes(60_000);
        config.block_size = 100;
    });
    let mut context = Context::new(&process, &driver, SPLIT);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let shared = random.i32(1..100);
        let own = random.i32(0..100);
        let first = random.i32(0..8) * 1000;
        let second = random.i32(10..13) * 1000;
        let prompt = prefix((first..first + shared).chain(second..second + own));
        context.restore(&prompt);
        context.save(&prompt);
        assert_eq!(context.restore(&prompt), [("gpu", 0..prompt.len())]);
    }
}

#[test]
fn rows_that_have_left_their_cells_move_up_from_the_folder_to_both_pools() {
    let (dir, process, driver) = process(|_| {});
    Context::new(&store(dir.path(), |_| {}), &driver, [Heap; 4]).save(&prefix(0..600));
    let mut context = Context::new(&process, &driver, SPLIT);
    assert_eq!(context.restore(&prefix(0..500)), [("disk", 0..500)]);

    context.store.promote(&prefix(0..500), &context.cache, &mut Vec::new(), || true);
    assert_eq!(context.restore(&prefix(0..500)), [("gpu", 0..500)]);
    context.store.leave_gpus();
    assert_eq!(context.restore(&prefix(0..600)), [("ram", 0..512), ("disk", 512..600)]);
}

#[test]
fn the_folders_rows_go_through_pinned_memory_and_do_not_come_back_from_the_gpu() {
    let (dir, process, driver) = process(|config| config.gpu = GpuBudget::OFF);
    Context::new(&store(dir.path(), |_| {}), &driver, [Heap; 4]).save(&prefix(0..600));
    let mut context = Context::new(&process, &driver, ONE_GPU);
    assert_eq!(context.restore(&prefix(0..600)), [("disk", 0..600)]);
    assert_eq!(*context.calls.lock(), [[Pinned]; 3]);
    let gather = |_, _: &KvCache, _: PayloadMut| panic!("rows were gathered");
    context.store.save_live(&prefix(0..600), 0..600, &context.cache, &mut Vec::new(), gather);
    assert_eq!(context.restore(&prefix(0..600)), [("ram", 0..600)]);
}

#[test]
fn a_damaged_block_does_not_get_through_pinned_memory() {
    let (dir, process, driver) = process(|config| config.gpu = GpuBudget::OFF);
    let prompt = prefix(0..600);
    Context::new(&store(dir.path(), |_| {}), &driver, [Heap; 4]).save(&prompt);
    let file = crate::support::block_file(dir.path(), &prompt, 256);
    let mut bytes = std::fs::read(&file).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(file, bytes).unwrap();

    let mut context = Context::new(&process, &driver, ONE_GPU);
    let lookup = context.store.look_up(&prompt, 0, &mut Cursor::default());
    assert_eq!(context.store.restore(&lookup, &prompt, &context.cache, &cells(0..600)), 256);
    assert!(context.bytes == rows(&prompt, 256), "wrong rows");
    assert_eq!(context.restore(&prompt), [("disk", 0..256)]);
}

#[test]
fn a_gpus_pool_is_shared_and_goes_with_its_last_context() {
    let (_dir, process, driver) = process(|_| {});
    let [split, whole] = [SPLIT, ONE_GPU].map(|places| Context::new(&process, &driver, places));
    assert_eq!(driver.gpu_pools(), 2);
    split.store.leave_gpus();
    assert_eq!(driver.gpu_pools(), 1);
    whole.store.leave_gpus();
    assert_eq!(driver.gpu_pools(), 0);
}

#[test]
fn by_default_there_is_a_ram_pool_only_with_a_gpu() {
    for (ram, with_a_gpu) in [(None, &["ram", "disk"][..]), (Some(0), &["disk"])] {
        let (_dir, process, driver) = process(|config| {
            config.gpu = GpuBudget::OFF;
            config.ram = ram;
        });
        assert_eq!(Context::new(&process, &driver, [Heap; 4]).store.tiers(), ["disk"]);
        assert_eq!(Context::new(&process, &driver, ONE_GPU).store.tiers(), with_a_gpu);
    }
}

#[test]
fn a_gpu_pool_that_cannot_be_made_leaves_the_other_tiers() {
    let (_dir, process, driver) = process(|config| config.gpu = GpuBudget::Fraction(0.5));
    assert_eq!(Context::new(&process, &driver, SPLIT).store.tiers(), ["ram", "disk"]);
}

#[test]
fn a_large_spill_borrows_from_the_ram_pool_as_long_as_that_has_room() {
    let dir = TempDir::new().unwrap();
    let store = store(dir.path(), |config| config.ram = Some(12 << 20));
    let is_pooled = |buffer: &Buffer| matches!(buffer, Buffer::Pooled(_));
    let buffers = [1000, 8 << 20, 8 << 20].map(|bytes| store.buffer(bytes).unwrap());
    assert_eq!(buffers.each_ref().map(is_pooled), [false, true, false]);
    assert_eq!(buffers.map(|buffer| buffer.len()), [1000, 8 << 20, 8 << 20]);
    assert!(is_pooled(&store.buffer(8 << 20).unwrap()));
}
