//! The kernel trait for one GPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kvkeep_engine::kernels::{
    Blend, Cell, Comparison, KernelError, Kernels, MovePlan, Part, Plane, TakeSums, Values,
};

use crate::catalogue::{Catalogue, Launcher};
use crate::defrag;
use crate::driver::{Context, Result};
use crate::segments::{blend, distance};
use crate::staging::Staging;
use crate::tiles::{self, Operation};

/// Set by the first driver error on any GPU. Most are sticky, and after the others nobody knows
/// what a kernel has done.
static IS_OFF: AtomicBool = AtomicBool::new(false);

pub(crate) struct Cuda {
    context: Arc<Context>,
    catalogue: Catalogue,
    staging: Staging,
}

impl Cuda {
    /// Loads the kernels and allocates all that they will ever need.
    pub fn new(device: usize) -> Result<Self> {
        let context = Context::primary(device)?;
        let current = context.enter()?;
        let catalogue = Catalogue::load(&current)?;
        let staging = Staging::new(&current)?;
        Ok(Self { context: context.clone(), catalogue, staging })
    }

    fn launch<T>(&self, work: impl FnOnce(&Launcher) -> Result<T>) -> Result<T> {
        if self.is_off() {
            return Err(KernelError("the CUDA back end is off".into()));
        }
        let Self { context, catalogue, staging } = self;
        let outcome =
            context.enter().and_then(|current| work(&Launcher { current, catalogue, staging }));
        outcome.inspect_err(|error| {
            if !IS_OFF.swap(true, Ordering::Relaxed) {
                log::warn!("the CUDA back end is off, so prompts are computed: {error}");
            }
        })
    }
}

impl Kernels for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn is_off(&self) -> bool {
        IS_OFF.load(Ordering::Relaxed)
    }

    unsafe fn gather(&self, planes: &[Plane], parts: &[Part]) -> Result<Values> {
        // SAFETY: the caller's guarantees are passed on.
        self.launch(|launcher| unsafe { tiles::copy(launcher, Operation::Gather, planes, parts) })
    }

    unsafe fn scatter(&self, planes: &[Plane], parts: &[Part], shift: i32) -> Result<()> {
        let operation = Operation::Scatter { shift };
        // SAFETY: the caller's guarantees are passed on.
        self.launch(|launcher| unsafe { tiles::copy(launcher, operation, planes, parts) }).map(drop)
    }

    unsafe fn rope(&self, planes: &[Plane], cells: &[Cell], shift: i32) -> Result<()> {
        // SAFETY: the caller's guarantees are passed on.
        self.launch(|launcher| unsafe { tiles::rotate_in_place(launcher, planes, cells, shift) })
    }

    unsafe fn defrag(&self, planes: &[Plane], plan: &MovePlan) -> Result<()> {
        // SAFETY: the caller's guarantees are passed on.
        self.launch(|launcher| unsafe { defrag::run(launcher, planes, plan) })
    }

    unsafe fn distance(&self, comparisons: &[Comparison], take: TakeSums) -> Result<()> {
        // SAFETY: the caller's guarantees are passed on.
        self.launch(|launcher| unsafe { distance::run(launcher, comparisons, take) })
    }

    unsafe fn blend(&self, blends: &[Blend]) -> Result<()> {
        // SAFETY: the caller's guarantees are passed on.
        self.launch(|launcher| unsafe { blend::run(launcher, blends) })
    }
}
