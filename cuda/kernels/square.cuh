// The piece of a transposed plane that a thread can turn in its registers.

#pragma once

#include "tile.cuh"

// Eight rows of eight 16-bit elements.
struct Square {
    Quad lines[8];

    __device__ Quad column(uint32_t index) const {
        Quad column;
#pragma unroll
        for (uint32_t word = 0; word < 4; word++) {
            const uint32_t upper = lines[2 * word].words[index / 2], lower = lines[2 * word + 1].words[index / 2];
            column.words[word] = __byte_perm(upper, lower, index % 2 ? 0x7632 : 0x5410);
        }
        return column;
    }
};

// Whether the tile is made of squares whose lines are aligned quads in the cache.
__device__ inline bool has_squares(const Tile& tile) {
    const Plane& plane = tile.plane;
    const uint32_t first = tile.page.first_cell;
    const uint64_t addresses = uintptr_t(plane.column(first)) | plane.element_stride() | plane.row_bytes;
    return plane.element_bytes == 2 && addresses % 16 == 0 && tile.rows % 8 == 0 && !tile.page.cells &&
           first % plane.stream_cells + tile.rows <= plane.stream_cells;
}

// Where a line of a square lies in the cache. A spot's row counts elements, and its column cells.
__device__ inline uint8_t* line_in_cache(const Tile& tile, Spot spot, uint32_t line) {
    const Plane& plane = tile.plane;
    return plane.column(tile.page.first_cell) + (8 * spot.row + line) * plane.element_stride() + spot.column * sizeof(Quad);
}
