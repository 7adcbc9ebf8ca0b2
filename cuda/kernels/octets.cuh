// Reads and writes the rows of a payload in octets, whatever their type, width and alignment.

#pragma once

#include "q8_0.cuh"

// Rows that lie one after another. cuda/src/segments/mod.rs has its twin.
struct Rows {
    uint8_t* start;
    Element element;
    uint32_t row_bytes;

    __device__ uint8_t* row(uint32_t index) const { return start + uint64_t(index) * row_bytes; }

    __device__ bool has_octets() const { return (uintptr_t(start) | row_bytes) % 16 == 0; }

    // Values beyond the row's end are 0.
    __device__ Octet read(uint32_t index, uint32_t octet, uint32_t values) const {
        Octet found = {};
        if (8 * octet >= values) return found;
        if (element == Element::Q8_0) return Q8_0::decode<F32>(Q8_0::read_octet(row(index), octet));
        with_float_type(element, [&](auto type) {
            using Float = decltype(type);
            if (has_octets() && 8 * octet + 8 <= values) {
                found = Float::template decode<F32>(Float::read_octet(row(index), octet));
                return;
            }
#pragma unroll
            for (uint32_t value = 0; value < 8; value++) {
                if (8 * octet + value < values) found.values[value] = Float::template read_value<F32>(row(index), 8 * octet + value);
            }
        });
        return found;
    }

    // Four neighbouring lanes have a group. The whole warp must call this.
    __device__ void write(uint32_t index, uint32_t octet, uint32_t values, const Octet& given, bool is_idle) const {
        if (element == Element::Q8_0) return Q8_0::write_octet(row(index), octet, given, is_idle);
        if (is_idle) return;
        with_float_type(element, [&](auto type) {
            using Float = decltype(type);
            if (has_octets() && 8 * octet + 8 <= values) return Float::write_octet(row(index), octet, given, false);
#pragma unroll
            for (uint32_t value = 0; value < 8; value++) {
                if (8 * octet + value < values) Float::write(row(index) + (8 * octet + value) * Float::BYTES, given.values[value]);
            }
        });
    }
};
