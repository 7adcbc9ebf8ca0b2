//! A cache whose back end only counts its calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use kvkeep_engine::kernels::{
    Blend, Cell, Comparison, Element, KernelError, Kernels, Layout, MovePlan, Pairing, Part, Place,
    Plane, Rope, TakeSums, Values,
};
use kvkeep_engine::{KvCache, PlaneGroup};

pub const CELLS: u32 = 100;
/// The size of a row of [`keys`].
pub const ROW_BYTES: usize = 256;

type Outcome = Result<(), KernelError>;

#[derive(Default)]
struct Spy(AtomicUsize);

impl Spy {
    fn count(&self) -> Outcome {
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }
}

impl Kernels for Spy {
    fn name(&self) -> &'static str {
        "spy"
    }

    unsafe fn gather(&self, _: &[Plane], _: &[Part]) -> Result<Values, KernelError> {
        self.count().map(|()| Values::Finite)
    }

    unsafe fn scatter(&self, _: &[Plane], _: &[Part], _: i32) -> Outcome {
        self.count()
    }

    unsafe fn rope(&self, _: &[Plane], _: &[Cell], _: i32) -> Outcome {
        self.count()
    }

    unsafe fn defrag(&self, _: &[Plane], _: &MovePlan) -> Outcome {
        self.count()
    }

    unsafe fn distance(&self, _: &[Comparison], _: TakeSums) -> Outcome {
        self.count()
    }

    unsafe fn blend(&self, _: &[Blend]) -> Outcome {
        self.count()
    }
}

/// A good RoPE for [`keys`].
pub fn rope() -> Rope {
    let pairing = Pairing::NeoX;
    let frequencies = vec![0.5; 32];
    Rope { head: 64, offset: 0, pairing, frequencies, hadamard: None }
}

/// A good second plane: two heads of f16.
pub fn keys() -> Plane {
    let plane = Plane::opaque(1 << 20, CELLS as usize, ROW_BYTES, ROW_BYTES, Layout::Rows);
    Plane { element: Element::F16, rope: Some(Arc::new(rope())), ..plane }
}

/// Two groups of one plane each. The first is good, and would be written first.
pub struct Watched {
    cache: KvCache,
    spy: Arc<Spy>,
}

impl Watched {
    pub fn new(second: Plane) -> Self {
        Self::at([Some(Place::Heap); 2], second).unwrap()
    }

    pub fn at(places: [Option<Place>; 2], second: Plane) -> Result<Self, KernelError> {
        let spy = Arc::new(Spy::default());
        let planes = [Plane { address: 1 << 16, offset: 0, ..keys() }, second];
        let group =
            |(plane, place)| PlaneGroup { kernels: spy.clone(), planes: vec![plane], place };
        // SAFETY: the back end touches no memory.
        let cache = unsafe { KvCache::new(planes.into_iter().zip(places).map(group).collect()) }?;
        Ok(Self { cache, spy })
    }

    pub fn payload(&self, rows: usize) -> Vec<u8> {
        vec![0; rows * self.cache.token_bytes()]
    }

    #[track_caller]
    pub fn refuses(&self, reason: &str, call: impl FnOnce(&KvCache) -> Outcome) {
        let error = call(&self.cache).expect_err(reason).0;
        assert!(error.contains(reason), "{error:?} does not say {reason:?}");
        assert_eq!(self.spy.0.load(Ordering::Relaxed), 0, "a back end was called");
    }

    #[track_caller]
    pub fn accepts(&self, call: impl FnOnce(&KvCache) -> Outcome) {
        call(&self.cache).unwrap();
        assert_eq!(self.spy.0.swap(0, Ordering::Relaxed), 2, "each group is called once");
    }
}
