//! The move of defragmentation in AVX2, which streams if its target is not in the cache anyway.

use std::ptr;

use super::memory::prefetch;
use super::paged_copy::stream;
use crate::kernels::lookahead::AHEAD_BYTES;
use crate::kernels::span::{Span, Stores};

/// A target that is this near its source has mostly just been read, as a source itself.
const NEAR_BYTES: usize = 512 << 10;

/// # Safety
///
/// That of [`crate::kernels::moves::Moves::slide`].
#[target_feature(enable = "avx2")]
pub(super) unsafe fn slide(span: Span, stores: Stores) {
    let Span { to, from, bytes, ahead } = span;
    let distance = to.addr().abs_diff(from.addr());
    if stores == Stores::Cached || distance < NEAR_BYTES.min(bytes) {
        prefetch(ahead, bytes.min(AHEAD_BYTES));
        // SAFETY: the caller's guarantees are passed on.
        return unsafe { ptr::copy(from, to, bytes) };
    }
    // SAFETY: a piece no longer than the distance does not overlap itself, and in this order its
    // target has been read.
    let copy = |piece| unsafe { stream(piece) };
    if distance >= bytes {
        copy(span);
    } else if to.addr() < from.addr() {
        span.chunks(distance, distance).for_each(copy);
    } else {
        span.chunks(distance, distance).rev().for_each(copy);
    }
}
