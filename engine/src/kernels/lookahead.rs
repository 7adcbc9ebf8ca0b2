//! Decides what to prefetch. A processor finds the rest of a run by itself, if late, but cannot
//! guess where the next one starts.

use super::span::Span;

/// How far ahead of its reads a loop asks for memory, which is about what one core has in flight.
pub(super) const AHEAD_BYTES: usize = 4096;

/// Prefetching beyond the end of a run this long wastes little.
const LONG_RUN_BYTES: usize = 8 * AHEAD_BYTES;

/// How many runs are announced at a time.
const BURST: usize = 32;

/// One of a series of spans, with what to prefetch in step with it.
#[inline]
pub(super) fn span(spans: &[Span], index: usize) -> Span {
    let span = spans[index];
    let ahead = if span.bytes >= LONG_RUN_BYTES {
        span.from.wrapping_add(AHEAD_BYTES)
    } else {
        spans.get(index + AHEAD_BYTES.div_ceil(span.bytes)).unwrap_or(&span).from
    };
    Span { ahead, ..span }
}

/// Calls `work` with each number below `runs`, and `announce` with it a while earlier.
///
/// Scattered runs each lie on another page, and even a prefetch waits for its address to be
/// translated. Those waits overlap only if the prefetches come in a burst.
#[inline]
pub(super) fn for_each(runs: usize, announce: impl Fn(usize), mut work: impl FnMut(usize)) {
    let burst = |first: usize| first..runs.min(first + BURST);
    burst(0).for_each(&announce);
    for first in (0..runs).step_by(BURST) {
        burst(first + BURST).for_each(&announce);
        burst(first).for_each(&mut work);
    }
}
