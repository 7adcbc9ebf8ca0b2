// Dequantizes rows of q8_0 and scatters them, in one pass.
//
// engine/src/kernels/scalar/dequantize.rs is the reference.

#include "q8_0.cuh"
#include "tile.cuh"

constexpr uint32_t DEQUANTIZE_DEPTH = 4;

template <typename Float>
__device__ void dequantize_octets(const Tile& tile) {
    sweep<DEQUANTIZE_DEPTH>(
        tile.rows, tile.plane.values / 8, [&](Spot spot) { return Q8_0::read_octet(tile.in_page(spot.row), spot.column); },
        [&](Spot spot, const Q8_0::Raw& raw) {
            Float::write_octet(tile.in_cache(spot.row), spot.column, Q8_0::decode<Float>(raw), spot.is_idle);
        });
}

// For transposed and misaligned planes. A thread stays with one cell, and its neighbours take the
// neighbouring cells.
template <typename Float>
__device__ void dequantize_values(const Tile& tile) {
    const uint32_t row = threadIdx.x % PAGE_ROWS;
    if (row >= tile.rows) return;
    uint8_t* const first = tile.plane.byte_of(tile.cell(row), 0);
    const uint64_t stride = tile.plane.element_bytes ? tile.plane.element_stride() : Float::BYTES;

    for (uint32_t index = threadIdx.x / PAGE_ROWS; index < tile.plane.values / 8; index += THREADS / PAGE_ROWS) {
        const Octet octet = Q8_0::decode<Float>(Q8_0::read_octet(tile.in_page(row), index));
#pragma unroll
        for (uint32_t value = 0; value < 8; value++) Float::write(first + (8 * index + value) * stride, octet.values[value]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) dequantize(Batch batch) {
    const Tile tile(batch);
    with_float_type(tile.plane.element, [&](auto type) {
        if (has_octets(tile.plane)) dequantize_octets<decltype(type)>(tile);
        else dequantize_values<decltype(type)>(tile);
    });
}
