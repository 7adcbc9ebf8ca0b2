// RoPE offset correction for keys of q8_0 behind a Hadamard transform. That is bound by arithmetic and
// shuffles, so a thread takes a whole group: five stages and the quantizer then need no other thread.
//
// The transform spreads a value that is not finite over whole groups, and no finite one overflows. Zeros
// lose their signs to the quantizer. The shortcuts here change only what is lost in those ways.

#pragma once

#include "q8_0.cuh"
#include "tile.cuh"

// Eight groups are whole quads. So eight neighbouring lanes move theirs together, through shared memory.
constexpr uint32_t TEAM_LANES = 8;
constexpr uint32_t TEAM_QUADS = TEAM_LANES * GROUP_BYTES / sizeof(Quad);

struct Group {
    float values[GROUP_VALUES];

    // The stages of the transform that lie within it.
    __device__ void transform() {
#pragma unroll
        for (uint32_t distance = 1; distance < GROUP_VALUES; distance *= 2) {
#pragma unroll
            for (uint32_t low = 0; low < GROUP_VALUES; low++) {
                if (low & distance) continue;
                const float x = values[low], y = values[low + distance];
                values[low] = __fadd_rn(x, y);
                values[low + distance] = __fadd_rn(x, -y);
            }
        }
    }

    // The other stages, and the scale.
    __device__ void transform_across(const Rope& rope) {
        for (uint32_t distance = 1; distance < rope.hadamard / GROUP_VALUES; distance *= 2) {
            const float sign = threadIdx.x & distance ? -1 : 1;
#pragma unroll
            for (float& value : values) value = __fmaf_rn(sign, value, __shfl_sync(ALL_LANES, value, threadIdx.x ^ distance));
        }
#pragma unroll
        for (float& value : values) value = __fmul_rn(value, rope.hadamard_scale);
    }

    // `first` is its place among the values of the head that rotate.
    __device__ void rotate(const Rope& rope, uint32_t first) {
        const bool is_rotated = first < 2 * rope.pairs, is_first_half = first < rope.pairs;
        const uint32_t pair = !is_rotated ? 0 : rope.is_neox ? first - (is_first_half ? 0 : rope.pairs) : first / 2;
        const uint8_t* const rotations = reinterpret_cast<const uint8_t*>(rope.rotations + pair);
        struct alignas(16) Two {
            Rotation rotations[2];
        };
        if (rope.is_neox) {
            const uint32_t apart = rope.pairs / GROUP_VALUES, partner = is_first_half ? threadIdx.x + apart : threadIdx.x - apart;
            const float sign = is_first_half ? -1 : 1;
#pragma unroll
            for (uint32_t index = 0; index < GROUP_VALUES; index++) {
                const Rotation by = load<Two>(rotations + index / 2 * sizeof(Two)).rotations[index % 2];
                const float other = __shfl_sync(ALL_LANES, values[index], partner);
                if (is_rotated) values[index] = __fmaf_rn(sign, __fmul_rn(other, by.sin), __fmul_rn(values[index], by.cos));
            }
        } else if (is_rotated) {
#pragma unroll
            for (uint32_t index = 0; index < GROUP_VALUES; index += 2) {
                const Rotation by = load<Two>(rotations + index / 4 * sizeof(Two)).rotations[index / 2 % 2];
                const float x = values[index], y = values[index + 1];
                values[index] = __fadd_rn(__fmul_rn(x, by.cos), -__fmul_rn(y, by.sin));
                values[index + 1] = __fadd_rn(__fmul_rn(y, by.cos), __fmul_rn(x, by.sin));
            }
        }
    }
};

// A lane's group among its team's. That of an odd lane starts in the middle of a word.
struct StagedGroup {
    uint32_t* words;
    bool is_odd;

    __device__ StagedGroup(Quad* team, uint32_t lane) : words(team->words + lane * GROUP_BYTES / 4), is_odd(lane % 2) {}

    // Of two neighbouring words, the one that straddles them, or for an odd lane the second.
    __device__ uint32_t aligned(uint32_t first, uint32_t second) const { return __byte_perm(first, second, is_odd ? 0x7654 : 0x5432); }

