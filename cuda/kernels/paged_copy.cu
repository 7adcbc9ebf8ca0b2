// Paged KV copy: moves rows between the cells of a KV cache and a staging buffer.
//
// One launch serves all planes of a chunk. Block (x, y) takes tile x of the rows of plane y.
// engine/src/kernels/scalar/paged_copy.rs is the reference, and cuda/src/paged_copy/ the launcher.

#include <stdint.h>

// The launcher has a twin of these two structs, and of TILE_ROWS and THREADS.
struct Plane {
    uint8_t* cache;
    uint8_t* staged;  // The chunk's rows, one after another.
    uint64_t stream_bytes;
    uint32_t stream_cells;
    uint32_t row_bytes;
    uint64_t element_bytes;  // 0 unless the plane is transposed.
};

struct Chunk {
    const Plane* planes;
    const uint32_t* cells;
    uint64_t rows;
};

constexpr uint32_t TILE_ROWS = 32;
constexpr uint32_t THREADS = 256;

constexpr uint32_t LANES = 32;
constexpr uint32_t WARPS = THREADS / LANES;
constexpr uint32_t TILE_COLUMNS = 128;
static_assert(TILE_ROWS == LANES, "a transposing warp has one lane for each row");

enum class Direction { Gather, Scatter };

// A block's share of a plane.
struct Tile {
    uint8_t* staged;
    const uint32_t* cells;
    uint32_t rows;
};

// A warp copies bytes whose two addresses are equally far from a multiple of sizeof(Word).
template <typename Word>
__device__ void copy_as(uint8_t* __restrict__ to, const uint8_t* __restrict__ from, uint32_t bytes) {
    const uint32_t lane = threadIdx.x % LANES;
    const uint32_t head = min(bytes, uint32_t(-uintptr_t(to) % sizeof(Word)));
    const uint32_t words = (bytes - head) / sizeof(Word);
    const uint32_t tail = head + words * sizeof(Word);

    if (lane < head) to[lane] = from[lane];
#pragma unroll 4
    for (uint32_t word = lane; word < words; word += LANES) {
        reinterpret_cast<Word*>(to + head)[word] = reinterpret_cast<const Word*>(from + head)[word];
    }
    if (tail + lane < bytes) to[tail + lane] = from[tail + lane];
}

// A warp copies a contiguous run with the widest access that both sides allow.
__device__ inline void copy_run(uint8_t* to, const uint8_t* from, uint32_t bytes) {
    const uintptr_t skew = uintptr_t(to) ^ uintptr_t(from);
    if (skew % 16 == 0) copy_as<uint4>(to, from, bytes);
    else if (skew % 8 == 0) copy_as<uint2>(to, from, bytes);
    else if (skew % 4 == 0) copy_as<uint32_t>(to, from, bytes);
    else if (skew % 2 == 0) copy_as<uint16_t>(to, from, bytes);
    else copy_as<uint8_t>(to, from, bytes);
}

// Each warp takes a few neighbouring rows, and joins those whose cells are consecutive.
template <Direction direction>
__device__ void copy_rows(const Plane& plane, const Tile& tile) {
    constexpr uint32_t WARP_ROWS = TILE_ROWS / WARPS;
    uint32_t row = threadIdx.x / LANES * WARP_ROWS;
    const uint32_t end = min(row + WARP_ROWS, tile.rows);

    while (row < end) {
        const uint32_t cell = tile.cells[row];
        uint32_t run = 1;
        while (row + run < end && tile.cells[row + run] == cell + run) run++;

        uint8_t* cache = plane.cache + uint64_t(cell) * plane.row_bytes;
        uint8_t* staged = tile.staged + row * plane.row_bytes;
        if (direction == Direction::Gather) copy_run(staged, cache, run * plane.row_bytes);
        else copy_run(cache, staged, run * plane.row_bytes);
        row += run;
    }
}

// Where a cell of a transposed plane has its first element.
__device__ inline uint8_t* first_element(const Plane& plane, uint32_t cell) {
    return plane.cache + cell / plane.stream_cells * plane.stream_bytes +
           cell % plane.stream_cells * plane.element_bytes;
}

