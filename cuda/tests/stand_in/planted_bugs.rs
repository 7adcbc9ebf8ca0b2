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
    reading_a_band_before_it_is_full_is_caught: paged_copy, "paged_copy.cu",
        "__syncthreads();  // The band is full." => "", WRONG_BYTE;
    refilling_a_band_that_is_in_use_is_caught: paged_copy, "paged_copy.cu",
        "__syncthreads();  // The band is free." => "", WRONG_BYTE;
    a_barrier_that_some_threads_skip_is_caught: paged_copy, "paged_copy.cu",
        "__syncthreads();  // The band is free." => "if (threadIdx.x >= LANES) __syncthreads();",
        "only some threads";
    overrunning_shared_memory_is_caught: paged_copy, "paged_copy.cu",
        "at < bytes; at += LANES" => "at < bytes + 8; at += LANES", SANITIZER;
    a_square_that_is_turned_wrongly_is_caught: paged_copy, "paged_copy.cu",
        "0x7632" => "0x3276", WRONG_BYTE;
    a_misaligned_quad_is_caught: paged_copy, "plane.cuh",
        "addresses % 16 == 0" => "addresses % 8 == 0", TRAP;
    ignoring_the_gap_between_streams_is_caught: paged_copy, "plane.cuh",
        "cell / stream_cells * stream_bytes" => "cell / stream_cells * stream_cells * row_bytes",
        WRONG_BYTE;
    reading_past_the_last_row_is_caught: paged_copy, "tile.cuh",
        "min(row, rows - 1)" => "row", SANITIZER;

    a_scale_that_misses_a_value_is_caught: quantize, "quantize.cu",
        "largest = max(largest, magnitude(values[index]));"
        => "if (index) largest = max(largest, magnitude(values[index]));", WRONG_BYTE;
    rounding_just_under_a_tie_upwards_is_caught: quantize, "q8_0.cuh",
        "0.49999997f" => "0.5f", WRONG_BYTE;
    storing_quads_before_they_are_full_is_caught: quantize, "q8_0.cuh",
        "__syncwarp();  // The quads are full." => "", WRONG_BYTE;

    values_in_the_wrong_order_are_caught: dequantize, "dequantize.cu",
        "8 * index + value," => "8 * index + (value ^ 1),", WRONG_BYTE;
    overflowing_f16_is_caught: dequantize, "q8_0.cuh",
        "F16_MAX / 128" => "F16_MAX / 64", WRONG_BYTE;

    turning_the_wrong_way_is_caught: rope, "rope.cu",
        "{turn.cos, -turn.sin}" => "turn", WRONG_BYTE;
    a_fused_multiplication_is_caught: rope, "rope.cu",
        "__fadd_rn(__fmul_rn(own, turn.cos), " => "__fmaf_rn(own, turn.cos, ", WRONG_BYTE;
    reading_octets_before_they_are_there_is_caught: rope, "rope.cu",
        "__syncthreads();  // The octets are there." => "", WRONG_BYTE;
    shuffling_beyond_the_warp_is_caught: rope, "rope.cu",
        "distance < LANES" => "distance <= LANES", WRONG_BYTE;

    overwriting_a_source_before_it_is_read_is_caught: defrag, "defrag.cu",
        "__syncthreads();  // The sources are read." => "", WRONG_BYTE;
    closing_a_cycle_with_what_was_overwritten_is_caught: defrag, "defrag.cu",
        "own_byte), closing);" => "own_byte), load<Word>(place(moves[count - 1].from, own_byte)));",
        WRONG_BYTE;
}
