//! Planes that make no cache.

use kvkeep_engine::KvCache;
use kvkeep_engine::kernels::{Codec, Element, Layout, Plane};

use crate::spy::{ROW_BYTES, Watched, keys};

#[track_caller]
fn assert_refused(plane: Plane, reason: &str) {
    let error = Watched::at([None; 2], plane).err().expect(reason).0;
    assert!(error.contains(reason), "{error:?} does not say {reason:?}");
}

fn transposed(element_bytes: usize, stream_cells: usize, stream_bytes: usize) -> Plane {
    let layout = Layout::Transposed { element_bytes, stream_cells, stream_bytes };
    Plane { layout, rope: None, ..keys() }
}

#[test]
fn a_cache_without_planes_is_refused() {
    // SAFETY: there is no memory.
    assert!(unsafe { KvCache::new(Vec::new()) }.err().unwrap().0.contains("no planes"));
}

#[test]
fn stored_rows_with_a_gap_or_an_overlap_are_refused() {
    for offset in [0, ROW_BYTES - 2, ROW_BYTES + 2, usize::MAX] {
        assert_refused(Plane { offset, ..keys() }, "is stored at");
    }
}

#[test]
fn a_row_that_is_empty_too_long_or_ends_within_a_value_is_refused() {
    for row_bytes in [0, (4 << 20) + 2, usize::MAX] {
        assert_refused(Plane { row_bytes, ..keys() }, "a row has");
    }
    for (element, row_bytes) in [(Element::Bf16, 7), (Element::F32, 6), (Element::Q8_0, 64)] {
        assert_refused(Plane { element, row_bytes, ..keys() }, "are not a row of");
    }
}

#[test]
fn only_whole_groups_of_floats_can_be_stored_as_q8_0() {
    for (element, row_bytes) in [(Element::Opaque, 64), (Element::Q8_0, 68), (Element::F16, 96)] {
        let plane = Plane { element, row_bytes, codec: Codec::Q8_0, ..keys() };
        assert_refused(plane, "cannot be stored as q8_0");
    }
}

#[test]
fn only_values_of_two_or_four_bytes_can_be_transposed() {
    let good = transposed(2, 50, 50 * ROW_BYTES);
    assert!(Watched::at([None; 2], good.clone()).is_ok());
    assert_refused(Plane { rope: keys().rope, ..good.clone() }, "keys cannot be transposed");
    assert_refused(Plane { element: Element::F32, ..good.clone() }, "cannot be transposed by");
    assert_refused(
        Plane { element: Element::Q8_0, row_bytes: 68, ..good },
        "cannot be transposed by",
    );
    for (element_bytes, row_bytes) in [(0, 64), (3, 63), (8, 64), (4, 66)] {
        let plane = transposed(element_bytes, 50, 50 * ROW_BYTES);
        let plane = Plane { element: Element::Opaque, row_bytes, ..plane };
        assert_refused(plane, "cannot be transposed by");
    }
}

#[test]
fn a_stream_that_does_not_hold_its_cells_is_refused() {
    for (cells, bytes) in [(0, 1 << 20), (50, 50 * ROW_BYTES - 1), (usize::MAX, usize::MAX)] {
        assert_refused(transposed(2, cells, bytes), "does not hold");
    }
}

#[test]
fn a_plane_whose_end_overflows_is_refused() {
    for cells in [1 << 32, usize::MAX] {
        assert_refused(Plane { cells, ..keys() }, "cells are too many");
    }
    let reason = "ends beyond the address space";
    assert_refused(Plane { address: usize::MAX - 99 * ROW_BYTES, ..keys() }, reason);
    assert_refused(transposed(2, 10, usize::MAX / 4), reason);
    assert_refused(transposed(2, 50, usize::MAX - 1), reason);
}
