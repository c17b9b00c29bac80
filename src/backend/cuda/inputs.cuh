/* A matmul's inputs: how they are normed, rotated and quantised, and how the result lies in memory.
 *
 * A record holds one group of eight tokens: four chunks of 16 codes for each token, in the order that tensor cores
 * read, and then each token's group_facts. The records of a group lie together. */
#pragma once

#include "backend/cuda/bfloats.cuh"

enum {
    TILE_TOKENS = 8,
    CHUNK_BYTES = 16 * TILE_TOKENS,
    FACTS_AT = 4 * CHUNK_BYTES,
    RECORD_CHUNKS = 5,
    RECORD_BYTES = RECORD_CHUNKS * CHUNK_BYTES
};

/* Matmuls take their dots in this unit: slab.cuh says why. */
constexpr float DOT_UNIT = 0x1p-49f;

struct __align__(16) group_facts {
    uint2 sums;         /* head_and_tail of the sum of the quantised values in each half of the group */
    float scale;        /* of the codes, over DOT_UNIT */
    __half2 first_sums; /* of the codes in the first half of each half */
};

/* A block that has fewer than eight tokens keeps them in shorter chunks. */
struct quantized_inputs {
    uint8_t *data;
    unsigned group_step, chunk_step = CHUNK_BYTES;

    DEVICE explicit quantized_inputs(const activations &in)
        : data((uint8_t *)in.quantized), group_step(CEIL_DIV((unsigned)in.n_rows, TILE_TOKENS) * RECORD_BYTES) {}
    DEVICE quantized_inputs(uint8_t *data, unsigned tokens)
        : data(data), group_step(RECORD_CHUNKS * 16 * tokens), chunk_step(16 * tokens) {}

    /* The token's first chunk in a group. */
    DEVICE uint8_t *at(unsigned token, unsigned group) const {
        return data + (token / TILE_TOKENS * RECORD_BYTES + token % TILE_TOKENS * 16 + group * group_step);
    }
};

/* ---- Each lane holds four neighbouring values, so a warp has two groups. ---- */

enum { WARP_COLS = 4 * WARP, GROUP_LANES = GROUP_COLS / 4 };

DEVICE bool is_whole_quad(const float *row, int col, int cols) {
    return col + 4 <= cols && (uintptr_t)row % sizeof(float4) == 0;
}

/* Zero past the end. */
DEVICE float4 load_quad(const float *row, int col, int cols) {
    if (is_whole_quad(row, col, cols)) return *(const float4 *)(row + col);
    auto at = [&](int i) { return col + i < cols ? row[col + i] : 0; };
    return {at(0), at(1), at(2), at(3)};
}

/* It must be the only thread to add there. It then need not wait for the old values. */
DEVICE void add_quad(float *to, float4 x) {
#if __CUDA_ARCH__ >= 900
    atomicAdd((float4 *)to, x);
#else
    EACH (i, 4) atomicAdd(to + i, ((const float *)&x)[i]);
#endif
}

DEVICE void store_quad(float *row, int col, int cols, float4 x, bool add = false) {
    if (is_whole_quad(row, col, cols)) return add ? add_quad(row + col, x) : (void)(*(float4 *)(row + col) = x);
    float values[] = {x.x, x.y, x.z, x.w};
    EACH (i, 4) {
        if (col + i >= cols) break;
        if (add) atomicAdd(row + col + i, values[i]);
        else row[col + i] = values[i];
    }
}

DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float4 operator*(float4 a, float b) { return a * float4{b, b, b, b}; }
DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

/* Over a group, of which each lane has N values. */
template <int N> DEVICE void hadamard(float (&x)[N]) {
    UNROLL for (int distance = 1; distance < N; distance *= 2) {
        EACH (i, N) {
            if (i & distance) continue;
            float sum = x[i] + x[i + distance];
            x[i + distance] = x[i] - x[i + distance];
            x[i] = sum;
        }
    }
    UNROLL for (int distance = 1; distance < GROUP_COLS / N; distance *= 2) {
        float sign = lane_number() & distance ? -1 : 1;
        EACH (i, N) x[i] = fmaf(x[i], sign, __shfl_xor_sync(ALL_LANES, x[i], distance));
    }
    EACH (i, N) x[i] *= 0.125f;
}

DEVICE float2 hadamard(float2 pair) {
    float x[] = {pair.x, pair.y};
    hadamard(x);
    return {x[0], x[1]};
}

DEVICE float4 rotate(float4 values, float4 channel_scales) {
    values = values * channel_scales;
    float x[] = {values.x, values.y, values.z, values.w};
    hadamard(x);
    return {x[0], x[1], x[2], x[3]};
}

/* All lanes of a warp make one. */
struct quantized_quad {
    uint32_t codes;
    group_facts facts;

