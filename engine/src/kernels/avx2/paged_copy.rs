//! The moves of paged KV copy in AVX2: streaming stores, and transposition in registers.

use std::arch::x86_64::*;
use std::{array, ptr};

use super::prefetch;
use crate::kernels::moves::{self, Extent, Matrix};
use crate::kernels::span::{LINE, Span};

/// Writes whole cache lines past the cache, which saves reading them first. The partial lines at
/// both ends get plain stores: streaming those is slow, and they may hold another thread's cells.
///
/// # Safety
///
/// That of [`moves::Moves::stream`].
#[target_feature(enable = "avx2")]
pub(super) unsafe fn stream(Span { to, from, bytes, ahead }: Span) {
    let head = (to.addr().wrapping_neg() % LINE).min(bytes);
    let tail = bytes - (bytes - head) % LINE;
    // SAFETY: all offsets are below `bytes`, and from `head` on `to` is aligned.
    unsafe {
        if head > 0 {
            ptr::copy_nonoverlapping(from, to, head);
        }
        for line in (head..tail).step_by(LINE) {
            prefetch(ahead.wrapping_add(line), LINE);
            let (to, from) = (to.add(line).cast::<__m256i>(), from.add(line).cast::<__m256i>());
            let halves = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
            _mm256_stream_si256(to, halves.0);
            _mm256_stream_si256(to.add(1), halves.1);
        }
        if tail < bytes {
            ptr::copy_nonoverlapping(from.add(tail), to.add(tail), bytes - tail);
        }
    }
}

/// Transposes elements of which `N` fill half a register.
///
/// # Safety
///
/// That of [`moves::Moves::transpose`].
#[target_feature(enable = "avx2")]
pub(super) unsafe fn transpose<const N: usize>(to: Matrix, from: Matrix, extent: Extent) {
    let size = 16 / N;
    let rows = extent.rows - extent.rows % (2 * N);
    let columns = extent.columns - extent.columns % N;
    let right = Extent { rows, columns: extent.columns - columns, ..extent };
    let bottom = Extent { rows: extent.rows - rows, ..extent };
    // SAFETY: the patches and the two edges divide the extent among them.
    unsafe {
        for row in (0..rows).step_by(2 * N) {
            for column in (0..columns).step_by(N) {
                transpose_patch::<N>(to.at(column, row * size), from.at(row, column * size));
            }
        }
        if right.columns > 0 {
            moves::transpose(to.at(columns, 0), from.at(0, columns * size), right);
        }
        if bottom.rows > 0 {
            moves::transpose(to.at(0, rows * size), from.at(rows, 0), bottom);
        }
    }
}

/// Turns `2 * N` rows of 16 bytes into `N` rows of 32. Each half of the registers holds a square,
/// and interleaving a square's upper rows with its lower ones `log2(N)` times transposes it.
///
/// # Safety
///
/// Both matrices have those rows.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn transpose_patch<const N: usize>(to: Matrix, from: Matrix) {
    // SAFETY: the caller guarantees these rows.
    let mut rows: [__m256i; N] = array::from_fn(|row| unsafe {
        _mm256_loadu2_m128i(from.at(row + N, 0).start.cast(), from.at(row, 0).start.cast())
    });
    for _ in 0..N.ilog2() {
        rows = array::from_fn(|row| {
            let (upper, lower) = (rows[row / 2], rows[row / 2 + N / 2]);
            match (N, row % 2) {
                (8, 0) => _mm256_unpacklo_epi16(upper, lower),
                (8, _) => _mm256_unpackhi_epi16(upper, lower),
                (_, 0) => _mm256_unpacklo_epi32(upper, lower),
                (_, _) => _mm256_unpackhi_epi32(upper, lower),
            }
        });
    }
    for (row, elements) in rows.into_iter().enumerate() {
        // SAFETY: the caller guarantees this row.
        unsafe { _mm256_storeu_si256(to.at(row, 0).start.cast(), elements) };
    }
}
