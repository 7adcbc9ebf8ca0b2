//! The move of defragmentation in AVX2, which streams if its target is not in the cache anyway.

use std::ptr;

use super::paged_copy::stream;
use crate::kernels::span::{AHEAD_BYTES, Span, Stores};

/// A target that is this near its source has mostly just been read, as a source itself.
const NEAR_BYTES: usize = 512 << 10;

/// # Safety
///
/// That of [`crate::kernels::moves::Moves::slide`].
#[target_feature(enable = "avx2")]
pub(super) unsafe fn slide(to: *mut u8, from: *const u8, bytes: usize, stores: Stores) {
    let distance = to.addr().abs_diff(from.addr());
    if stores == Stores::Cached || distance < NEAR_BYTES.min(bytes) {
        // SAFETY: the caller's guarantees are passed on.
        return unsafe { ptr::copy(from, to, bytes) };
    }
    let pieces = bytes.div_ceil(distance);
    for index in 0..pieces {
        let start = distance * if from > to { index } else { pieces - 1 - index };
        let (to, from) = (to.wrapping_add(start), from.wrapping_add(start));
        let (bytes, ahead) = (distance.min(bytes - start), from.wrapping_add(AHEAD_BYTES));
        // SAFETY: a piece no longer than the distance does not overlap itself, and its target has
        // been read by now.
        unsafe { stream(Span { to, from, bytes, ahead }) };
    }
}