    DEVICE explicit quantized_quad(float4 x) {
        constexpr float WHOLE = 0x1.8p23f; /* adding it leaves a number's nearest whole one in the low bits */
        auto size = [](float value) { return __float_as_uint(fabsf(value)); }; /* as bits, NaN is the largest */
        unsigned most = max(max(max(size(x.x), size(x.y)), max(size(x.z), size(x.w))), size(0x1p-60f));
        UNROLL for (int distance = 1; distance < GROUP_LANES; distance *= 2) most =
            max(most, __shfl_xor_sync(ALL_LANES, most, distance));
        float largest = __uint_as_float(most), inverse = __fdividef(127, largest);
        auto code = [&](float value) { return __float_as_uint(fmaf(value, inverse, WHOLE)); };
        codes = __byte_perm(__byte_perm(code(x.x), code(x.y), 0x40), __byte_perm(code(x.z), code(x.w), 0x40), 0x5410);
        int own = __dp4a((int)codes, 0x01010101, 0);
        UNROLL for (int distance = 1; distance < 4; distance *= 2) own += __shfl_xor_sync(ALL_LANES, own, distance);
        float sums[4];
        EACH (i, 4) sums[i] = __shfl_sync(ALL_LANES, (float)own, 4 * i, GROUP_LANES);
        float scale = largest * (1.0f / 127);
        facts = {{head_and_tail((sums[0] + sums[1]) * scale), head_and_tail((sums[2] + sums[3]) * scale)},
                 scale * (1 / DOT_UNIT),
                 __floats2half2_rn(sums[0], sums[2])};
    }

    /* A lane of a matmul takes columns 8t..8t + 8 of each half of a group, as word t of two chunks. */
    DEVICE void store(const quantized_inputs &to, int token, unsigned col) const {
        uint8_t *own = to.at(token, col / GROUP_COLS);
        *(uint32_t *)(own + (col / 32 % 2 * 2 + col / 4 % 2) * to.chunk_step + col % 32 / 8 * 4) = codes;
        if (col % GROUP_COLS == 0) *(group_facts *)(own + 4 * to.chunk_step) = facts;
    }
};

/* It is set up before the values exist. */
struct quad_quantizer {
    float4 channel_scales = {};
    bool rotates;

    quad_quantizer() = default;
    DEVICE quad_quantizer(buffer *scales, int col, int cols) : rotates(scales) {
        if (rotates && col < groups_in(cols) * GROUP_COLS) channel_scales = *(const float4 *)(floats_in(scales) + col);
    }
    DEVICE quantized_quad run(float4 x) const { return quantized_quad(rotates ? rotate(x, channel_scales) : x); }
};

/* ---- op_prepare ---- */

enum { NORMING_THREADS = 256 };

/* For a block of at least NORMING_THREADS. Any further threads only get the result. */
DEVICE float norm_factor(const float *row, int cols, float epsilon) {
    enum { WARPS = NORMING_THREADS / WARP, BATCH = 4 };
    __shared__ float parts[WARPS];
    float sum = 0;
    auto add = [&](float4 x) { sum = fmaf(x.w, x.w, fmaf(x.z, x.z, fmaf(x.y, x.y, fmaf(x.x, x.x, sum)))); };
    if (cols % 4 == 0 && (uintptr_t)row % sizeof(float4) == 0) {
#pragma unroll 1
        for (int first = threadIdx.x; first < cols / 4; first += BATCH * NORMING_THREADS) {
            float4 x[BATCH];
            EACH (i, BATCH)
                x[i] = first + i * NORMING_THREADS < cols / 4 ? ((const float4 *)row)[first + i * NORMING_THREADS]
                                                              : float4{};
            EACH (i, BATCH) add(x[i]);
        }
    } else {
#pragma unroll 1
        for (int col = 4 * threadIdx.x; col < cols; col += 4 * NORMING_THREADS) add(load_quad(row, col, cols));
    }
    if (warp_number() < WARPS) parts[warp_number()] = warp_sum(sum);
    __syncthreads();
    return rsqrtf(__fdividef(warp_sum<WARPS>(parts[lane_number() % WARPS]), (float)cols) + epsilon);
}

/* The vectors of a model, which no kernel writes, for a lane's four columns. */
struct quad_factors {
    float4 norm = {}, bias = {};
    quad_quantizer quantizer;

    DEVICE quad_factors(const op_prepare &op, int col) : quantizer(op.out.channel_scales, col, op.out.cols) {
        if (op.norm) norm = load_quad(floats_in(op.norm), col, op.out.cols);
        if (op.norm_bias) bias = load_quad(floats_in(op.norm_bias), col, op.out.cols);
    }
    DEVICE float4 normed(const op_prepare &op, float4 x, float factor) const {
        return op.norm ? x * factor * norm + bias : x;
    }
    /* For a whole warp. */
    DEVICE void store(const op_prepare &op, int row, int col, float4 x, float factor) const {
        x = normed(op, x, factor);
        if (op.norm) store_quad(row_in(op.out.floats, row, op.out.cols), col, op.out.cols, x);
        if (!op.out.quantized) return;
        quantized_quad q = quantizer.run(x);
        if (col < groups_in(op.out.cols) * GROUP_COLS) q.store(quantized_inputs(op.out), row, col);
    }
};

DEVICE const float *input_of(const op_prepare &op, int row) {
    return row_in(op.in, op.chosen_rows ? ((const int32_t *)op.chosen_rows)[row] : row, op.out.cols);
}

/* For calibration: adds four values of the input of an expert's `down` to its squares. */
DEVICE void count_squares(const expert &e, int col, float4 x) {
    if (!e.squares) return;
    store_quad(floats_in(e.squares), col, e.down.cols, x * x, true);
    if (!col) atomicAdd(floats_in(e.squares) + e.down.cols, 1);
}
