//! Each of these bugs, planted in the `.cu` source, makes the suite fail.

use crate::child::{Child, SOURCE};
use crate::device::OnGpu;
use crate::suite;

const WRONG_BYTE: &str = "wrong byte";
const TRAP: &str = "AddressSanitizer: ILL";

fn assert_caught(right: &str, wrong: &str, symptom: &str) {
    assert_eq!(SOURCE.matches(right).count(), 1, "{right:?} must occur once in the source");
    let child = Child::new().sanitized(&SOURCE.replace(right, wrong));
    let outcome = child.run(|| suite::run::<OnGpu<0>>(&*kvkeep_cuda::kernels(0).unwrap()));
    outcome.assert_failed_with(symptom);
}

#[test]
fn reading_a_tile_before_it_is_full_is_caught() {
    assert_caught("__syncthreads();  // The tile is full.", "", WRONG_BYTE);
}

#[test]
fn refilling_a_tile_that_is_in_use_is_caught() {
    assert_caught("__syncthreads();  // The tile is free.", "", WRONG_BYTE);
}

#[test]
fn a_barrier_that_some_threads_skip_is_caught() {
    let right = "__syncthreads();  // The tile is free.";
    assert_caught(right, "if (warp > 0) __syncthreads();", "only some threads");
}

#[test]
fn a_misaligned_vector_access_is_caught() {
    assert_caught("skew % 16 == 0", "skew % 8 == 0", TRAP);
}

#[test]
fn a_misaligned_element_is_caught() {
    assert_caught("alignment % 4 == 0", "alignment % 2 == 0", TRAP);
}

#[test]
fn overrunning_shared_memory_is_caught() {
    assert_caught("turned[TILE_ROWS]", "turned[TILE_ROWS - 1]", "AddressSanitizer");
}

#[test]
fn copying_one_byte_past_a_run_is_caught() {
    assert_caught("tail + lane < bytes", "tail + lane <= bytes", "use-after-poison");
}

#[test]
fn joining_cells_that_are_not_consecutive_is_caught() {
    assert_caught("== cell + run", ">= cell + run", WRONG_BYTE);
}

#[test]
fn ignoring_the_gap_between_streams_is_caught() {
    assert_caught("* plane.stream_bytes", "* plane.stream_cells * plane.row_bytes", WRONG_BYTE);
}
