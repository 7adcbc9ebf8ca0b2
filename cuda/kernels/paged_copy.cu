// Paged KV copy: moves rows between pages and the cells of a KV cache.
//
// engine/src/kernels/scalar/paged_copy.rs is the reference.

#include "tile.cuh"

enum class Direction { Gather, Scatter };

constexpr uint32_t COPY_DEPTH = 4;

// Copies a table of words. The two functions say where a piece lies on either side.
template <Direction direction, typename Word, uint32_t DEPTH, typename InCache, typename InPage>
__device__ void copy_table(uint32_t rows, uint32_t columns, InCache in_cache, InPage in_page) {
    constexpr bool gather = direction == Direction::Gather;
    sweep<DEPTH>(
        rows, columns, [&](Spot spot) { return load<Word>(gather ? in_cache(spot) : in_page(spot)); },
        [&](Spot spot, Word word) {
            if (!spot.is_idle) store(gather ? in_page(spot) : in_cache(spot), word);
        });
}

template <Direction direction>
__device__ void copy_rows(const Tile& tile) {
    // Consecutive cells are one long row, which may be better aligned than each of them.
    const uint32_t rows = tile.page.cells ? tile.rows : 1;
    const uint32_t bytes = tile.rows / rows * tile.plane.row_bytes;
    with_widest_word(uintptr_t(tile.in_cache(0)) | uintptr_t(tile.stored) | bytes, [&](auto word) {
        copy_table<direction, decltype(word), COPY_DEPTH>(
            rows, bytes / sizeof(word), [&](Spot spot) { return tile.in_cache(spot.row) + spot.column * sizeof(word); },
            [&](Spot spot) { return tile.in_page(spot.row) + spot.column * sizeof(word); });
    });
}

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

// Whether the tile is made of squares whose lines are aligned quads on both sides.
__device__ inline bool has_squares(const Tile& tile) {
    const Plane& plane = tile.plane;
    const uint32_t first = tile.page.first_cell;
    const uint64_t addresses = uintptr_t(plane.column(first)) | plane.element_stride() | uintptr_t(tile.stored) | plane.row_bytes;
    return plane.element_bytes == 2 && addresses % 16 == 0 && tile.rows % 8 == 0 && !tile.page.cells &&
           first % plane.stream_cells + tile.rows <= plane.stream_cells;
}

// Each thread turns squares in its registers. Neighbours take neighbouring cells.
template <Direction direction>
__device__ void copy_squares(const Tile& tile) {
    constexpr bool gather = direction == Direction::Gather;
    uint8_t* const first = tile.plane.column(tile.page.first_cell);
    const auto in_cache = [&](Spot spot, uint32_t line) {
        return first + (8 * spot.row + line) * tile.plane.element_stride() + spot.column * sizeof(Quad);
    };
    const auto in_page = [&](Spot spot, uint32_t line) {
        return tile.in_page(8 * spot.column + line) + spot.row * sizeof(Quad);
    };
    const auto read = [&](Spot spot) {
        Square square;
#pragma unroll
        for (uint32_t line = 0; line < 8; line++) {
            square.lines[line] = load<Quad>(gather ? in_cache(spot, line) : in_page(spot, line));
        }
        return square;
    };
    sweep<1>(tile.plane.row_bytes / sizeof(Quad), tile.rows / 8, read, [&](Spot spot, const Square& square) {
        if (spot.is_idle) return;
#pragma unroll
        for (uint32_t line = 0; line < 8; line++) {
            store(gather ? in_page(spot, line) : in_cache(spot, line), square.column(line));
        }
    });
}

// How much of each row is turned at a time.
constexpr uint32_t BAND_BYTES = 256;

// Any other transposed tile is turned in shared memory, so that a warp touches neighbouring
// addresses on both sides. A word is an element, or a part of one that is misaligned.
template <Direction direction, typename Word>
__device__ void copy_bands(const Tile& tile, uint8_t (&band)[PAGE_ROWS][BAND_BYTES + 4]) {
    const Plane& plane = tile.plane;
    const auto move = [](bool outward, uint8_t* outside, uint8_t& inside) {
        if (outward) store(outside, reinterpret_cast<Word&>(inside));
        else reinterpret_cast<Word&>(inside) = load<Word>(outside);
    };
    const uint32_t own_row = threadIdx.x % PAGE_ROWS;
    uint8_t* const own_cell = plane.column(tile.cell(min(own_row, tile.rows - 1)));

    for (uint32_t first = 0; first < plane.row_bytes; first += BAND_BYTES) {
        const uint32_t bytes = min(BAND_BYTES, plane.row_bytes - first);
        const auto cache_side = [&] {
            if (own_row >= tile.rows) return;
#pragma unroll 8
            for (uint32_t at = threadIdx.x / PAGE_ROWS * sizeof(Word); at < bytes; at += THREADS / PAGE_ROWS * sizeof(Word)) {
                const uint32_t within = at & (plane.element_bytes - 1);
                uint8_t* const element = own_cell + uint64_t(first + at - within) * plane.stream_cells;
                move(direction == Direction::Scatter, element + within, band[own_row][at]);
            }
        };
        const auto page_side = [&] {
            for (uint32_t at = threadIdx.x % LANES * sizeof(Word); at < bytes; at += LANES * sizeof(Word)) {
#pragma unroll 8
                for (uint32_t row = threadIdx.x / LANES; row < tile.rows; row += THREADS / LANES) {
                    move(direction == Direction::Gather, tile.in_page(row) + first + at, band[row][at]);
                }
            }
        };
        direction == Direction::Gather ? cache_side() : page_side();
        __syncthreads();  // The band is full.
        direction == Direction::Gather ? page_side() : cache_side();
        __syncthreads();  // The band is free.
    }
}

template <Direction direction>
__device__ void copy_transposed(const Tile& tile) {
    // One more word in each row puts the elements of a column in different banks.
    alignas(4) __shared__ uint8_t band[PAGE_ROWS][BAND_BYTES + 4];
    const Plane& plane = tile.plane;
    const uint64_t addresses = uintptr_t(plane.cache) | plane.stream_bytes | plane.element_bytes | uintptr_t(tile.stored);

    if (has_squares(tile)) copy_squares<direction>(tile);
    else if (addresses % 4 == 0) copy_bands<direction, uint32_t>(tile, band);
    else if (addresses % 2 == 0) copy_bands<direction, uint16_t>(tile, band);
    else copy_bands<direction, uint8_t>(tile, band);
}

extern "C" __global__ void __launch_bounds__(THREADS) paged_gather(Batch batch) {
    copy_rows<Direction::Gather>(Tile(batch));
}

extern "C" __global__ void __launch_bounds__(THREADS) paged_scatter(Batch batch) {
    copy_rows<Direction::Scatter>(Tile(batch));
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) paged_gather_transposed(Batch batch) {
    copy_transposed<Direction::Gather>(Tile(batch));
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) paged_scatter_transposed(Batch batch) {
    copy_transposed<Direction::Scatter>(Tile(batch));
}
