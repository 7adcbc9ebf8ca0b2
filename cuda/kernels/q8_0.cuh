// q8_0: groups of an f16 scale and 32 codes, at even addresses.
//
// engine/src/kernels/scalar/ says why each number is what it is. No operation here may be fused.

#pragma once

#include <type_traits>

#include "floats.cuh"

constexpr uint32_t GROUP_VALUES = 32;
constexpr uint32_t GROUP_OCTETS = GROUP_VALUES / 8;
constexpr uint32_t GROUP_BYTES = 34;

// Magnitudes compare like their bits, among which NaN is the largest.
__device__ inline uint32_t magnitude(float value) { return __float_as_uint(value) & 0x7fffffff; }

constexpr uint32_t INFINITE_MAGNITUDE = 0x7f800000;

// Quantizes the values of a group whose largest magnitude is known.
struct Quantizer {
    uint16_t scale;
    float inverse;

    __device__ explicit Quantizer(uint32_t largest) {
        constexpr uint16_t F16_NAN = 0x7e00;
        const float exact = __fdiv_rn(__uint_as_float(largest), 127);
        scale = largest < INFINITE_MAGNITUDE ? F16::narrow(exact, 0) : F16_NAN;
        inverse = __frcp_rn(exact);
        if (magnitude(inverse) >= INFINITE_MAGNITUDE) inverse = 0;
    }

    // Rounds ties away from zero. A NaN, which an infinity times 0 is too, gives 0.
    __device__ uint32_t code(float value) const {
        constexpr float UNDER_A_HALF = 0.49999997f;
        const float scaled = __fmul_rn(value, inverse);
        return __float2int_rz(__fadd_rn(scaled, copysignf(UNDER_A_HALF, scaled)));
    }

    __device__ uint16_t codes(float low, float high) const { return __byte_perm(code(low), code(high), 0x40); }
};

struct Q8_0 {
    // An octet's codes, in twos, and the scale of its group.
    struct Raw {
        uint16_t scale, codes[4];
    };

    __device__ static Raw read_octet(const uint8_t* row, uint32_t octet) {
        const uint8_t* group = row + octet / GROUP_OCTETS * GROUP_BYTES;
        const uint8_t* codes = group + 2 + octet % GROUP_OCTETS * 8;
        Raw raw = {load<uint16_t>(group), {}};
#pragma unroll
        for (uint32_t two = 0; two < 4; two++) raw.codes[two] = load<uint16_t>(codes + 2 * two);
        return raw;
    }

    template <typename Target>
    __device__ static Octet decode(const Raw& raw) {
        constexpr float F16_MAX = 65504;
        const float scale = F16::widen(raw.scale);
        Octet octet;
#pragma unroll
        for (uint32_t index = 0; index < 8; index++) {
            octet.values[index] = __fmul_rn(int8_t(raw.codes[index / 2] >> index % 2 * 8), scale);
        }
        if (std::is_same_v<Target, F16> && fabsf(scale) > F16_MAX / 128 && fabsf(scale) <= F16_MAX) {
#pragma unroll
            for (float& value : octet.values) value = fminf(fmaxf(value, -F16_MAX), F16_MAX);
        }
        return octet;
    }

    template <typename Target>
    __device__ static float read_value(const uint8_t* row, uint32_t index) {
        const uint8_t* group = row + index / GROUP_VALUES * GROUP_BYTES;
        return decode<Target>({load<uint16_t>(group), {load<uint8_t>(group + 2 + index % GROUP_VALUES)}}).values[0];
    }

    // Four neighbouring lanes hold a group. The whole warp must call this.
    __device__ static Raw encode(const Octet& octet) {
        uint32_t largest = 0;
#pragma unroll
        for (float value : octet.values) largest = max(largest, magnitude(value));
        largest = max(largest, __shfl_sync(ALL_LANES, largest, threadIdx.x ^ 1));
        largest = max(largest, __shfl_sync(ALL_LANES, largest, threadIdx.x ^ 2));

        const Quantizer quantizer(largest);
        Raw raw = {quantizer.scale, {}};
#pragma unroll
        for (uint32_t two = 0; two < 4; two++) raw.codes[two] = quantizer.codes(octet.values[2 * two], octet.values[2 * two + 1]);
        return raw;
    }

    // `row` may be in shared memory.
    __device__ static void put(uint8_t* row, uint32_t octet, const Raw& raw) {
        uint16_t* group = reinterpret_cast<uint16_t*>(row + octet / GROUP_OCTETS * GROUP_BYTES);
        if (octet % GROUP_OCTETS == 0) group[0] = raw.scale;
#pragma unroll
        for (uint32_t two = 0; two < 4; two++) group[1 + octet % GROUP_OCTETS * 4 + two] = raw.codes[two];
    }

    // Rows are no multiple of 16 bytes, and small stores cost as much as large ones. So a warp
    // whose octets fill whole quads passes them through shared memory. The whole warp must call this.
    __device__ static void write_octet(uint8_t* row, uint32_t index, const Octet& octet, bool is_idle) {
        constexpr uint32_t WARP_QUADS = LANES / GROUP_OCTETS * GROUP_BYTES / sizeof(Quad);
        __shared__ Quad staged[THREADS / LANES][WARP_QUADS];

        const Raw raw = encode(octet);
        const uint32_t lane = threadIdx.x % LANES;
        uint8_t* const start = row + index / GROUP_OCTETS * GROUP_BYTES - lane / GROUP_OCTETS * GROUP_BYTES;
        const uintptr_t first_start = __shfl_sync(ALL_LANES, uintptr_t(start), 0);
        if (__all_sync(ALL_LANES, !is_idle && uintptr_t(start) == first_start && first_start % 16 == 0)) {
            Quad(&quads)[WARP_QUADS] = staged[threadIdx.x / LANES];
            put(reinterpret_cast<uint8_t*>(quads), lane, raw);
            __syncwarp();  // The quads are full.
            if (lane < WARP_QUADS) store(start + lane * sizeof(Quad), quads[lane]);
            __syncwarp();  // The quads are free.
        } else if (!is_idle) {
            put(row, index, raw);
        }
    }
};
