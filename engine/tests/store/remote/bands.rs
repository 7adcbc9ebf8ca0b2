//! Large pages, which are scattered a band of planes at a time, before their checksum is known.

use kvkeep_engine::config::StoreType;
use kvkeep_engine::kernels::{self, Element, Layout, Place, Plane};
use kvkeep_engine::remote_tier::value::HEADER_BYTES;
use kvkeep_engine::{KvCache, PlaneGroup};
use kvkeep_tests::Valkey;

use super::{Host, NoGpu};
use crate::support::{block_file, cells, prefix, store};

const TOKENS: usize = 300;
/// They make three bands, of which the last takes in a small plane.
const ROW_BYTES: [usize; 7] = [4096, 4096, 9024, 64, 4096, 4096, 128];
const TOKEN_BYTES: usize = 25_600;

struct Memory {
    _values: Vec<u16>,
    cache: KvCache,
}

impl Memory {
    /// Finite floats, none of them zero. Every other plane is transposed.
    fn new(seed: u64, store_type: StoreType) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut planes = Vec::new();
        let count = TOKENS * TOKEN_BYTES / 2;
        let mut values = Vec::from_iter((0..count).map(|_| random.u16(0x3000..0x4000)));
        let start = values.as_mut_ptr() as usize;
        let mut offset = 0;
        for (index, row_bytes) in ROW_BYTES.into_iter().enumerate() {
            let stream_cells = TOKENS;
            let stream_bytes = TOKENS * row_bytes;
            let transposed = Layout::Transposed { element_bytes: 2, stream_cells, stream_bytes };
            let layout = [Layout::Rows, transposed][index % 2];
            let plane = Plane::opaque(start + offset * TOKENS, TOKENS, row_bytes, offset, layout);
            // The order of a payload is not that of the list.
            planes.insert(0, Plane { element: Element::F16, ..plane });
            offset += row_bytes;
        }
        let group = PlaneGroup { kernels: kernels::for_host(), planes, place: Some(Place::Heap) };
        // SAFETY: the values live as long as the cache, and only one call at a time uses them.
        let cache = unsafe { KvCache::new(vec![group]) }.unwrap().stored_as(store_type);
        Self { _values: values, cache }
    }

    fn rows(&self, positions: std::ops::Range<usize>) -> Vec<u8> {
        let mut rows = vec![0; positions.len() * TOKEN_BYTES];
        self.cache.stored_as(StoreType::Native).gather(&cells(positions), &mut rows).unwrap();
        rows
    }
}

#[test]
fn bands_give_the_rows_that_the_folder_gives_and_leave_nothing_of_a_damaged_page() {
    for store_type in [StoreType::Native, StoreType::Q8_0] {
        let valkey = Valkey::start("");
        let prompt = prefix(0..TOKENS as i32);
        let [computed, expected] = [1, 2].map(|seed| Memory::new(seed, store_type));
        let host = || {
            let Host { store, dir } = Host::on(&valkey.url());
            Host { store: store.for_cache(&computed.cache, &NoGpu), dir }
        };
        let writer = host();
        writer.save(&prompt, 0..TOKENS, &computed.cache, &mut Vec::new(), |rows, payload| {
            computed.cache.gather(&cells(rows), payload).is_ok()
        });
        assert!(writer.flush_remote());
        let plan = writer.look_up(&prompt, 0, &mut Default::default());
        assert_eq!(writer.restore(&plan, &prompt, &expected.cache, &cells(0..TOKENS)), TOKENS);

        let fetch = |from: usize, to: usize| {
            let reader = host();
            let memory = Memory::new(3, store_type);
            let prompt = prefix(0..to as i32);
            let plan = reader.find(&prompt, from);
            let cells = cells(from..to);
            let end = reader.restore(&plan, &prompt, &memory.cache, &cells);
            assert!(memory.rows(from..end) == expected.rows(from..end));
            (end, memory)
        };
        for (from, to) in [(0, TOKENS), (70, 290), (130, 131)] {
            assert_eq!(fetch(from, to).0, to);
        }
        let second_page = HEADER_BYTES + computed.cache.shape(64).bytes();
        valkey.ask::<()>(&format!("SETRANGE {} {second_page} ~~~~", valkey.keys("kv")[0]));
        let (end, memory) = fetch(0, TOKENS);
        assert!(end == 64 && memory.rows(64..128).iter().all(|byte| *byte == 0));
    }
}

#[test]
fn the_folders_bands_give_the_saved_rows_and_leave_nothing_of_a_damaged_page() {
    let dir = tempfile::tempdir().unwrap();
    let store = store(dir.path(), |_| {});
    let prompt = prefix(0..TOKENS as i32);
    let computed = Memory::new(1, StoreType::Native);
    store.save(&prompt, 0..TOKENS, &computed.cache, &mut Vec::new(), |rows, payload| {
        computed.cache.gather(&cells(rows), payload).is_ok()
    });
    let restore = |from: usize| {
        let memory = Memory::new(2, StoreType::Native);
        let plan = store.look_up(&prompt, from, &mut Default::default());
        let end = store.restore(&plan, &prompt, &memory.cache, &cells(from..TOKENS));
        assert!(memory.rows(from..end) == computed.rows(from..end));
        assert!(memory.rows(end..TOKENS).iter().all(|byte| *byte == 0));
        end
    };
    assert_eq!([0, 70].map(restore), [TOKENS; 2]);
    let file = block_file(dir.path(), &prompt, 0);
    let mut bytes = std::fs::read(&file).unwrap();
    bytes[TOKEN_BYTES * 70] ^= 1;
    std::fs::write(&file, bytes).unwrap();
    assert_eq!((restore(0), file.exists()), (64, false));
}
