//! A KV cache whose payloads hold q8_0, and the conversions of payloads that go with it.

use super::KvCache;
use crate::config::StoreType;
use crate::kernels::{Codec, Plane, Q8_VALUES, Scalar};

impl KvCache {
    /// The same cells, with payloads of another type. q8_0 takes the planes that are floats in
    /// whole groups, and leaves the others native.
    ///
    /// It is the same memory, so what `new` asks holds for calls to it too.
    pub fn stored_as(&self, store_type: StoreType) -> Self {
        let mut groups = self.alias().groups;
        let mut planes = Vec::from_iter(groups.iter_mut().flat_map(|group| &mut group.planes));
        planes.sort_by_key(|plane| plane.offset);
        let mut token_bytes = 0;
        for plane in planes {
            let fits = plane.element.is_float() && plane.values().is_multiple_of(Q8_VALUES);
            let quantizes = store_type == StoreType::Q8_0 && fits;
            plane.codec = if quantizes { Codec::Q8_0 } else { Codec::Native };
            plane.offset = token_bytes;
            token_bytes += plane.stored_bytes();
        }
        Self { groups, token_bytes, cells: self.cells, origins: Vec::new() }
    }

    /// How many of its planes are quantized on their way to a payload.
    pub fn quantized_planes(&self) -> usize {
        self.planes().filter(|plane| plane.codec == Codec::Q8_0).count()
    }

    /// Whether rows come back from a payload changed.
    pub fn is_lossy(&self) -> bool {
        self.quantized_planes() > 0
    }

    /// Turns one of its payloads into one of `other`, which has the same cells, as the reference
    /// back end would.
    pub fn convert(&self, payload: &[u8], other: &Self, converted: &mut [u8]) {
        self.map_rows(payload, other, converted, |row, from, to| {
            Scalar::convert(row, from.stored_element(), to.stored_element())
        });
    }

    /// Turns a native payload into one of ours, where its rows may have come from one of ours.
    ///
    /// Quantizing those again may add a second error to the first. This finds the q8_0 that gives
    /// them back exactly instead, and quantizes only what has none. It is far slower than a gather.
    pub fn recover(&self, native: &[u8], recovered: &mut [u8]) {
        let recover = |row: &[u8], _: &Plane, to: &Plane| Scalar::recover(row, to.element);
        self.stored_as(StoreType::Native).map_rows(native, self, recovered, recover);
    }

    /// Copies a payload to one of `other`, with `change` for the rows whose codecs differ.
    fn map_rows(
        &self,
        payload: &[u8],
        other: &Self,
        mapped: &mut [u8],
        change: impl Fn(&[u8], &Plane, &Plane) -> Vec<u8>,
    ) {
        let rows = payload.len().checked_div(self.token_bytes).unwrap_or(0);
        for (from, to) in self.planes().zip(other.planes()) {
            let from_bytes = from.stored_bytes();
            let to_bytes = to.stored_bytes();
            for row in 0..rows {
                let source = self.shape(rows).row_offset(row, from.offset, from_bytes);
                let target = other.shape(rows).row_offset(row, to.offset, to_bytes);
                let source = &payload[source..][..from_bytes];
                let target = &mut mapped[target..][..to_bytes];
                if from.codec == to.codec {
                    target.copy_from_slice(source);
                } else {
                    target.copy_from_slice(&change(source, from, to));
                }
            }
        }
    }
}
