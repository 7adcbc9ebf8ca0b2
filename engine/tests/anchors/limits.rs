//! The budget and the timeout, on make-believe GPUs that count their bytes. Each test has its own.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use kvkeep_engine::anchors::{Allocation, Method};
use kvkeep_engine::kernels::Place;
use parking_lot::RwLock;

use crate::toy::Row;
use crate::{Team, words};

const COUNTED: usize = 0;
/// It has [`SMALL_BYTES`].
const SMALL: usize = 1;
/// Its workers wait for [`GATE`].
const SLOW: usize = 2;

const CONTENT_BYTES: usize = 50 * size_of::<Row>();
const SMALL_BYTES: usize = 9 * CONTENT_BYTES;

static LIVE: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];
static PEAK: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];
static GATE: RwLock<()> = RwLock::new(());

struct Buffer {
    gpu: usize,
    address: usize,
    bytes: Vec<u8>,
}

// SAFETY: the address is that of its own bytes.
unsafe impl Allocation for Buffer {
    fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        LIVE[self.gpu].fetch_sub(self.bytes.len(), SeqCst);
    }
}

pub fn allocate(gpu: usize, size: usize) -> Option<Box<dyn Allocation>> {
    if gpu == SLOW && thread::current().name() == Some("kvkeep-anchors") {
        drop(GATE.read());
    }
    let mut bytes = vec![0; size];
    let buffer = Buffer { gpu, address: bytes.as_mut_ptr() as usize, bytes };
    let live = LIVE[gpu].fetch_add(size, SeqCst) + size;
    PEAK[gpu].fetch_max(live, SeqCst);
    (gpu != SMALL || live <= SMALL_BYTES).then(|| Box::new(buffer) as _)
}

/// How many of 30 new contents one agent reuses.
fn hits(team: &Team) -> usize {
    let mut random = fastrand::Rng::with_seed(1);
    (0..30).filter(|_| team.read(1, &words(&mut random, 50)) > 0).count()
}

#[test]
fn all_rows_together_stay_within_the_budget() {
    // Two anchors with their offsets, a base, and the rows that are being made: six and a bit.
    for (contents, store_type, expected) in
        [(0, "native", 0), (1, "native", 0), (4, "native", 0), (7, "native", 28), (4, "q8_0", 28)]
    {
        let limit = contents * CONTENT_BYTES;
        let settings = format!("kv-memory={limit} kv-store-type={store_type}");
        PEAK[COUNTED].store(0, SeqCst);
        assert_eq!(hits(&Team::new(&settings, Place::Gpu(COUNTED))), expected, "{settings}");
        assert!(PEAK[COUNTED].load(SeqCst) <= limit, "{settings}");
        assert_eq!(LIVE[COUNTED].load(SeqCst), 0);
    }
}

#[test]
fn a_device_that_is_full_has_old_bases_dropped() {
    assert_eq!(hits(&Team::new("", Place::Gpu(SMALL))), 28);
}

#[test]
fn the_anchors_of_an_agent_that_has_stopped_make_room_for_anothers() {
    let team = Team::new(&format!("kv-memory={}", 7 * CONTENT_BYTES), Place::Heap);
    let mut random = fastrand::Rng::with_seed(2);
    for agent in 1..5 {
        let reused = [(); 8].map(|()| team.read(agent, &words(&mut random, 50)));
        assert_eq!(reused[4..], [53; 4], "{agent}: {reused:?}");
    }
}

#[test]
fn while_a_worker_is_late_prefills_are_dense() {
    let team = Team::new("kv-worker-timeout=200ms kv-store-type=q8_0", Place::Gpu(SLOW));
    let mut random = fastrand::Rng::with_seed(3);
    let known = words(&mut random, 20);
    // On a busy machine, any of these calls may time out as well.
    let comes_to_reuse = || (0..1000).any(|_| team.read(1, &known) > 0);
    assert!(comes_to_reuse());
    while !team.anchors.flush() {}

    let gate = GATE.write();
    team.share(&words(&mut random, 20));
    assert!(!team.anchors.flush());
    assert_eq!(team.error(1, &known, Method::Anchors), 0.0);
    drop(gate);
    assert!(comes_to_reuse());
}