template <bool outward, typename Outer, typename Inner>
__device__ void exchange(Outer& outer, Inner& inner) {
    if (outward) outer = inner;
    else inner = outer;
}

// Turns the tile in shared memory, so that a warp touches neighbouring addresses on both sides:
// its lanes are cells in the cache, and columns in the staging buffer.
template <Direction direction, typename Element>
__device__ void copy_transposed(const Plane& plane, const Tile& tile) {
    constexpr bool gather = direction == Direction::Gather;
    // One more word per row puts the elements of a column in different banks.
    __shared__ Element turned[TILE_ROWS][TILE_COLUMNS + 4 / sizeof(Element)];

    const uint32_t lane = threadIdx.x % LANES;
    const uint32_t warp = threadIdx.x / LANES;
    const uint32_t row_elements = plane.row_bytes / sizeof(Element);
    const bool has_cell = lane < tile.rows;
    Element* cache = reinterpret_cast<Element*>(first_element(plane, tile.cells[has_cell ? lane : 0]));
    Element* staged = reinterpret_cast<Element*>(tile.staged);

    for (uint32_t first = 0; first < row_elements; first += TILE_COLUMNS) {
        const uint32_t columns = min(TILE_COLUMNS, row_elements - first);
        const auto cache_side = [&] {
            for (uint32_t column = warp; has_cell && column < columns; column += WARPS) {
                const uint64_t element = uint64_t(first + column) * plane.stream_cells;
                exchange<!gather>(cache[element], turned[lane][column]);
            }
        };
        const auto staged_side = [&] {
            for (uint32_t row = warp; row < tile.rows; row += WARPS) {
                for (uint32_t column = lane; column < columns; column += LANES) {
                    exchange<gather>(staged[row * row_elements + first + column], turned[row][column]);
                }
            }
        };
        gather ? cache_side() : staged_side();
        __syncthreads();  // The tile is full.
        gather ? staged_side() : cache_side();
        __syncthreads();  // The tile is free.
    }
}

// ggml aligns its tensors, but the trait does not promise it, and a misaligned access would take
// the host's context down.
template <Direction direction>
__device__ void copy_transposed_bytewise(const Plane& plane, const Tile& tile) {
    const uint32_t size = plane.element_bytes;
    for (uint32_t row = 0; row < tile.rows; row++) {
        uint8_t* cache = first_element(plane, tile.cells[row]);
        for (uint32_t byte = threadIdx.x; byte < plane.row_bytes; byte += THREADS) {
            const uint64_t in_cache = uint64_t(byte / size) * size * plane.stream_cells + byte % size;
            exchange<direction == Direction::Scatter>(cache[in_cache], tile.staged[row * plane.row_bytes + byte]);
        }
    }
}

template <Direction direction>
__device__ void paged_copy(const Chunk& chunk) {
    const Plane plane = chunk.planes[blockIdx.y];
    const uint32_t first = blockIdx.x * TILE_ROWS;
    const Tile tile = {
        plane.staged + first * plane.row_bytes,
        chunk.cells + first,
        min(TILE_ROWS, uint32_t(chunk.rows - first)),
    };
    const uint64_t alignment = uintptr_t(plane.cache) | plane.stream_bytes;

    if (plane.element_bytes == 0) copy_rows<direction>(plane, tile);
    else if (plane.element_bytes == 2 && alignment % 2 == 0) copy_transposed<direction, uint16_t>(plane, tile);
    else if (plane.element_bytes == 4 && alignment % 4 == 0) copy_transposed<direction, uint32_t>(plane, tile);
    else copy_transposed_bytewise<direction>(plane, tile);
}

extern "C" __global__ void __launch_bounds__(THREADS) paged_gather(Chunk chunk) {
    paged_copy<Direction::Gather>(chunk);
}

extern "C" __global__ void __launch_bounds__(THREADS) paged_scatter(Chunk chunk) {
    paged_copy<Direction::Scatter>(chunk);
}
