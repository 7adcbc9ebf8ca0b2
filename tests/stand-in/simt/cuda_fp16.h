// The conversions of CUDA's cuda_fp16.h that our kernels use.

#pragma once

#include <math.h>

#include "simt.h"

struct __half {
    uint16_t bits;
};

struct __half2_raw {
    uint16_t x, y;
};

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }

inline float __half2float(__half half) {
    const uint32_t sign = uint32_t(half.bits & 0x8000) << 16, rest = half.bits & 0x7fff;
    if (rest >= 0x7c00) return __uint_as_float(sign | 0x7f800000 | rest << 13);
    // The product corrects the exponent's bias, also for a subnormal.
    return __uint_as_float(sign | rest << 13) * 0x1p112f;
}

inline uint16_t nearest_half(float value) {
    const uint32_t sign = __float_as_uint(value) >> 16 & 0x8000, rest = __float_as_uint(fabsf(value));
    if (isnan(value)) return 0x7fff;
    if (fabsf(value) >= 65520) return sign | 0x7c00;
    if (fabsf(value) < 0x1p-14f) return sign | lrintf(fabsf(value) * 0x1p24f);
    return sign | (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}

inline __half2_raw __floats2half2_rn(float x, float y) { return {nearest_half(x), nearest_half(y)}; }
