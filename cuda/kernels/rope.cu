// RoPE offset correction: rotates keys in their cells, or on their way there from a page. Keys that
// are stored as q8_0 are dequantized in the same pass.
//
// engine/src/kernels/scalar/rope.rs is the reference. No operation here may be fused.

#include "q8_0.cuh"
#include "rope_groups.cuh"
#include "tile.cuh"

constexpr uint32_t ROPE_DEPTH = 2;

// An octet for each thread, which is room for the largest head.
using Scratch = F32::Raw[THREADS];

__device__ inline float rotated(float own, float other, Rotation rotation) {
    return __fadd_rn(__fmul_rn(own, rotation.cos), __fmul_rn(other, rotation.sin));
}

// What a pair's first value is rotated by. Its second takes the rotation as it is.
__device__ inline Rotation mirrored(Rotation rotation) { return {rotation.cos, -rotation.sin}; }

// The octet of another thread. The whole block must call this.
__device__ inline Octet octet_of(uint32_t thread, const Octet& own, bool is_in_warp, Scratch& scratch) {
    Octet other;
    if (is_in_warp) {
#pragma unroll
        for (uint32_t index = 0; index < 8; index++) other.values[index] = __shfl_sync(ALL_LANES, own.values[index], thread);
    } else {
        scratch[threadIdx.x].octet = own;
        __syncthreads();  // The octets are there.
        other = scratch[thread].octet;
        __syncthreads();  // The octets are read.
    }
    return other;
}

// The first three stages lie within an octet, and the others between threads.
__device__ inline void hadamard_octet(Octet& octet, const Rope& rope, Scratch& scratch) {
    float(&values)[8] = octet.values;
#pragma unroll
    for (uint32_t distance = 1; distance < 8; distance *= 2) {
#pragma unroll
        for (uint32_t low = 0; low < 8; low++) {
            if (low & distance) continue;
            const float x = values[low], y = values[low + distance];
            values[low] = __fadd_rn(x, y);
            values[low + distance] = __fadd_rn(x, -y);
        }
    }
    for (uint32_t distance = 1; distance < rope.hadamard / 8; distance *= 2) {
        const Octet other = octet_of(threadIdx.x ^ distance, octet, distance < LANES, scratch);
        // The product with a sign is exact, so this is a plain sum or difference.
        const float sign = threadIdx.x & distance ? -1 : 1;
#pragma unroll
        for (uint32_t index = 0; index < 8; index++) values[index] = __fmaf_rn(sign, values[index], other.values[index]);
    }
#pragma unroll
    for (float& value : values) value = __fmul_rn(value, rope.hadamard_scale);
}

// What a thread does to its octet of each head.
struct OctetRotations {
    bool is_rotated;
    uint32_t partner;  // The thread that has the other halves of NeoX pairs.
    Rotation rotations[8];

    __device__ explicit OctetRotations(const Rope& rope) {
        const uint32_t first = threadIdx.x * 8 % rope.head - rope.offset;
        const bool is_first_half = first < rope.pairs;
        is_rotated = first < 2 * rope.pairs;
        partner = !is_rotated ? threadIdx.x : is_first_half ? threadIdx.x + rope.pairs / 8 : threadIdx.x - rope.pairs / 8;
        partner = min(partner, THREADS - 1);
#pragma unroll
        for (uint32_t index = 0; index < 8; index++) {
            const uint32_t pair = rope.is_neox ? first + index - (is_first_half ? 0 : rope.pairs) : (first + index) / 2;
            const Rotation rotation = rope.rotations[is_rotated ? pair : 0];
            rotations[index] = (rope.is_neox ? is_first_half : index % 2 == 0) ? mirrored(rotation) : rotation;
        }
    }

    __device__ void apply(Octet& octet, const Rope& rope, Scratch& scratch) const {
        Octet other;
        if (rope.is_neox) {
            other = octet_of(partner, octet, 8 * LANES % rope.head == 0, scratch);
        } else {
#pragma unroll
            for (uint32_t index = 0; index < 8; index++) other.values[index] = octet.values[index ^ 1];
        }
        if (!is_rotated) return;
#pragma unroll
        for (uint32_t index = 0; index < 8; index++) octet.values[index] = rotated(octet.values[index], other.values[index], rotations[index]);
    }
};

// The block takes whole heads at a time, so a thread keeps its place in the head, and its rotations.
template <typename From, typename To>
__device__ void rotate_octets(const Tile& tile, Scratch& scratch) {
    const Rope& rope = tile.plane.rope;
    const OctetRotations rotations(rope);
    const auto read = [&](Spot spot) { return From::read_octet(tile.source(spot.row), spot.column); };
    const auto write = [&](Spot spot, const typename From::Raw& raw) {
        Octet octet = From::template decode<To>(raw);
        if (rope.hadamard) hadamard_octet(octet, rope, scratch);
        rotations.apply(octet, rope, scratch);
        if (rope.hadamard) hadamard_octet(octet, rope, scratch);
        To::write_octet(tile.in_cache(spot.row), spot.column, octet, spot.is_idle);
    };
    constexpr uint32_t DEPTH = std::is_same_v<From, F32> ? ROPE_DEPTH / 2 : ROPE_DEPTH;
    sweep<DEPTH>(tile.rows, tile.plane.values / 8, read, write, THREADS - THREADS % (rope.head / 8));
}

