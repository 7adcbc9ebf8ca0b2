//! How far a segment is from its anchors.

use std::iter::zip;

use super::{Segment, Segments, Spot};
use crate::kernels::{Comparison, KernelError};

/// The distances between two segments. Pairs are indexed by [`super::Side`], and a side without
/// planes has distances of 0.
#[derive(Clone, Debug, PartialEq)]
pub struct Distances {
    /// For each token, the mean absolute difference over all layers, heads and dimensions.
    pub by_token: [Vec<f32>; 2],
    /// For each value of a token in each plane, in the order of a payload: the L2 distance over all
    /// tokens.
    pub by_element: Vec<f32>,
    /// The L2 distance over everything.
    pub whole: [f32; 2],
}

impl Segments {
    /// The distances of the content from each anchor, in one pass. An anchor may be longer than the
    /// content, and its first rows count.
    pub fn distances<'a>(
        &'a self,
        content: Segment,
        anchors: &[Segment],
    ) -> Result<Vec<Distances>, KernelError> {
        let content = self.leader(content)?;
        let anchors = anchors.iter().map(|&anchor| self.follower(anchor, &content));
        let anchors = anchors.collect::<Result<Vec<_>, _>>()?;
        let comparison = |spot: Spot| Comparison {
            rows: spot.rows.len(),
            values: spot.plane.elements.len(),
            content: content.tile(&spot),
            anchors: anchors.iter().map(|anchor| anchor.tile(&spot)).collect(),
        };
        let comparisons = Vec::from_iter(self.spots(content.shape).map(comparison));
        let zeros = Distances {
            by_token: [(); 2].map(|()| vec![0.0; content.shape.rows]),
            by_element: vec![0.0; self.elements()],
            whole: [0.0; 2],
        };
        let mut all = vec![zeros; anchors.len()];
        let of_each_anchor = |spot: Spot<'a>| {
            (0..anchors.len()).map(move |anchor| (anchor, spot.plane, spot.rows.clone()))
        };
        let mut order = self.spots(content.shape).flat_map(of_each_anchor);
        let mut take = |sums: &[f32]| {
            let Some((anchor, plane, rows)) = order.next() else { return };
            let (by_row, by_column) = sums.split_at(rows.len());
            add(&mut all[anchor].by_token[plane.role.side as usize][rows], by_row);
            add(&mut all[anchor].by_element[plane.elements.clone()], by_column);
        };
        // SAFETY: each tile lies in a segment that was just checked, and that nobody writes.
        unsafe { self.kernels(&content)?.distance(&comparisons, &mut take) }?;
        Ok(all.into_iter().map(|totals| self.finish(totals)).collect())
    }

    /// Turns sums of magnitudes into means, and sums of squares into their roots.
    fn finish(&self, Distances { mut by_token, mut by_element, .. }: Distances) -> Distances {
        let mut values = [0; 2];
        let mut squares = [0.0; 2];
        for plane in &self.planes {
            let side = plane.role.side as usize;
            let sums = &by_element[plane.elements.clone()];
            values[side] += sums.len();
            squares[side] += total(sums);
        }
        for (sums, values) in zip(&mut by_token, values) {
            for sum in sums.iter_mut() {
                *sum /= values.max(1) as f32;
            }
        }
        for sum in by_element.iter_mut() {
            *sum = sum.sqrt();
        }
        Distances { by_token, by_element, whole: squares.map(|sum| sum.sqrt() as f32) }
    }
}

/// In several lanes, so that no addition waits for the last.
fn total(sums: &[f32]) -> f64 {
    let mut lanes = [0.0; 16];
    let (whole, rest) = sums.as_chunks::<16>();
    for sums in whole {
        lanes = std::array::from_fn(|lane| lanes[lane] + f64::from(sums[lane]));
    }
    lanes.into_iter().chain(rest.iter().copied().map(f64::from)).sum()
}

fn add(totals: &mut [f32], sums: &[f32]) {
    for (total, sum) in zip(totals, sums) {
        *total += sum;
    }
}