    // The values after the stages within the group. Those are exact, so they can come before the scale.
    __device__ Group read_transformed() const {
        // A code plus 128 goes into the mantissa of 32768. All but the first sum cancel that bias.
        constexpr uint32_t BITS_OF_32768 = 0x47000000;
        constexpr float BIAS = GROUP_VALUES * (32768 + 128);
        Group group;
#pragma unroll
        for (uint32_t index = 0; index < GROUP_VALUES; index++) {
            const uint32_t codes = aligned(words[index / 4], words[index / 4 + 1]) ^ 0x80808080;
            group.values[index] = __uint_as_float(__byte_perm(codes, BITS_OF_32768, 0x7404 | index % 4 << 4));
        }
        group.transform();
        group.values[0] = __fadd_rn(group.values[0], -BIAS);
        const float scale = F16::widen(words[0] >> (is_odd ? 16 : 0));
#pragma unroll
        for (float& value : group.values) value = __fmul_rn(value, scale);
        return group;
    }

    __device__ void write(const Group& group) const {
        float largest = fabsf(group.values[0]);
#pragma unroll
        for (float value : group.values) largest = fmaxf(largest, fabsf(value));
        const Quantizer quantizer(magnitude(largest));
        uint32_t last = uint32_t(quantizer.scale) << 16;
#pragma unroll
        for (uint32_t word = 0; word < GROUP_VALUES / 4; word++) {
            const float* const four = group.values + 4 * word;
            const uint32_t codes = __byte_perm(quantizer.codes(four[0], four[1]), quantizer.codes(four[2], four[3]), 0x5410);
            words[is_odd + word] = aligned(last, codes);
            last = codes;
        }
        const uint16_t rest = is_odd ? quantizer.scale : last >> 16;
        memcpy(reinterpret_cast<uint16_t*>(words) + (is_odd ? 1 : GROUP_VALUES / 2), &rest, sizeof rest);
    }
};

// Whether a warp has whole heads, a group lies within one part of its head, and a team within one row.
__device__ inline bool has_groups(const Tile& tile) {
    const Rope& rope = tile.plane.rope;
    return rope.hadamard >= GROUP_VALUES && LANES * GROUP_VALUES % rope.head == 0 && rope.pairs > 0 &&
           (rope.offset | (rope.is_neox ? rope.pairs : 2 * rope.pairs)) % GROUP_VALUES == 0 &&
           has_octets(tile.plane) && uintptr_t(tile.source(0)) % sizeof(Quad) == 0;
}

__device__ inline void rotate_groups(const Tile& tile) {
    __shared__ Quad staged[THREADS / TEAM_LANES][TEAM_QUADS];
    const Rope& rope = tile.plane.rope;
    const uint32_t lane = threadIdx.x % TEAM_LANES, first = threadIdx.x * GROUP_VALUES % rope.head - rope.offset;
    Quad* const team = staged[threadIdx.x / TEAM_LANES];
    const StagedGroup own(team, lane);

    // Each lane moves two quads, and the last one too.
    const uint32_t quads[] = {lane, lane + TEAM_LANES, 2 * TEAM_LANES};
    struct Share {
        Quad quads[3];
    };
    const auto read = [&](Spot spot) {
        const uint8_t* const from = tile.source(spot.row) + (spot.column - lane) * GROUP_BYTES;
        Share share;
#pragma unroll
        for (uint32_t turn = 0; turn < 3; turn++) share.quads[turn] = load<Quad>(from + quads[turn] * sizeof(Quad));
        return share;
    };
    sweep<1>(tile.rows, tile.plane.values / GROUP_VALUES, read, [&](Spot spot, const Share& share) {
#pragma unroll
        for (uint32_t turn = 0; turn < 3; turn++) {
            if (turn < 2 || lane == 0) team[quads[turn]] = share.quads[turn];
        }
        __syncwarp();  // The groups are there.
        Group group = own.read_transformed();
        __syncwarp();  // The groups are read.
        group.transform_across(rope);
        group.rotate(rope, first);
        group.transform();
        group.transform_across(rope);
        own.write(group);
        __syncwarp();  // The groups are rotated.
        uint8_t* const to = tile.in_cache(spot.row) + (spot.column - lane) * GROUP_BYTES;
#pragma unroll
        for (uint32_t turn = 0; turn < 3; turn++) {
            if (!spot.is_idle && (turn < 2 || lane == 0)) store(to + quads[turn] * sizeof(Quad), team[quads[turn]]);
        }
    });
}
