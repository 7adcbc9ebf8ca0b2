// As much of CUDA C++ as our kernels use, for the host's compiler.

#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "kernel.h"

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __builtin_assume(condition)
// Blocks run one after another, so they can all use the same memory.
#define __shared__ static

extern dim3 threadIdx, blockIdx;

inline uint32_t min(uint32_t a, uint32_t b) { return a < b ? a : b; }
inline uint32_t max(uint32_t a, uint32_t b) { return a > b ? a : b; }

inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __frcp_rn(float a) { return 1 / a; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline int32_t __float2int_rz(float a) { return isnan(a) ? 0 : int32_t(fmin(fmax(a, double(INT32_MIN)), double(INT32_MAX))); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
    const uint64_t bytes = uint64_t(high) << 32 | low;
    uint32_t result = 0;
    for (int byte = 0; byte < 4; byte++) result |= uint32_t(bytes >> (selector >> 4 * byte & 7) * 8 & 0xff) << 8 * byte;
    return result;
}

void __syncthreads();

// Waits for the whole warp, and returns what each of its lanes brought.
const uint64_t* meet_in_warp(uint32_t mask, uint64_t brought);

inline void __syncwarp() { meet_in_warp(0xffffffff, 0); }

template <typename Value>
Value __shfl_sync(uint32_t mask, Value value, uint32_t lane) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof(Value));
    memcpy(&value, &meet_in_warp(mask, bits)[lane % 32], sizeof(Value));
    return value;
}

inline bool __all_sync(uint32_t mask, bool holds) {
    const uint64_t* lanes = meet_in_warp(mask, holds);
    for (int lane = 0; lane < 32; lane++) holds &= lanes[lane];
    return holds;
}

// Calls `thread` for each thread of each block. Only one grid may run at a time.
void run_grid(const Launch& launch, void (*thread)(const void*), const void* argument);

template <typename Argument, void (*kernel)(Argument)>
void run_kernel(const Launch& launch, const void* argument) {
    run_grid(launch, [](const void* argument) { kernel(*static_cast<const Argument*>(argument)); }, argument);
}
