// Measures how far tiles are from each other, in each row and in each column. A block takes a pair.
//
// engine/src/kernels/scalar/distance.rs is the reference, and fixes the order of each sum.

#include "octets.cuh"

constexpr uint32_t ROW_THREADS = GROUP_OCTETS;

// cuda/src/segments/distance.rs has its twin.
struct Pair {
    Rows content, anchor;
    float* sums;  // One for each row, and then one for each column.
    uint32_t rows, values;

    __device__ Octet difference(uint32_t row, uint32_t octet) const {
        Octet own = content.read(row, octet, values);
        const Octet other = anchor.read(row, octet, values);
#pragma unroll
        for (uint32_t index = 0; index < 8; index++) own.values[index] = __fadd_rn(own.values[index], -other.values[index]);
        return own;
    }
};

// Four threads share a row, and each has eight of its 32 partial sums.
__device__ inline void sum_rows(const Pair& pair) {
    const uint32_t row = threadIdx.x / ROW_THREADS, part = threadIdx.x % ROW_THREADS;
    Octet sums = {};
    for (uint32_t octet = part; row < pair.rows && 8 * octet < pair.values; octet += ROW_THREADS) {
        const Octet difference = pair.difference(row, octet);
#pragma unroll
        for (uint32_t index = 0; index < 8; index++) sums.values[index] = __fadd_rn(sums.values[index], fabsf(difference.values[index]));
    }
#pragma unroll
    for (float& sum : sums.values) {
        sum = __fadd_rn(sum, __shfl_sync(ALL_LANES, sum, threadIdx.x ^ 2));
        sum = __fadd_rn(sum, __shfl_sync(ALL_LANES, sum, threadIdx.x ^ 1));
    }
    const auto two = [&](uint32_t index) { return __fadd_rn(sums.values[index], sums.values[index + 4]); };
    if (part == 0 && row < pair.rows) pair.sums[row] = __fadd_rn(__fadd_rn(two(0), two(2)), __fadd_rn(two(1), two(3)));
}

// A thread takes eight columns down all rows, which the block has just brought into the cache.
__device__ inline void sum_columns(const Pair& pair) {
    for (uint32_t octet = threadIdx.x; 8 * octet < pair.values; octet += THREADS) {
        Octet sums = {};
        for (uint32_t row = 0; row < pair.rows; row++) {
            const Octet difference = pair.difference(row, octet);
#pragma unroll
            for (uint32_t index = 0; index < 8; index++) {
                const float value = difference.values[index];
                sums.values[index] = __fadd_rn(__fmul_rn(value, value), sums.values[index]);
            }
        }
#pragma unroll
        for (uint32_t index = 0; index < 8; index++) {
            if (8 * octet + index < pair.values) pair.sums[pair.rows + 8 * octet + index] = sums.values[index];
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) distance(const Pair* pairs) {
    const Pair pair = pairs[blockIdx.x];
    sum_rows(pair);
    sum_columns(pair);
}
