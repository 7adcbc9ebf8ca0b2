// Adds a weighted sum of tiles to a tile. A block takes one target.
//
// engine/src/kernels/scalar/blend.rs is the reference. No operation here may be fused.

#include "octets.cuh"

// cuda/src/segments/blend.rs has the twins of this and of Blend.
struct Term {
    Rows tile;
    const float* factors;
    uint64_t is_by_column;
};

struct Blend {
    Rows base, target;
    const Term* terms;
    uint32_t rows, values;
    uint64_t term_count;
};

__device__ inline void add(Octet& sums, const Term& term, uint32_t row, uint32_t octet, uint32_t values) {
    const Octet added = term.tile.read(row, octet, values);
#pragma unroll
    for (uint32_t index = 0; index < 8; index++) {
        const uint32_t column = min(8 * octet + index, values - 1);
        const float factor = term.factors[term.is_by_column ? column : row];
        sums.values[index] = __fadd_rn(__fmul_rn(added.values[index], factor), sums.values[index]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) blend(const Blend* blends) {
    const Blend blend = blends[blockIdx.x];
    const uint32_t octets = (blend.values + 7) / 8;
    for (uint32_t done = 0; done < blend.rows * octets; done += THREADS) {
        // A thread beyond the tile's end stays in step with its warp, on the last row.
        const uint32_t place = done + threadIdx.x, row = min(place / octets, blend.rows - 1), octet = place % octets;
        Octet sums = blend.base.read(row, octet, blend.values);
        for (uint32_t term = 0; term < blend.term_count; term++) add(sums, blend.terms[term], row, octet, blend.values);
        blend.target.write(row, octet, blend.values, sums, place >= blend.rows * octets);
    }
}
