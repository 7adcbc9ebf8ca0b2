// Turns a tile of a transposed plane in shared memory, a band of its columns at a time, so that a
// warp touches neighbouring addresses both in the cache and in the page.

#pragma once

#include "tile.cuh"

constexpr uint32_t BAND_BYTES = 256;

// One more word in each row puts the elements of a column in different banks.
struct alignas(4) Band {
    uint8_t rows[PAGE_ROWS][BAND_BYTES + 4];

    template <typename Word>
    __device__ Word& word(uint32_t row, uint32_t byte) {
        return reinterpret_cast<Word&>(rows[row][byte]);
    }
};

// Calls `work` with a word of the widest type in which a plane's cells can be read element by
// element. That is the element, or a part of one that is misaligned.
template <typename Work>
__device__ void with_element_word(const Plane& plane, Work work) {
    const uint64_t addresses = uintptr_t(plane.cache) | plane.stream_bytes | plane.element_bytes | plane.row_bytes;
    if (addresses % 4 == 0) work(uint32_t{});
    else if (addresses % 2 == 0) work(uint16_t{});
    else work(uint8_t{});
}

// The cache's side of a band: these bytes of each row. A thread stays with one cell.
template <bool fills, typename Word>
__device__ void move_band(const Tile& tile, Band& band, uint32_t first, uint32_t bytes) {
    constexpr uint32_t DEPTH = 8, STEP = THREADS / PAGE_ROWS * sizeof(Word);
    const uint32_t row = threadIdx.x % PAGE_ROWS;
    if (row >= tile.rows) return;
    const uint32_t own = threadIdx.x / PAGE_ROWS * sizeof(Word);
    uint8_t* in_cache = tile.plane.byte_of(tile.cell(row), first + own);
    const uint64_t stride = uint64_t(STEP) * (tile.plane.element_bytes ? tile.plane.stream_cells : 1);

    for (uint32_t at = own; at < bytes; at += DEPTH * STEP) {
        Word held[DEPTH];
#pragma unroll
        for (uint32_t turn = 0; turn < DEPTH; turn++, in_cache += stride) {
            if (at + turn * STEP >= bytes) continue;
            if (fills) held[turn] = load<Word>(in_cache);
            else store(in_cache, band.word<Word>(row, at + turn * STEP));
        }
#pragma unroll
        for (uint32_t turn = 0; fills && turn < DEPTH; turn++) {
            if (at + turn * STEP < bytes) band.word<Word>(row, at + turn * STEP) = held[turn];
        }
    }
}

// Lets `use(first, bytes)` have each band of the tile's cells. The whole block must call this.
template <typename Use>
__device__ void read_bands(const Tile& tile, Band& band, Use use) {
    for (uint32_t first = 0; first < tile.plane.row_bytes; first += BAND_BYTES) {
        const uint32_t bytes = min(BAND_BYTES, tile.plane.row_bytes - first);
        with_element_word(tile.plane, [&](auto word) { move_band<true, decltype(word)>(tile, band, first, bytes); });
        __syncthreads();  // The band is read.
        use(first, bytes);
        __syncthreads();  // The band is used.
    }
}

// Writes each band that `make(first, bytes)` makes to the tile's cells. The whole block must call this.
template <typename Make>
__device__ void write_bands(const Tile& tile, Band& band, Make make) {
    for (uint32_t first = 0; first < tile.plane.row_bytes; first += BAND_BYTES) {
        const uint32_t bytes = min(BAND_BYTES, tile.plane.row_bytes - first);
        make(first, bytes);
        __syncthreads();  // The band is made.
        with_element_word(tile.plane, [&](auto word) { move_band<false, decltype(word)>(tile, band, first, bytes); });
        __syncthreads();  // The band is written.
    }
}
