// A plane of the KV cache, as every kernel sees it. cuda/src/tables.rs has its twin.

#pragma once

#include <stdint.h>

constexpr uint32_t THREADS = 256;

// The blocks that a multiprocessor should hold at once, which caps a thread at 64 registers. Cards
// before Ampere would spill with so few.
#if __CUDA_ARCH__ >= 800
constexpr uint32_t RESIDENT_BLOCKS = 4;
#else
constexpr uint32_t RESIDENT_BLOCKS = 2;
#endif

// The same for 80 registers, with which the largest kernels spill on some other cards.
#if __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ < 1200
constexpr uint32_t FEWER_BLOCKS = 3;
#else
constexpr uint32_t FEWER_BLOCKS = 1;
#endif

constexpr uint32_t LANES = 32;
constexpr uint32_t ALL_LANES = 0xffffffff;

enum class Element : uint32_t { Opaque, F16, Bf16, F32, Q8_0 };

struct Rotation {
    float cos, sin;
};

struct Rope {
    const Rotation* rotations;
    uint32_t head, offset, pairs, is_neox;
    uint32_t hadamard;  // 0 if there is none.
    float hadamard_scale;
};

// engine/src/kernels/value_type.rs explains it.
struct ValueType {
    uint16_t unit_bytes;  // 0 if rows are not to be scanned.
    uint16_t rejects_zeros;
    uint32_t exponents;
};

struct Plane {
    uint8_t* cache;
    uint64_t stream_bytes;
    uint64_t offset;  // The bytes of each token that precede it in a page.
    uint32_t stream_cells;
    uint32_t element_bytes;  // 0 unless the plane is transposed.
    uint32_t row_bytes, stored_bytes, values;
    Element element;
    ValueType value_type;  // That of the stored rows.
    Rope rope;

    __device__ uint8_t* row(uint32_t cell) const { return cache + uint64_t(cell) * row_bytes; }

    // Where a cell of a transposed plane has its first element.
    __device__ uint8_t* column(uint32_t cell) const {
        return cache + cell / stream_cells * stream_bytes + uint64_t(cell % stream_cells) * element_bytes;
    }

    // The distance from there to the next.
    __device__ uint64_t element_stride() const { return uint64_t(stream_cells) * element_bytes; }

    // Where a byte of a cell's row lies, in either layout.
    __device__ uint8_t* byte_of(uint32_t cell, uint32_t byte) const {
        const uint32_t within = byte & (element_bytes - 1);
        return element_bytes ? column(cell) + uint64_t(byte - within) * stream_cells + within : row(cell) + byte;
    }
};

// The widest access.
struct alignas(16) Quad {
    uint32_t words[4];
};

// Our pointers come from tables, so the compiler has to be told that none is into shared memory.
template <typename Word>
__device__ Word load(const uint8_t* from) {
    __builtin_assume(__isGlobal(from));
    return *reinterpret_cast<const Word*>(from);
}

template <typename Word>
__device__ void store(uint8_t* to, Word word) {
    __builtin_assume(__isGlobal(to));
    *reinterpret_cast<Word*>(to) = word;
}

// Calls `work` with a word of the widest type that `addresses`, ORed together, are aligned for.
template <typename Work>
__device__ void with_widest_word(uint64_t addresses, Work work) {
    if (addresses % 16 == 0) work(Quad{});
    else if (addresses % 4 == 0) work(uint32_t{});
    else if (addresses % 2 == 0) work(uint16_t{});
    else work(uint8_t{});
}
