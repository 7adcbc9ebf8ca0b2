// Defragmentation: makes all moves of a plan, in all planes, in one launch.
//
// Blocks cannot wait for each other, so no two may touch the same bytes. Each takes a strip of the
// rows of one bundle, which is either a few whole chains or one long chain. It goes through the
// bundle in steps, and in each reads all sources before it writes any target.
//
// engine/src/kernels/scalar/defrag.rs is the reference, and cuda/src/defrag.rs makes the bundles.

#include "plane.cuh"

// The launcher has twins of these two numbers and two structs.
constexpr uint32_t STEP_MOVES = 128;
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

// Some bytes of each row, and the moves to make in them.
struct Strip {
    const Move* moves;
    uint32_t count, start, end;
};

// A step in which neighbouring threads take neighbouring words of a row. It suits any plane.
template <typename WordType>
struct AlongRows {
    using Word = WordType;
    static constexpr uint32_t DEPTH = 8, WIDTH = DEPTH * THREADS / STEP_MOVES;

    __device__ static void step(const Plane& plane, const Strip& strip) {
        const uint32_t byte = strip.start + threadIdx.x % WIDTH * sizeof(Word);
        // No element is as wide as a quad.
        const auto place = [&](uint32_t cell) { return sizeof(Word) == sizeof(Quad) ? plane.row(cell) + byte : plane.byte_of(cell, byte); };
        Word held[DEPTH];
        uint8_t* targets[DEPTH];
#pragma unroll
        for (uint32_t turn = 0; turn < DEPTH; turn++) {
            const uint32_t index = (turn * THREADS + threadIdx.x) / WIDTH;
            const bool is_busy = index < strip.count && byte < strip.end;
            const Move move = strip.moves[min(index, strip.count - 1)];
            targets[turn] = is_busy ? place(move.to) : nullptr;
            held[turn] = is_busy ? load<Word>(place(move.from)) : Word{};
        }
        __syncthreads();  // The rows are read.
#pragma unroll
        for (uint32_t turn = 0; turn < DEPTH; turn++) {
            if (targets[turn]) store(targets[turn], held[turn]);
        }
    }
};

// A step in which neighbouring threads take neighbouring moves, as suits a transposed plane. A word
// is an element.
template <typename WordType>
struct AcrossCells {
    using Word = WordType;
    static constexpr uint32_t DEPTH = 32, WIDTH = DEPTH * THREADS / STEP_MOVES;

    __device__ static void step(const Plane& plane, const Strip& strip) {
        const uint32_t index = threadIdx.x % STEP_MOVES;
        const uint32_t byte = strip.start + threadIdx.x / STEP_MOVES * DEPTH * sizeof(Word);
        const uint32_t words = index < strip.count && byte < strip.end ? (strip.end - byte) / sizeof(Word) : 0;
        const Move move = strip.moves[min(index, strip.count - 1)];
        const uint8_t* from = plane.byte_of(move.from, byte);
        uint8_t* to = plane.byte_of(move.to, byte);

        Word held[DEPTH];
#pragma unroll
        for (uint32_t turn = 0; turn < DEPTH; turn++, from += plane.element_stride()) {
            held[turn] = turn < words ? load<Word>(from) : Word{};
        }
        __syncthreads();  // The elements are read.
#pragma unroll
        for (uint32_t turn = 0; turn < DEPTH; turn++, to += plane.element_stride()) {
            if (turn < words) store(to, held[turn]);
        }
    }
};

