//! Defragmentation in runs of consecutive cells, on top of a processor's [`Moves`].

use crate::kernels::lookahead::{self, AHEAD_BYTES};
use crate::kernels::moves::{self, Moves};
use crate::kernels::schedule::{self, Spot, Step};
use crate::kernels::scratch::ScratchMatrix;
use crate::kernels::span::{LINE, Span, Stores};
use crate::kernels::{Cell, Layout, MovePlan, Plane, threads};

/// How much of a plane is set aside at a time to open cycles, unless one row is more.
const STASH_BYTES: usize = 128 << 10;

/// # Safety
///
/// That of [`crate::kernels::Kernels::defrag`], on host memory.
pub(in crate::kernels) unsafe fn defrag(processor: impl Moves, planes: &[Plane], plan: &MovePlan) {
    let largest_piece = planes.iter().map(|plane| plane.pieces().0).max().unwrap_or(1);
    let stash_cells = (STASH_BYTES / largest_piece).max(1);
    let streams = stream_sizes(planes);
    let starts_stream = |cell: Cell| streams.iter().any(|&size| cell.index().is_multiple_of(size));
    let steps = schedule::steps(plan, stash_cells, starts_stream);

    let bytes = plan.moves().len() * planes.iter().map(|plane| plane.row_bytes).sum::<usize>();
    let stores = Stores::for_call(bytes);
    threads::for_each(planes.len(), bytes, |index| {
        let plane = &planes[index];
        let mut stash = ScratchMatrix::new(1, stash_cells * plane.pieces().0);
        let mover = Mover { processor, plane, stash: stash.matrix().start, stores };
        // SAFETY: the caller vouches for the plane, which has one thread, and the steps were made
        // for its streams and for this stash.
        unsafe {
            match plane.layout {
                Layout::Rows => mover.move_rows(&steps),
                Layout::Transposed { .. } => mover.move_elements(&steps),
            }
        }
        processor.fence();
    });
}

/// The distinct numbers of cells in a transposed plane's stream.
fn stream_sizes(planes: &[Plane]) -> Vec<usize> {
    let size = |plane: &Plane| match plane.layout {
        Layout::Rows => None,
        Layout::Transposed { stream_cells, .. } => Some(stream_cells),
    };
    let mut sizes: Vec<_> = planes.iter().filter_map(size).collect();
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

/// Takes steps in one plane. Its unsafe methods ask what [`defrag`] asks, and the fence that the
/// stores need. No step may cross into another stream, and the stash must hold one piece of each
/// cell that a step puts there.
struct Mover<'a, M> {
    processor: M,
    plane: &'a Plane,
    stash: *mut u8,
    stores: Stores,
}

impl<M: Moves> Mover<'_, M> {
    unsafe fn move_rows(&self, steps: &[Step]) {
        let spans: Vec<_> = steps.iter().map(|step| self.span(step)).collect();
        let announce = |index: usize| {
            self.processor.prefetch(spans[index].from, 1);
            self.processor.prefetch(spans[index].to, 1);
        };
        lookahead::for_each(spans.len(), announce, |index| {
            // SAFETY: the caller vouches for the step.
            unsafe { self.slide(lookahead::span(&spans, index)) }
        });
    }

    /// Takes all steps for the first element of each row, then for the second, and so on. Most are a
    /// few lines long and fill their ends only in part, which streaming stores are slow at.
    unsafe fn move_elements(&self, steps: &[Step]) {
        let (size, stride) = self.plane.pieces();
        let spans: Vec<_> = steps.iter().map(|step| self.span(step)).collect();
        let bytes: usize = spans.iter().map(|span| span.bytes).sum();
        let lead = AHEAD_BYTES.div_ceil(bytes.max(1));
        let at = |first: *const u8, element: usize| {
            if first == self.stash { first } else { first.wrapping_add(element * stride) }
        };
        for element in 0..self.plane.row_bytes / size {
            for &Span { to, from, bytes, .. } in &spans {
                let ahead = at(from, element + lead);
                let later = at(to, element + lead);
                let to = at(to, element).cast_mut();
                let from = at(from, element);
                // SAFETY: the caller vouches for the step, and each row has this element.
                unsafe {
                    if bytes < AHEAD_BYTES {
                        self.processor.prefetch_all(later, bytes);
                        self.processor.prefetch_all(ahead, bytes);
                        moves::copy(to, from, bytes);
                    } else {
                        self.slide(Span { to, from, bytes, ahead });
                    }
                }
            }
        }
    }

    /// What a step does to the first piece of its cells.
    fn span(&self, step: &Step) -> Span {
        let address = |spot: Spot| match spot {
            Spot::Cells(cell) => (self.plane.address + self.plane.cell_offset(cell)) as *mut u8,
            Spot::Stash => self.stash,
        };
        Span::new(address(step.to), address(step.from), step.cells * self.plane.pieces().0)
    }

    #[inline]
    unsafe fn slide(&self, span: Span) {
        // Only the stash is read after it was written, so nothing else needs a fence meanwhile.
        let stores = if span.to == self.stash { Stores::Cached } else { self.stores };
        // SAFETY: the caller vouches for the span.
        unsafe {
            if span.bytes < LINE {
                moves::copy(span.to, span.from, span.bytes);
            } else {
                self.processor.slide(span, stores);
            }
        }
    }
}
