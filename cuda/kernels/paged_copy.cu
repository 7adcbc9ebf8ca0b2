// Paged KV copy: moves rows between pages and the cells of a KV cache.
//
// engine/src/kernels/scalar/paged_copy.rs is the reference.

#include "band.cuh"
#include "finite.cuh"
#include "square.cuh"

enum class Direction { Gather, Scatter };

constexpr uint32_t COPY_DEPTH = 8;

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

// Each thread turns squares in its registers. Neighbours take neighbouring cells.
template <Direction direction>
__device__ void copy_squares(const Tile& tile) {
    constexpr bool gather = direction == Direction::Gather;
    const auto in_page = [&](Spot spot, uint32_t line) {
        return tile.in_page(8 * spot.column + line) + spot.row * sizeof(Quad);
    };
    const auto read = [&](Spot spot) {
        Square square;
#pragma unroll
        for (uint32_t line = 0; line < 8; line++) {
            square.lines[line] = load<Quad>(gather ? line_in_cache(tile, spot, line) : in_page(spot, line));
        }
        return square;
    };
    sweep<1>(tile.plane.row_bytes / sizeof(Quad), tile.rows / 8, read, [&](Spot spot, const Square& square) {
        if (spot.is_idle) return;
#pragma unroll
        for (uint32_t line = 0; line < 8; line++) {
            store(gather ? in_page(spot, line) : line_in_cache(tile, spot, line), square.column(line));
        }
    });
}

// The page's side of a band.
template <Direction direction, typename Word>
__device__ void copy_band(const Tile& tile, Band& band, uint32_t first, uint32_t bytes) {
    constexpr bool gather = direction == Direction::Gather;
    const auto in_band = [&](Spot spot) -> Word& { return band.word<Word>(spot.row, spot.column * sizeof(Word)); };
    const auto in_page = [&](Spot spot) { return tile.in_page(spot.row) + first + spot.column * sizeof(Word); };
    sweep<gather ? 2 : 8>(
        tile.rows, bytes / sizeof(Word), [&](Spot spot) { return gather ? in_band(spot) : load<Word>(in_page(spot)); },
        [&](Spot spot, Word word) {
            if (spot.is_idle) return;
            if (gather) store(in_page(spot), word);
            else in_band(spot) = word;
        });
}

template <Direction direction>
__device__ void copy_transposed(const Tile& tile) {
    __shared__ Band band;
    const auto page_side = [&](uint32_t first, uint32_t bytes) {
        if ((uintptr_t(tile.stored) | tile.plane.row_bytes) % 4 == 0) copy_band<direction, uint32_t>(tile, band, first, bytes);
        else copy_band<direction, uint8_t>(tile, band, first, bytes);
    };
    if (has_squares(tile) && uintptr_t(tile.stored) % sizeof(Quad) == 0) copy_squares<direction>(tile);
    else if (direction == Direction::Gather) read_bands(tile, band, page_side);
    else write_bands(tile, band, page_side);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) paged_gather(Batch batch) {
    copy_rows<Direction::Gather>(Tile(batch));
    scan(batch);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) paged_scatter(Batch batch) {
    copy_rows<Direction::Scatter>(Tile(batch));
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) paged_gather_transposed(Batch batch) {
    copy_transposed<Direction::Gather>(Tile(batch));
    scan(batch);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) paged_scatter_transposed(Batch batch) {
    copy_transposed<Direction::Scatter>(Tile(batch));
}
