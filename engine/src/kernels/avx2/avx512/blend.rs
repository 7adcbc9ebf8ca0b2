//! Adds a weighted band of q8_0 to a sum.

use std::arch::x86_64::*;
use std::iter::zip;

use bytemuck::cast;

use super::{Wide, codes, scale};
use crate::kernels::avx2::groups::{groups, groups_mut};
use crate::kernels::avx2::memory::prefetch;
use crate::kernels::bands::Stream;
use crate::kernels::{Factors, Q8_VALUES, Q8Group};

/// # Safety
///
/// That of [`crate::kernels::bands::Bands::add`], for a term of q8_0.
#[target_feature(enable = "avx512f")]
pub(in crate::kernels::avx2) unsafe fn add(band: &mut [f32], term: Stream, factors: Factors) {
    let mut index = 0;
    let mut add_next = |sums: &mut [f32; Q8_VALUES], factors: Wide| {
        prefetch((term.ahead + index * size_of::<Q8Group>()) as *const u8, 1);
        // SAFETY: the group lies in the tile.
        let group = unsafe { &*(term.tile.address as *const Q8Group).add(index) };
        let mut wide: Wide = cast(*sums);
        for (part, codes) in codes(group).into_iter().enumerate() {
            let values = _mm512_mul_ps(codes, scale(group));
            wide[part] = _mm512_add_ps(wide[part], _mm512_mul_ps(values, factors[part]));
        }
        *sums = cast(wide);
        index += 1;
    };
    for (row, sums) in band.chunks_mut(term.values).map(groups_mut).enumerate() {
        match factors {
            Factors::ByRow(all) => {
                for sums in sums {
                    add_next(sums, [_mm512_set1_ps(all[row]); 2]);
                }
            }
            Factors::ByColumn(all) => {
                for (sums, &factors) in zip(sums, groups(all)) {
                    add_next(sums, cast(factors));
                }
            }
        }
    }
}
