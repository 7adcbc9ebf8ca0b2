// Defragmentation: makes all moves of a plan, in all planes, in one launch.
//
// Blocks cannot wait for each other, so no two may touch the same bytes. Each takes a strip of the
// rows of one bundle, which is either a few whole chains or one long chain. It goes through the
// bundle in steps, and in each reads all sources before it writes any target.
//
// engine/src/kernels/scalar/defrag.rs is the reference, and cuda/src/defrag.rs makes the bundles.

#include "plane.cuh"

// The launcher has twins of these two numbers and two structs.
constexpr uint32_t STEP_MOVES = 64;
constexpr uint32_t STRIP_BYTES = 256;

struct alignas(8) Move {
    uint32_t from, to;
};

struct Defrag {
    const Plane* planes;
    const Move* moves;
    const uint32_t* bundle_starts;  // And the end of the last.
    uint64_t strips;                // Of the widest plane. Block x has bundle x / strips.
};

// `place(cell, byte)` says where a word lies. Neighbouring threads take neighbouring words of a
// row, or if the plane is transposed, the same word of neighbouring moves.
template <typename Word, bool is_transposed, typename Place>
__device__ void move_strip(const Move* moves, uint32_t count, uint32_t start, uint32_t end, Place place) {
    constexpr uint32_t DEPTH = sizeof(Word) == sizeof(Quad) ? STEP_MOVES * STRIP_BYTES / sizeof(Quad) / THREADS : 8;
    constexpr uint32_t WIDTH = DEPTH * THREADS / STEP_MOVES;
    const auto move_of = [](uint32_t turn) {
        return is_transposed ? threadIdx.x % STEP_MOVES : (turn * THREADS + threadIdx.x) / WIDTH;
    };
    const auto word_of = [](uint32_t turn) {
        return is_transposed ? (turn * THREADS + threadIdx.x) / STEP_MOVES : threadIdx.x % WIDTH;
    };

    for (; start < end; start += WIDTH * sizeof(Word)) {
        // The last move is read first and written last, as a cycle's first step overwrites its source.
        const uint32_t own_byte = start + threadIdx.x * sizeof(Word);
        const bool keeps_closing = threadIdx.x < WIDTH && own_byte < end;
        const Word closing = keeps_closing ? load<Word>(place(moves[count - 1].from, own_byte)) : Word{};

        for (uint32_t first = 0; first < count - 1; first += STEP_MOVES) {
            Word held[DEPTH];
            uint8_t* targets[DEPTH];
#pragma unroll
            for (uint32_t turn = 0; turn < DEPTH; turn++) {
                const uint32_t index = first + move_of(turn), byte = start + word_of(turn) * sizeof(Word);
                const bool is_busy = index < count - 1 && byte < end;
                const Move move = moves[min(index, count - 1)];
                targets[turn] = is_busy ? place(move.to, byte) : nullptr;
                held[turn] = is_busy ? load<Word>(place(move.from, byte)) : Word{};
            }
            __syncthreads();  // The sources are read.
#pragma unroll
            for (uint32_t turn = 0; turn < DEPTH; turn++) {
                if (targets[turn]) store(targets[turn], held[turn]);
            }
        }
        if (keeps_closing) store(place(moves[count - 1].to, own_byte), closing);
    }
}

template <bool is_transposed>
__device__ void move_bundle(const Defrag& defrag, const Plane& plane) {
    const uint32_t bundle = blockIdx.x / uint32_t(defrag.strips);
    const uint32_t start = blockIdx.x % uint32_t(defrag.strips) * STRIP_BYTES;
    const uint32_t first = defrag.bundle_starts[bundle], count = defrag.bundle_starts[bundle + 1] - first;
    const auto place = [&](uint32_t cell, uint32_t byte) {
        const uint32_t within = byte & (plane.element_bytes - 1);
        return is_transposed ? plane.column(cell) + uint64_t(byte - within) * plane.stream_cells + within : plane.row(cell) + byte;
    };
    const uint64_t addresses = uintptr_t(plane.cache) | (is_transposed ? plane.stream_bytes | plane.element_bytes : plane.row_bytes);
    with_widest_word(addresses, [&](auto word) {
        move_strip<decltype(word), is_transposed>(defrag.moves + first, count, start, min(start + STRIP_BYTES, plane.row_bytes), place);
    });
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) defrag(Defrag defrag) {
    const Plane plane = defrag.planes[blockIdx.y];
    if (plane.element_bytes) move_bundle<true>(defrag, plane);
    else move_bundle<false>(defrag, plane);
}
