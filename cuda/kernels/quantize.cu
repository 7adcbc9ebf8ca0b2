// Gathers rows of floats and quantizes them to q8_0, in one pass.
//
// engine/src/kernels/scalar/quantize.rs is the reference.

#include "q8_0.cuh"
#include "tile.cuh"

constexpr uint32_t QUANTIZE_DEPTH = 4;

template <typename Float>
__device__ void quantize_octets(const Tile& tile) {
    sweep<QUANTIZE_DEPTH * 2 / Float::BYTES>(
        tile.rows, tile.plane.values / 8, [&](Spot spot) { return Float::read_octet(tile.in_cache(spot.row), spot.column); },
        [&](Spot spot, const typename Float::Raw& raw) {
            Q8_0::write_octet(tile.in_page(spot.row), spot.column, Float::template decode<Q8_0>(raw), spot.is_idle);
        });
}

// For transposed and misaligned planes. A thread takes whole groups, and its neighbours take the
// same groups of the neighbouring cells.
template <typename Float>
__device__ void quantize_groups(const Tile& tile) {
    const uint32_t row = threadIdx.x % PAGE_ROWS;
    if (row >= tile.rows) return;
    const CellValues<Float> cell(tile.plane, tile.cell(row));

    for (uint32_t group = threadIdx.x / PAGE_ROWS; group < tile.plane.values / GROUP_VALUES; group += THREADS / PAGE_ROWS) {
        float values[GROUP_VALUES];
        uint32_t largest = 0;
#pragma unroll
        for (uint32_t index = 0; index < GROUP_VALUES; index++) {
            values[index] = cell.read(group * GROUP_VALUES + index);
            largest = max(largest, magnitude(values[index]));
        }
        const Quantizer quantizer(largest);
        uint8_t* const to = tile.in_page(row) + group * GROUP_BYTES;
        store(to, quantizer.scale);
#pragma unroll
        for (uint32_t index = 0; index < GROUP_VALUES; index += 2) {
            store(to + 2 + index, quantizer.codes(values[index], values[index + 1]));
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize(Batch batch) {
    const Tile tile(batch);
    with_float_type(tile.plane.element, [&](auto type) {
        if (has_octets(tile.plane)) quantize_octets<decltype(type)>(tile);
        else quantize_groups<decltype(type)>(tile);
    });
}
