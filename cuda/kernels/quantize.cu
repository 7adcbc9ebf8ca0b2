// Gathers rows of floats and quantizes them to q8_0, in one pass.
//
// engine/src/kernels/scalar/quantize.rs is the reference.

#include "band.cuh"
#include "finite.cuh"
#include "q8_0.cuh"
#include "square.cuh"

constexpr uint32_t QUANTIZE_DEPTH = 4;

template <typename Float>
__device__ void quantize_octets(const Tile& tile) {
    sweep<QUANTIZE_DEPTH * 2 / Float::BYTES>(
        tile.rows, tile.plane.values / 8, [&](Spot spot) { return Float::read_octet(tile.in_cache(spot.row), spot.column); },
        [&](Spot spot, const typename Float::Raw& raw) {
            Q8_0::write_octet(tile.in_page(spot.row), spot.column, Float::template decode<Q8_0>(raw), spot.is_idle);
        });
}

template <typename Float>
__device__ void quantize_bands(const Tile& tile, Band& band) {
    constexpr uint32_t OCTET_BYTES = sizeof(typename Float::Raw);
    const auto read = [&](Spot spot) {
        uint32_t words[OCTET_BYTES / 4];
#pragma unroll
        for (uint32_t word = 0; word < OCTET_BYTES / 4; word++) {
            words[word] = band.word<uint32_t>(spot.row, spot.column * OCTET_BYTES + 4 * word);
        }
        typename Float::Raw raw;
        memcpy(&raw, words, OCTET_BYTES);
        return raw;
    };
    read_bands(tile, band, [&](uint32_t first, uint32_t bytes) {
        sweep<1>(tile.rows, bytes / OCTET_BYTES, read, [&](Spot spot, const typename Float::Raw& raw) {
            const uint32_t index = first / OCTET_BYTES + spot.column;
            Q8_0::write_octet(tile.in_page(spot.row), index, Float::template decode<Q8_0>(raw), spot.is_idle);
        });
    });
}

// The groups that a block makes of each row at once: each thread turns one square.
constexpr uint32_t STRIP_GROUPS = THREADS / (PAGE_ROWS / 8) / GROUP_OCTETS;

// Four neighbouring lanes have a group of each of eight cells. A strip of the rows is put together in
// shared memory, and leaves it in quads.
template <typename Float>
__device__ void quantize_squares(const Tile& tile, Quad* strip) {
    constexpr uint32_t ROW_QUADS = STRIP_GROUPS * GROUP_BYTES / sizeof(Quad);
    // Each square's rows start in other banks.
    const auto in_strip = [&](uint32_t row) { return strip + row * ROW_QUADS + row / 8; };
    const uint32_t octet = threadIdx.x / LANES * GROUP_OCTETS + threadIdx.x % GROUP_OCTETS;
    const uint32_t eighth = threadIdx.x % LANES / GROUP_OCTETS;

    for (uint32_t first = 0; first < tile.plane.values / GROUP_VALUES; first += STRIP_GROUPS) {
        const Spot spot = {first * GROUP_OCTETS + octet, min(eighth, tile.rows / 8 - 1)};
        Square square;
#pragma unroll
        for (uint32_t line = 0; line < 8; line++) square.lines[line] = load<Quad>(line_in_cache(tile, spot, line));
        __syncthreads();  // The strip is free.
#pragma unroll
        for (uint32_t line = 0; line < 8; line++) {
            const Q8_0::Raw raw = Q8_0::encode(Float::template decode<Q8_0>(square.column(line)));
            Q8_0::put(reinterpret_cast<uint8_t*>(in_strip(8 * eighth + line)), octet, raw);
        }
        __syncthreads();  // The strip is full.
        for (uint32_t quad = threadIdx.x; quad < tile.rows * ROW_QUADS; quad += THREADS) {
            const uint32_t row = quad / ROW_QUADS, column = quad % ROW_QUADS;
            store(tile.in_page(row) + first * GROUP_BYTES + column * sizeof(Quad), in_strip(row)[column]);
        }
    }
}

// For planes that have octets.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) quantize(Batch batch) {
    const Tile tile(batch);
    with_float_type(tile.plane.element, [&](auto type) { quantize_octets<decltype(type)>(tile); });
    scan(batch);
}

// For transposed and misaligned planes, which take more registers.
extern "C" __global__ void __launch_bounds__(THREADS, FEWER_BLOCKS) quantize_in_bands(Batch batch) {
    __shared__ union {
        Band band;
        Quad strip[PAGE_ROWS * STRIP_GROUPS * GROUP_BYTES / sizeof(Quad) + PAGE_ROWS / 8];
    } shared;
    const Tile tile(batch);
    const bool has_strips = has_squares(tile) && (uintptr_t(tile.stored) | tile.plane.stored_bytes) % sizeof(Quad) == 0;
    with_float_type(tile.plane.element, [&](auto type) {
        using Float = decltype(type);
        if constexpr (Float::BYTES == 2) {
            if (has_strips) return quantize_squares<Float>(tile, shared.strip);
        }
        quantize_bands<Float>(tile, shared.band);
    });
    scan(batch);
}
