// The conversion of CUDA's cuda_bf16.h that our kernels use.

#pragma once

#include <math.h>

#include "simt.h"

struct __nv_bfloat162_raw {
    uint16_t x, y;
};

inline uint16_t nearest_bfloat(float value) {
    const uint32_t bits = __float_as_uint(value);
    return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline __nv_bfloat162_raw __floats2bfloat162_rn(float x, float y) { return {nearest_bfloat(x), nearest_bfloat(y)}; }
