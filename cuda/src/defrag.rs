//! The launcher of `kernels/defrag.cu`.

use kvkeep_engine::kernels::{Layout, MAX_MOVES, Move, MovePlan, Plane};

use crate::catalogue::{DEFRAG, DEFRAG_OCTETS, Launcher, THREADS};
use crate::driver::Result;
use crate::staging::{SLOT_BYTES, Slot};
use crate::tables::{ALIGNMENT, KernelPlane, MAX_PLANES, Tables};

/// How many moves a block makes at once, and how much of each row.
const STEP_MOVES: usize = 128;
const STRIP_BYTES: usize = 256;
/// The same for octets of moves.
const STEP_OCTETS: usize = 32;
const STRIP_ELEMENTS: usize = 32;

// Any two neighbouring bundles have more than one step's moves.
const _: () = assert!(
    Tables::room::<Move>(MAX_MOVES)
        + Tables::room::<u32>(2 * MAX_MOVES / STEP_MOVES + 2)
        + Tables::room::<KernelPlane>(MAX_PLANES)
        <= SLOT_BYTES
);

/// What one launch does in some planes.
enum Work<'a> {
    Chains(&'a MovePlan),
    Octets(&'a [Move]),
}

/// # Safety
///
/// That of [`kvkeep_engine::kernels::Kernels::defrag`], on the launcher's GPU.
pub(crate) unsafe fn run(launcher: &Launcher, planes: &[Plane], plan: &MovePlan) -> Result<()> {
    let (with_quads, others): (Vec<_>, Vec<_>) = planes.iter().partition(|plane| has_quads(plane));
    let (octets, rest) =
        if with_quads.is_empty() { Default::default() } else { plan.split_off_octets() };
    let all = [
        (&with_quads, Work::Octets(&octets)),
        (&with_quads, Work::Chains(&rest)),
        (&others, Work::Chains(plan)),
    ];
    let mut launches = Vec::new();
    for (planes, work) in all.iter().filter(|(_, work)| !work.moves().is_empty()) {
        launches.extend(planes.chunks(MAX_PLANES).map(|planes| (planes, work)));
    }
    // SAFETY: the caller's guarantees are passed on, and no two launches write the same bytes.
    let start = |&(planes, work): &(_, &Work), slot: &mut Slot| unsafe {
        work.launch(launcher, planes, slot)
    };
    launcher.staging.pipeline(&launcher.current, &launches, start, |_, _| {})
}

/// Whether each element of eight cells from a multiple of 8 on makes an aligned quad.
fn has_quads(plane: &Plane) -> bool {
    matches!(plane.layout, Layout::Transposed { element_bytes: 2, stream_cells, stream_bytes }
        if (plane.address | stream_bytes | (2 * stream_cells)).is_multiple_of(ALIGNMENT))
}

impl Work<'_> {
    fn moves(&self) -> &[Move] {
        match self {
            Self::Chains(plan) => plan.moves(),
            Self::Octets(moves) => moves,
        }
    }

    /// # Safety
    ///
    /// That of [`run`], and the slot is left alone until its stream is idle.
    unsafe fn launch(&self, launcher: &Launcher, planes: &[&Plane], slot: &mut Slot) -> Result<()> {
        let Launcher { current, catalogue, .. } = launcher;
        let Slot { stream, host, device } = slot;
        let widest = planes.iter().fold(1, |most, plane| plane.row_bytes.max(most));
        let mut tables = Tables::new(host, device.address(), 0);
        let (kernel, steps, strips, of_steps) = match self {
            Self::Chains(plan) => {
                let starts = plan.bundle_starts(STEP_MOVES);
                (DEFRAG, starts.len() - 1, widest.div_ceil(STRIP_BYTES), tables.push(&starts))
            }
            Self::Octets(moves) => {
                let strips = widest.div_ceil(2 * STRIP_ELEMENTS);
                (DEFRAG_OCTETS, moves.len().div_ceil(STEP_OCTETS), strips, moves.len() as u64)
            }
        };
        let described = tables.push(&Vec::from_iter(planes.iter().map(|it| KernelPlane::of(it))));
        // The kernel's `Defrag` or `Octets`.
        let argument = [described, tables.push(self.moves()), of_steps, strips as u64];
        let end = tables.end();
        let grid = ((steps * strips) as u32, planes.len() as u32);
        // SAFETY: the tables fit the slot. The caller answers for the rest.
        unsafe {
            stream.upload(current, device.address(), &host[..end])?;
            stream.launch(current, catalogue.function(kernel), grid, THREADS, argument)
        }
    }
}
