//! Adds a weighted band to a sum. The band is widened in registers.

use std::arch::x86_64::*;
use std::iter::zip;

use bytemuck::cast;

use super::groups::{Group, PARTS, Wide, groups, groups_mut, read};
use crate::kernels::bands::Stream;
use crate::kernels::{Factors, Q8_VALUES};

/// # Safety
///
/// That of [`crate::kernels::bands::Bands::add`], for rows of whole groups of the type `G`.
#[target_feature(enable = "avx2,f16c")]
pub(super) unsafe fn add<G: Group>(band: &mut [f32], term: Stream, factors: Factors) {
    let mut index = 0;
    let mut add_next = |sums: &mut [f32; Q8_VALUES], factors: Wide| {
        // SAFETY: the group lies in the tile.
        let values = unsafe { read::<G>(term, index) };
        let mut wide: Wide = cast(*sums);
        for part in 0..PARTS {
            wide[part] = _mm256_add_ps(wide[part], _mm256_mul_ps(values[part], factors[part]));
        }
        *sums = cast(wide);
        index += 1;
    };
    for (row, sums) in band.chunks_mut(term.values).map(groups_mut).enumerate() {
        match factors {
            Factors::ByRow(all) => {
                let factors = [_mm256_set1_ps(all[row]); PARTS];
                for sums in sums {
                    add_next(sums, factors);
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
