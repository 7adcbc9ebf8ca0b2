// How the kernels that move rows between pages and cells share out their work.
//
// One launch serves all pages and planes: block (x, y) takes page x of plane y, which is its tile.

#pragma once

#include "plane.cuh"

constexpr uint32_t PAGE_ROWS = 64;

// Some rows of one page. cuda/src/tables.rs has the twins of this and of Batch.
struct Page {
    uint8_t* start;         // Null if rows are changed in their cells.
    const uint32_t* cells;  // Null if they are consecutive.
    uint32_t first_cell;
    uint32_t page_rows, first_row, rows;
};

struct Batch {
    const Plane* planes;
    const Page* pages;
    uint8_t* is_suspect;  // A gather sets it if it meets a value that may not be finite.
};

struct Tile {
    Plane plane;
    Page page;
    uint8_t* stored;  // Its rows in the page, one after another.
    uint32_t rows;

    __device__ explicit Tile(const Batch& batch) : plane(batch.planes[blockIdx.y]), page(batch.pages[blockIdx.x]) {
        stored = page.start + page.page_rows * plane.offset + page.first_row * plane.stored_bytes;
        rows = page.rows;
    }

    __device__ uint32_t cell(uint32_t row) const { return page.cells ? page.cells[row] : page.first_cell + row; }
    __device__ uint8_t* in_cache(uint32_t row) const { return plane.row(cell(row)); }
    __device__ uint8_t* in_page(uint32_t row) const { return stored + row * plane.stored_bytes; }
    __device__ uint8_t* source(uint32_t row) const { return page.start ? in_page(row) : in_cache(row); }
};

// One thread's piece of a table. A thread beyond the table's end gets an idle piece of the last
// row, which it may read, so that it can stay in step with its warp.
struct Spot {
    uint32_t row, column;
    bool is_idle;
};

// Visits a table in row order, with `threads` of the block. To keep memory busy, each thread reads
// DEPTH pieces before it uses any. All threads call `write` equally often.
template <uint32_t DEPTH, typename Read, typename Write>
__device__ void sweep(uint32_t rows, uint32_t columns, Read read, Write write, uint32_t threads = THREADS) {
    const uint32_t row_step = threads / columns, column_step = threads % columns;
    uint32_t row = threadIdx.x / columns, column = threadIdx.x % columns;

    for (uint32_t done = 0; done < rows * columns; done += DEPTH * threads) {
        Spot spots[DEPTH];
        decltype(read(Spot{})) held[DEPTH];
#pragma unroll
        for (uint32_t turn = 0; turn < DEPTH; turn++) {
            spots[turn] = {min(row, rows - 1), column, row >= rows || threadIdx.x >= threads};
            held[turn] = read(spots[turn]);
            row += row_step;
            column += column_step;
            if (column >= columns) column -= columns, row++;
        }
#pragma unroll
        for (uint32_t turn = 0; turn < DEPTH; turn++) {
            if (done + turn * threads < rows * columns) write(spots[turn], held[turn]);
        }
    }
}