__device__ inline void hadamard_values(float* values, uint32_t count, const Rope& rope) {
    if (!rope.hadamard) return;
    for (uint32_t distance = 1; distance < rope.hadamard; distance *= 2) {
        const float scale = 2 * distance == rope.hadamard ? rope.hadamard_scale : 1;
        for (uint32_t low = threadIdx.x; low < count; low += THREADS) {
            if (low & distance) continue;
            const float x = values[low], y = values[low + distance];
            values[low] = __fmul_rn(__fadd_rn(x, y), scale);
            values[low + distance] = __fmul_rn(__fadd_rn(x, -y), scale);
        }
        __syncthreads();  // The stage is done.
    }
}

__device__ inline void rotate_pairs(float* values, uint32_t heads, const Rope& rope) {
    for (uint32_t index = threadIdx.x; index < heads * rope.pairs; index += THREADS) {
        const uint32_t pair = index % rope.pairs;
        float* const first = values + index / rope.pairs * rope.head + rope.offset + (rope.is_neox ? pair : 2 * pair);
        float* const second = first + (rope.is_neox ? rope.pairs : 1);
        const float x = *first, y = *second;
        *first = rotated(x, y, mirrored(rope.rotations[pair]));
        *second = rotated(y, x, rope.rotations[pair]);
    }
    __syncthreads();  // The pairs are rotated.
}

// For any other shape or alignment: whole heads pass through shared memory, value by value.
template <typename From, typename To>
__device__ void rotate_values(const Tile& tile, Scratch& scratch) {
    const Rope& rope = tile.plane.rope;
    const uint32_t width = tile.plane.values, step = 8 * THREADS / rope.head * rope.head;
    float* const values = reinterpret_cast<float*>(scratch);

    for (uint32_t first = 0; first < tile.rows * width; first += step) {
        const uint32_t count = min(step, tile.rows * width - first);
        for (uint32_t index = threadIdx.x; index < count; index += THREADS) {
            values[index] = From::template read_value<To>(tile.source((first + index) / width), (first + index) % width);
        }
        __syncthreads();  // The heads are there.
        hadamard_values(values, count, rope);
        rotate_pairs(values, count / rope.head, rope);
        hadamard_values(values, count, rope);

        if constexpr (std::is_same_v<To, Q8_0>) {
            const uint32_t at = first + min(8 * threadIdx.x, count - 8);
            To::write_octet(tile.in_cache(at / width), at % width / 8, scratch[threadIdx.x].octet, 8 * threadIdx.x >= count);
        } else {
            for (uint32_t index = threadIdx.x; index < count; index += THREADS) {
                To::write(tile.in_cache((first + index) / width) + (first + index) % width * To::BYTES, values[index]);
            }
        }
        __syncthreads();  // The heads are written.
    }
}

template <typename From, typename To>
__device__ void rotate(const Batch& batch) {
    __shared__ Scratch scratch;
    const Tile tile(batch);
    const Rope& rope = tile.plane.rope;
    const bool is_made_of_octets = (rope.head | rope.offset | (rope.is_neox ? rope.pairs : 2 * rope.pairs)) % 8 == 0;
    const bool can_read = std::is_same_v<From, Q8_0> || uintptr_t(tile.source(0)) % 16 == 0;
    const bool can_write = std::is_same_v<To, Q8_0> || has_octets(tile.plane);

    if (std::is_same_v<To, Q8_0> && has_groups(tile)) rotate_groups(tile);
    else if (is_made_of_octets && can_read && can_write) rotate_octets<From, To>(tile, scratch);
    else rotate_values<From, To>(tile, scratch);
}

// A group takes more registers than an octet.
template <typename To>
constexpr uint32_t BLOCKS_WRITING = std::is_same_v<To, Q8_0> ? FEWER_BLOCKS : RESIDENT_BLOCKS;

// Each pair of types has a kernel of its own, so that it takes no more registers than it needs.
#define ROPE_KERNEL(name, From, To) \
    extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_WRITING<To>) name(Batch batch) { rotate<From, To>(batch); }

ROPE_KERNEL(rope_f16, F16, F16)
ROPE_KERNEL(rope_bf16, Bf16, Bf16)
ROPE_KERNEL(rope_f32, F32, F32)
ROPE_KERNEL(rope_q8_0, Q8_0, Q8_0)
ROPE_KERNEL(rope_q8_0_to_f16, Q8_0, F16)
ROPE_KERNEL(rope_q8_0_to_bf16, Q8_0, Bf16)
ROPE_KERNEL(rope_q8_0_to_f32, Q8_0, F32)
