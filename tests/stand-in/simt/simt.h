// As much of CUDA C++ as our kernels use, for the host's compiler.

#pragma once

#include <stdint.h>

#include "kernel.h"

#define __global__
#define __device__
#define __launch_bounds__(threads)
// Blocks run one after another, so they can all use the same memory.
#define __shared__ static

struct alignas(8) uint2 {
    uint32_t x, y;
};

struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

inline uint32_t min(uint32_t a, uint32_t b) { return a < b ? a : b; }

extern dim3 threadIdx, blockIdx;

void __syncthreads();

// Calls `thread` for each thread of each block. Only one grid may run at a time.
void run_grid(const Launch& launch, void (*thread)(const void*), const void* argument);
