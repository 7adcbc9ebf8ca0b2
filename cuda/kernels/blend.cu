// Adds a weighted sum of tiles to a tile. Blocks (x, 0) to (x, SHARES - 1) take target x.
//
// engine/src/kernels/scalar/blend.rs is the reference. No operation here may be fused.

#include "octets.cuh"

// cuda/src/segments/blend.rs has the twins of this and of Blend.
struct alignas(16) Term {
    Rows tile;
    const float* factors;
    uint64_t is_by_column;
};

struct Blend {
    Rows base, target;
    const Term* terms;
    uint32_t rows, values;
    uint32_t term_count;
    uint32_t alike;  // So many of the first terms have one type, and can be read in octets.
};

// The launcher has its twin.
constexpr uint32_t SHARES = 8;
// The terms that a thread reads before it adds any.
constexpr uint32_t BLEND_DEPTH = 4;

// Factors by column are aligned, and more tables follow them, so a last octet can be read whole.
__device__ inline void add(Octet& sums, const Octet& added, const Term& term, uint32_t row, uint32_t octet) {
    const uint8_t* const table = reinterpret_cast<const uint8_t*>(term.factors);
    Octet factors;
    if (term.is_by_column) {
        factors = F32::read_octet(table, octet).octet;
    } else {
        const float factor = load<float>(table + row * sizeof(float));
#pragma unroll
        for (float& each : factors.values) each = factor;
    }
#pragma unroll
    for (uint32_t index = 0; index < 8; index++) {
        sums.values[index] = __fadd_rn(__fmul_rn(added.values[index], factors.values[index]), sums.values[index]);
    }
}

// Adds terms of one type for as long as there are BLEND_DEPTH more, and returns how many that were.
template <typename Type>
__device__ uint32_t add_alike(Octet& sums, const Blend& blend, uint32_t row, uint32_t octet) {
    uint32_t added = 0;
    for (; added + BLEND_DEPTH <= blend.alike; added += BLEND_DEPTH) {
        const Term* const terms = blend.terms + added;
        typename Type::Raw held[BLEND_DEPTH];
#pragma unroll
        for (uint32_t turn = 0; turn < BLEND_DEPTH; turn++) held[turn] = Type::read_octet(terms[turn].tile.row(row), octet);
#pragma unroll
        for (uint32_t turn = 0; turn < BLEND_DEPTH; turn++) add(sums, Type::template decode<F32>(held[turn]), terms[turn], row, octet);
    }
    return added;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) blend(const Blend* blends) {
    const Blend& blend = blends[blockIdx.x];
    const uint32_t octets = (blend.values + 7) / 8;
    const Element element = blend.alike ? blend.terms[0].tile.element : Element::Opaque;
    for (uint32_t done = blockIdx.y * THREADS; done < blend.rows * octets; done += SHARES * THREADS) {
        // A thread beyond the tile's end stays in step with its warp, on the last row.
        const uint32_t place = done + threadIdx.x, row = min(place / octets, blend.rows - 1), octet = place % octets;
        Octet sums = blend.base.read(row, octet, blend.values);
        uint32_t next = 0;
        if (element == Element::F16) next = add_alike<F16>(sums, blend, row, octet);
        if (element == Element::Q8_0) next = add_alike<Q8_0>(sums, blend, row, octet);
        for (; next < blend.term_count; next++) {
            const Term& term = blend.terms[next];
            add(sums, term.tile.read(row, octet, blend.values), term, row, octet);
        }
        blend.target.write(row, octet, blend.values, sums, place >= blend.rows * octets);
    }
}
