// The three floating-point types of a row, widened to f32 and rounded back.
//
// A thread's usual share is an octet: eight values, which are one quad of f16.

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "plane.cuh"

struct Octet {
    float values[8];
};

// What f16 and bf16 have in common. `Type` converts two values to a word and back.
template <typename Type>
struct Halves {
    using Raw = Quad;
    static constexpr uint32_t BYTES = 2;

    __device__ static float read(const uint8_t* at) { return Type::widen(load<uint16_t>(at)); }
    __device__ static void write(uint8_t* at, float value) { store(at, uint16_t(Type::narrow(value, 0))); }

    template <typename Target>
    __device__ static float read_value(const uint8_t* row, uint32_t index) {
        return read(row + index * BYTES);
    }

    __device__ static Raw read_octet(const uint8_t* row, uint32_t octet) { return load<Quad>(row + octet * sizeof(Quad)); }

    template <typename Target>
    __device__ static Octet decode(const Raw& raw) {
        Octet octet;
#pragma unroll
        for (uint32_t index = 0; index < 8; index++) {
            octet.values[index] = Type::widen(raw.words[index / 2] >> index % 2 * 16);
        }
        return octet;
    }

    __device__ static void write_octet(uint8_t* row, uint32_t index, const Octet& octet, bool is_idle) {
        Quad quad;
#pragma unroll
        for (uint32_t word = 0; word < 4; word++) {
            quad.words[word] = Type::narrow(octet.values[2 * word], octet.values[2 * word + 1]);
        }
        if (!is_idle) store(row + index * sizeof(Quad), quad);
    }
};

struct F16 : Halves<F16> {
    __device__ static float widen(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

    __device__ static uint32_t narrow(float low, float high) {
        const __half2_raw both = __floats2half2_rn(low, high);
        return both.x | uint32_t(both.y) << 16;
    }
};

struct Bf16 : Halves<Bf16> {
    __device__ static float widen(uint16_t bits) { return __uint_as_float(uint32_t(bits) << 16); }

    __device__ static uint32_t narrow(float low, float high) {
        const __nv_bfloat162_raw both = __floats2bfloat162_rn(low, high);
        return both.x | uint32_t(both.y) << 16;
    }
};

struct F32 {
    struct alignas(16) Raw {
        Octet octet;
    };
    static constexpr uint32_t BYTES = 4;

    // A lone value is only promised an even address.
    __device__ static float read(const uint8_t* at) {
        return __uint_as_float(load<uint16_t>(at) | uint32_t(load<uint16_t>(at + 2)) << 16);
    }

    __device__ static void write(uint8_t* at, float value) {
        store(at, uint16_t(__float_as_uint(value)));
        store(at + 2, uint16_t(__float_as_uint(value) >> 16));
    }

    template <typename Target>
    __device__ static float read_value(const uint8_t* row, uint32_t index) {
        return read(row + index * BYTES);
    }

    __device__ static Raw read_octet(const uint8_t* row, uint32_t octet) { return load<Raw>(row + octet * sizeof(Raw)); }

    template <typename Target>
    __device__ static Octet decode(const Raw& raw) {
        return raw.octet;
    }

    __device__ static void write_octet(uint8_t* row, uint32_t index, const Octet& octet, bool is_idle) {
        if (!is_idle) store(row + index * sizeof(Raw), Raw{octet});
    }
};

// Calls `work` with a value of the type that `element` names.
template <typename Work>
__device__ void with_float_type(Element element, Work work) {
    if (element == Element::F16) work(F16{});
    else if (element == Element::Bf16) work(Bf16{});
    else work(F32{});
}

// Whether a plane's rows can be read and written in octets.
__device__ inline bool has_octets(const Plane& plane) {
    return plane.element_bytes == 0 && (uintptr_t(plane.cache) | plane.row_bytes) % 16 == 0;
}
