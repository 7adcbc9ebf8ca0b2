//! The instructions that steer the processor's cache.

use std::arch::asm;
use std::arch::x86_64::*;

use crate::kernels::span::LINE;

/// Half a register: the size and the alignment of the smallest streaming store in use.
pub(super) const HALF: usize = size_of::<__m128i>();

/// Asks for the lines from `start` on. Any address will do.
#[inline]
pub(super) fn prefetch(start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(LINE) {
        // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(start.wrapping_add(line * LINE).cast()) }
    }
}

/// `_mm_stream_si128` in the encoding of AVX. That function always has the one of SSE, and many of
/// Intel's processors stall where the two meet.
///
/// # Safety
///
/// The target is aligned and can be written, and a fence follows before anyone touches it.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) unsafe fn stream_half(to: *mut __m128i, bits: __m128i) {
    // SAFETY: the caller guarantees it.
    unsafe {
        asm!("vmovntdq [{}], {}", in(reg) to, in(xmm_reg) bits, options(nostack, preserves_flags));
    }
}
