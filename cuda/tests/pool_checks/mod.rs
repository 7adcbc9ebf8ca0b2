//! What the driver's backings must do, on a real GPU and under the stand-in.

#[path = "../../../engine/tests/churn/mod.rs"]
pub mod churn;

use std::time::Instant;

use cudarc::driver::result;
use kvkeep_cuda::CudaDriver;
use kvkeep_engine::config::GpuBudget;
use kvkeep_engine::kernels::{Cell, Layout, Place, Plane};
use kvkeep_engine::pool::{AHEAD_BYTES, Backing, Driver, Extent, Pool};
use kvkeep_engine::{KvCache, PlaneGroup, Rows};

use crate::device::in_context;

pub const MIB: usize = 1 << 20;

pub fn on_gpu(gpu: usize, bytes: usize) -> Box<dyn Backing> {
    CudaDriver.on_gpu(gpu, GpuBudget::Bytes(bytes as u64)).unwrap()
}

pub fn free_bytes(gpu: usize) -> usize {
    in_context(gpu as i32, || result::mem_get_info().unwrap().0)
}

pub fn churn_on_the_gpu(gpu: usize) {
    churn::run(on_gpu(gpu, 13 * MIB), 1);
}

/// With less than a granule, and with a short second one.
pub fn churn_in_pinned_memory() {
    for (seed, bytes) in [(2, 300_000), (3, 41 * MIB)] {
        churn::run(CudaDriver.pinned(0, bytes).unwrap(), seed);
    }
}

/// The driver's own count shows that a pool maps what it needs, and gives it back.
pub fn memory_follows_the_pool() {
    let before = free_bytes(0);
    // A real driver also takes a little for page tables and the stream.
    let takes = |bytes: usize| before.saturating_sub(free_bytes(0)).abs_diff(bytes) <= 16 * MIB;
    let pool = Pool::new("gpu", on_gpu(0, 1024 * MIB));
    assert!(takes(0));
    churn::put(&pool, 0, &vec![1; 40 * MIB]);
    assert!(takes(40 * MIB));
    pool.tend(Instant::now());
    assert!(takes(40 * MIB + AHEAD_BYTES));
    drop(pool);
    assert!(takes(0));
}

/// Rows go from pinned memory to a KV cache and on to a GPU's pool, and the same way back. They
/// cross a granule's end and many pages' ends.
pub fn kernels_reach_both_kinds_of_memory(gpu: usize) {
    let (rows, row_bytes) = (11_000, 3088);
    let (bytes, cells) = (rows * row_bytes, Vec::from_iter((0..rows as u32).map(Cell)));
    let mut pattern = vec![0; bytes];
    fastrand::Rng::with_seed(1).fill(&mut pattern);
    let on_gpu = || Extent::alone(on_gpu(gpu, 64 * MIB), bytes).unwrap();
    let pinned = || kvkeep_cuda::pinned(gpu, bytes).unwrap();

    let mut from = pinned();
    from.write(&pattern).unwrap();
    for (mut to, place) in [(on_gpu(), Place::Gpu(gpu)), (pinned(), Place::Pinned)] {
        assert_eq!(to.place(), place);
        let tensor = on_gpu();
        let group = PlaneGroup {
            kernels: kvkeep_cuda::kernels(gpu).unwrap(),
            planes: vec![Plane::opaque(tensor.address(), rows, row_bytes, 0, Layout::Rows)],
            place: Some(Place::Gpu(gpu)),
        };
        // SAFETY: the plane is the tensor, which outlives the cache and is used by nobody else.
        let cache = unsafe { KvCache::new(vec![group]) }.unwrap();
        let all = Rows { payload: from.payload(), first_row: 0, cells: &cells };
        cache.scatter_all(&[all], 0).unwrap();
        cache.gather_all(vec![(&cells, to.payload_mut())]).unwrap();
        assert!(to.read(0..bytes, &mut Vec::new()).unwrap() == pattern, "to {place:?}");
        from = to;
    }

    // A block moves up from the RAM pool by a plain copy.
    let mut promoted = on_gpu();
    promoted.write(from.read(0..bytes, &mut Vec::new()).unwrap()).unwrap();
    assert!(promoted.read(0..bytes, &mut Vec::new()).unwrap() == pattern);
}

/// Commits and releases pages of both kinds.
pub fn grow_and_drop_both_pools() {
    for (backing, place) in
        [(on_gpu(0, 8 * MIB), Place::Gpu(0)), (CudaDriver.pinned(0, MIB).unwrap(), Place::Pinned)]
    {
        let pool = Pool::new("test", backing);
        churn::put(&pool, 0, &[1; 4096]);
        pool.tend(Instant::now());
        assert_eq!(pool.get(churn::id(0)).unwrap().extent().place(), place);
    }
}
