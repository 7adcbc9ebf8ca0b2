//! Each of these bugs, planted in the CUDA source, makes its family's suite fail.

use crate::child::Child;
use crate::run_family;

const WRONG_BYTE: &str = "wrong byte";
const TRAP: &str = "AddressSanitizer: ILL";
const SANITIZER: &str = "AddressSanitizer";

fn assert_caught(family: &str, file: &str, (right, wrong): (&str, &str), symptom: &str) {
    let plant = |name: &str, source: String| {
        if name != file {
            return source;
        }
        assert_eq!(source.matches(right).count(), 1, "{right:?} must occur once in {file}");
        source.replace(right, wrong)
    };
    Child::new().sanitized(family, plant).run(|| run_family(family)).assert_failed_with(symptom);
}

macro_rules! planted {
    ($($name:ident: $family:ident, $file:literal, $right:literal => $wrong:literal, $symptom:expr;)*) => {$(
        #[test]
        fn $name() {
            assert_caught(stringify!($family), $file, ($right, $wrong), $symptom);
        }
    )*};
}

planted! {
    using_a_band_before_it_is_read_is_caught: paged_copy, "band.cuh",
        "__syncthreads();  // The band is read." => "", WRONG_BYTE;
    refilling_a_band_that_is_being_written_is_caught: paged_copy, "band.cuh",
        "__syncthreads();  // The band is written." => "", WRONG_BYTE;
    a_barrier_that_some_threads_skip_is_caught: paged_copy, "band.cuh",
        "__syncthreads();  // The band is used." => "if (threadIdx.x >= LANES) __syncthreads();",
        "only some threads";
    overrunning_shared_memory_is_caught: paged_copy, "band.cuh",
        "rows[PAGE_ROWS]" => "rows[PAGE_ROWS - 1]", SANITIZER;
    a_square_that_is_transposed_wrongly_is_caught: paged_copy, "square.cuh",
        "0x7632" => "0x3276", WRONG_BYTE;
    a_misaligned_quad_is_caught: paged_copy, "plane.cuh",
        "addresses % 16 == 0" => "addresses % 8 == 0", TRAP;
    ignoring_the_gap_between_streams_is_caught: paged_copy, "plane.cuh",
        "cell / stream_cells * stream_bytes" => "cell / stream_cells * stream_cells * row_bytes",
        WRONG_BYTE;
    reading_past_the_last_row_is_caught: paged_copy, "tile.cuh",
        "min(row, rows - 1)" => "row", SANITIZER;

    quantizing_a_band_to_the_wrong_place_is_caught: quantize, "quantize.cu",
        "first / OCTET_BYTES" => "first / sizeof(Octet)", WRONG_BYTE;
    storing_a_strip_before_it_is_full_is_caught: quantize, "quantize.cu",
        "__syncthreads();  // The strip is full." => "", WRONG_BYTE;
    rounding_just_under_a_tie_upwards_is_caught: quantize, "q8_0.cuh",
        "0.49999997f" => "0.5f", WRONG_BYTE;
    storing_quads_before_they_are_full_is_caught: quantize, "q8_0.cuh",
        "__syncwarp();  // The quads are full." => "", WRONG_BYTE;

    values_in_the_wrong_order_are_caught: dequantize, "dequantize.cu",
        "8 * index + value" => "8 * index + (value ^ 1)", WRONG_BYTE;
    overflowing_f16_is_caught: dequantize, "q8_0.cuh",
        "F16_MAX / 128" => "F16_MAX / 64", WRONG_BYTE;

    rotating_the_wrong_way_is_caught: rope, "rope.cu",
        "{rotation.cos, -rotation.sin}" => "rotation", WRONG_BYTE;
    a_fused_multiplication_is_caught: rope, "rope.cu",
        "__fadd_rn(__fmul_rn(own, rotation.cos), " => "__fmaf_rn(own, rotation.cos, ", WRONG_BYTE;
    reading_octets_before_they_are_there_is_caught: rope, "rope.cu",
        "__syncthreads();  // The octets are there." => "", WRONG_BYTE;
    rotating_a_group_with_the_wrong_partner_is_caught: rope, "rope_groups.cuh",
        "threadIdx.x - apart" => "threadIdx.x + apart", WRONG_BYTE;
    shuffling_beyond_the_warp_is_caught: rope, "rope.cu",
        "distance < LANES" => "distance <= LANES", WRONG_BYTE;

    overwriting_a_source_before_it_is_read_is_caught: defrag, "defrag.cu",
        "__syncthreads();  // The rows are read." => "", WRONG_BYTE;
    overwriting_a_transposed_source_before_it_is_read_is_caught: defrag, "defrag.cu",
        "__syncthreads();  // The elements are read." => "", WRONG_BYTE;
    an_octet_from_the_wrong_place_in_its_quads_is_caught: defrag, "defrag.cu",
        "skipped & 2" => "skipped & 1", WRONG_BYTE;
    closing_a_cycle_with_what_was_overwritten_is_caught: defrag, "defrag.cu",
        ", closing);" => ", last ? load<Word>(plane.byte_of(strip.moves[last].from, byte)) : closing);",
        WRONG_BYTE;

    summing_a_row_in_another_order_is_caught: distance, "distance.cu",
        "two(0), two(2)), __fadd_rn(two(1)" => "two(0), two(1)), __fadd_rn(two(2)", WRONG_BYTE;
    reading_beyond_a_rows_end_is_caught: distance, "octets.cuh",
        "if (8 * octet + value < values) found" => "found", WRONG_BYTE;

    a_fused_weight_is_caught: blend, "blend.cu",
        "__fadd_rn(__fmul_rn(added.values[index], factors.values[index]), "
        => "__fmaf_rn(added.values[index], factors.values[index], ", WRONG_BYTE;
    a_term_with_the_weight_of_another_is_caught: blend, "blend.cu",
        "(held[turn]), terms[turn]" => "(held[turn]), terms[0]", WRONG_BYTE;
}