template <typename Way>
__device__ void move_strip(const Plane& plane, const Strip& strip) {
    using Word = typename Way::Word;
    const uint32_t last = strip.count - 1;

    for (uint32_t start = strip.start; start < strip.end; start += Way::WIDTH * sizeof(Word)) {
        // The last move is read first and written last, as a cycle's first step overwrites its source.
        const uint32_t byte = start + threadIdx.x * sizeof(Word);
        const bool keeps_closing = threadIdx.x < Way::WIDTH && byte < strip.end;
        const Word closing = keeps_closing ? load<Word>(plane.byte_of(strip.moves[last].from, byte)) : Word{};
        for (uint32_t first = 0; first < last; first += STEP_MOVES) {
            Way::step(plane, {strip.moves + first, last - first, start, strip.end});
        }
        if (keeps_closing) store(plane.byte_of(strip.moves[last].to, byte), closing);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) defrag(Defrag defrag) {
    const Plane plane = defrag.planes[blockIdx.y];
    const uint32_t bundle = blockIdx.x / uint32_t(defrag.strips), start = blockIdx.x % uint32_t(defrag.strips) * STRIP_BYTES;
    const uint32_t first = defrag.bundle_starts[bundle], count = defrag.bundle_starts[bundle + 1] - first;
    const Strip strip = {defrag.moves + first, count, start, min(start + STRIP_BYTES, plane.row_bytes)};
    const uint64_t addresses = uintptr_t(plane.cache) | plane.stream_bytes | plane.element_bytes | plane.row_bytes;

    if (plane.element_bytes == 2 && addresses % 2 == 0) move_strip<AcrossCells<uint16_t>>(plane, strip);
    else if (plane.element_bytes == 4 && addresses % 4 == 0) move_strip<AcrossCells<uint32_t>>(plane, strip);
    else with_widest_word(addresses, [&](auto word) { move_strip<AlongRows<decltype(word)>>(plane, strip); });
}

// The launcher has twins of this number and this struct.
constexpr uint32_t STRIP_ELEMENTS = 32;

struct Octets {
    const Plane* planes;
    const Move* moves;  // The first of each eight. Its target is a multiple of 8.
    uint64_t count;
    uint64_t strips;  // Of the widest plane.
};

// Eight elements of 16 bits, from the one at `skipped` in a pair of quads on.
__device__ inline Quad straddling(const Quad& low, const Quad& high, uint32_t skipped) {
    uint32_t words[8];
#pragma unroll
    for (uint32_t word = 0; word < 8; word++) words[word] = word < 4 ? low.words[word % 4] : high.words[word % 4];
#pragma unroll
    for (uint32_t word = 0; word < 6; word++) words[word] = skipped & 4 ? words[word + 2] : words[word];
#pragma unroll
    for (uint32_t word = 0; word < 5; word++) words[word] = skipped & 2 ? words[word + 1] : words[word];
    Quad quad;
#pragma unroll
    for (uint32_t word = 0; word < 4; word++) quad.words[word] = __byte_perm(words[word], words[word + 1], skipped & 1 ? 0x5432 : 0x3210);
    return quad;
}

// Small loads cannot keep memory busy. So in transposed planes of 16-bit elements, eight neighbouring
// moves that wait for no other go as quads. A lane takes those, and a warp some of their elements.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) defrag_octets(Octets octets) {
    constexpr uint32_t DEPTH = STRIP_ELEMENTS * LANES / THREADS;
    const Plane plane = octets.planes[blockIdx.y];
    const uint32_t index = blockIdx.x / uint32_t(octets.strips) * LANES + threadIdx.x % LANES;
    const uint32_t first = blockIdx.x % uint32_t(octets.strips) * STRIP_ELEMENTS + threadIdx.x / LANES * DEPTH;
    const uint32_t elements = plane.row_bytes / 2;
    if (index >= octets.count || first >= elements) return;

    const Move move = octets.moves[index];
    const uint8_t *const low = plane.column(move.from / 8 * 8), *const high = plane.column((move.from + 7) / 8 * 8);
    uint8_t* const to = plane.column(move.to);
    Quad held[DEPTH][2];
#pragma unroll
    for (uint32_t turn = 0; turn < DEPTH; turn++) {
        const uint64_t offset = min(first + turn, elements - 1) * plane.element_stride();
        held[turn][0] = load<Quad>(low + offset);
        held[turn][1] = load<Quad>(high + offset);
    }
#pragma unroll
    for (uint32_t turn = 0; turn < DEPTH; turn++) {
        const Quad quad = straddling(held[turn][0], held[turn][1], move.from % 8);
        if (first + turn < elements) store(to + (first + turn) * plane.element_stride(), quad);
    }
}
