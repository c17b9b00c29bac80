#include "quant/weights.h"

#include "base/half.h"
#include "quant/gguf_blocks.h"

/* Four bytes hold eight columns, the first four in their low halves; then the scale. */
static void decode_q4(const uint8_t *block, decoded_block *out) {
    for (int i = 0; i < GROUP_COLS; i++) out->codes[i] = block[i / 8 * 4 + i % 4] >> (i & 4) & 15;
    float scale = load_half(block + 32);
    block_set_scale(out, 0, GROUP_COLS, scale, 8 * scale);
}

static void decode_q8(const uint8_t *block, decoded_block *out) {
    memcpy(out->codes, block, GROUP_COLS);
    float scale = load_half(block + 64);
    block_set_scale(out, 0, GROUP_COLS, scale, 128 * scale);
}

const weight_format weight_formats[N_WEIGHT_TYPES] = {
    [WEIGHT_F32] = {.name = "F32", .block_cols = 1, .block_bytes = 4},
    [WEIGHT_F16] = {.name = "F16", .block_cols = 1, .block_bytes = 2},
    [WEIGHT_BF16] = {.name = "BF16", .block_cols = 1, .block_bytes = 2},
    [WEIGHT_F8] = {.name = "F8_E4M3", .block_cols = 1, .block_bytes = 1},
    [WEIGHT_Q4] =
        {.name = "q4", .block_cols = 64, .block_bytes = 34, .decode = decode_q4, .code_bits = 4, .fields = {32, 2}},
    [WEIGHT_Q8] =
        {.name = "q8", .block_cols = 64, .block_bytes = 66, .decode = decode_q8, .code_bits = 8, .fields = {64, 2}},
    [WEIGHT_Q4_0] =
        {.name = "Q4_0", .block_cols = 32, .block_bytes = 18, .decode = decode_q4_0, .code_bits = 4, .fields = {2, 16}},
    [WEIGHT_Q4_1] = {.name = "Q4_1",
                     .block_cols = 32,
                     .block_bytes = 20,
                     .decode = decode_q4_1,
                     .code_bits = 4,
                     .fields = {2, 2, 16}},
    [WEIGHT_Q5_0] = {.name = "Q5_0",
                     .block_cols = 32,
                     .block_bytes = 22,
                     .decode = decode_q5_0,
                     .code_bits = 5,
                     .fields = {2, 4, 16}},
    [WEIGHT_Q5_1] = {.name = "Q5_1",
                     .block_cols = 32,
                     .block_bytes = 24,
                     .decode = decode_q5_1,
                     .code_bits = 5,
                     .fields = {2, 2, 4, 16}},
    [WEIGHT_Q8_0] =
        {.name = "Q8_0", .block_cols = 32, .block_bytes = 34, .decode = decode_q8_0, .code_bits = 8, .fields = {2, 32}},
    [WEIGHT_Q2_K] = {.name = "Q2_K",
                     .block_cols = 256,
                     .block_bytes = 84,
                     .decode = decode_q2_k,
                     .code_bits = 2,
                     .fields = {16, 64, 2, 2}},
    [WEIGHT_Q3_K] = {.name = "Q3_K",
                     .block_cols = 256,
                     .block_bytes = 110,
                     .decode = decode_q3_k,
                     .code_bits = 3,
                     .fields = {32, 64, 12, 2}},
    [WEIGHT_Q4_K] = {.name = "Q4_K",
                     .block_cols = 256,
                     .block_bytes = 144,
                     .decode = decode_q4_k,
                     .code_bits = 4,
                     .fields = {2, 2, 12, 128}},
    [WEIGHT_Q5_K] = {.name = "Q5_K",
                     .block_cols = 256,
                     .block_bytes = 176,
                     .decode = decode_q5_k,
                     .code_bits = 5,
                     .fields = {2, 2, 12, 32, 128}},
    [WEIGHT_Q6_K] = {.name = "Q6_K",
                     .block_cols = 256,
                     .block_bytes = 210,
                     .decode = decode_q6_k,
                     .code_bits = 6,
                     .fields = {128, 64, 16, 2}},
    [WEIGHT_IQ4_NL] = {.name = "IQ4_NL",
                       .block_cols = 32,
                       .block_bytes = 18,
                       .decode = decode_iq4_nl,
                       .code_bits = 8,
                       .fields = {2, 16}},
    [WEIGHT_IQ4_XS] = {.name = "IQ4_XS",
                       .block_cols = 256,
                       .block_bytes = 136,
                       .decode = decode_iq4_xs,
                       .code_bits = 8,
                       .fields = {2, 2, 4, 128}},
    [WEIGHT_MXFP4] = {.name = "MXFP4",
                      .block_cols = 32,
                      .block_bytes = 17,
                      .decode = decode_mxfp4,
                      .code_bits = 5,
                      .fields = {1, 16}},
    [WEIGHT_FP4] = {.name = "FP4",
                    .block_cols = FP4_BLOCK,
                    .block_bytes = 17,
                    .decode = decode_fp4,
                    .code_bits = 5,
                    .fields = {16, 1}},
    [WEIGHT_IQ2_XXS] = {.name = "IQ2_XXS",
                        .block_cols = 256,
                        .block_bytes = 66,
                        .decode = decode_iq2_xxs,
                        .code_bits = 7,
                        .fields = {2, 64}},
    [WEIGHT_IQ2_XS] = {.name = "IQ2_XS",
                       .block_cols = 256,
                       .block_bytes = 74,
                       .decode = decode_iq2_xs,
                       .code_bits = 7,
                       .fields = {2, 64, 8}},
    [WEIGHT_IQ2_S] = {.name = "IQ2_S",
                      .block_cols = 256,
                      .block_bytes = 82,
                      .decode = decode_iq2_s,
                      .code_bits = 7,
                      .fields = {2, 32, 32, 8, 8}},
    [WEIGHT_IQ3_XXS] = {.name = "IQ3_XXS",
                        .block_cols = 256,
                        .block_bytes = 98,
                        .decode = decode_iq3_xxs,
                        .code_bits = 7,
                        .fields = {2, 64, 32}},
    [WEIGHT_IQ3_S] = {.name = "IQ3_S",
                      .block_cols = 256,
                      .block_bytes = 110,
                      .decode = decode_iq3_s,
                      .code_bits = 5,
                      .fields = {2, 64, 8, 32, 4}},
    [WEIGHT_IQ1_S] = {.name = "IQ1_S",
                      .block_cols = 256,
                      .block_bytes = 50,
                      .decode = decode_iq1_s,
                      .code_bits = 4,
                      .fields = {2, 32, 16}},
    [WEIGHT_IQ1_M] = {.name = "IQ1_M",
                      .block_cols = 256,
                      .block_bytes = 56,
                      .decode = decode_iq1_m,
                      .code_bits = 4,
                      .fields = {32, 16, 8}},
};

bool weight_type_named(const char *name, weight_type *type) {
    for (*type = 0; *type < N_WEIGHT_TYPES; ++*type)
        if (!strcmp(name, weight_formats[*type].name)) return true;
    return false;
}

uint64_t weight_row_bytes(weight_type type, int cols) {
    const weight_format *format = &weight_formats[type];
    if (format->decode) cols = ROUND_UP(cols, GROUP_COLS);
    return (uint64_t)CEIL_DIV(cols, format->block_cols) * (uint64_t)format->block_bytes;
}

uint64_t weight_matrix_bytes(weight_type type, int rows, int cols) {
    return weight_row_bytes(type, cols) * (uint64_t)(weight_is_float(type) ? rows : ROUND_UP(rows, PANEL_ROWS));
}

static inline void move_block(weight_type type, uint8_t *panel_block, int row, uint8_t *block, bool into_panel) {
    int at = 0;
    for (const uint8_t *field = weight_formats[type].fields; *field; field++) {
        for (int unit = MIN(*field, 4), end = at + *field; at < end; at += unit) {
            uint8_t *slot = panel_block + at * PANEL_ROWS + row * unit;
            uint8_t *to = into_panel ? slot : block + at, *from = into_panel ? block + at : slot;
            if (unit == 4) memcpy(to, from, 4);
            else {
                to[0] = from[0];
                to[unit - 1] = from[unit - 1];
            }
        }
    }
}

void panel_put_block(weight_type type, uint8_t *panel_block, int row, const uint8_t *block) {
    move_block(type, panel_block, row, (uint8_t *)block, true);
}

void panel_get_block(weight_type type, const uint8_t *panel_block, int row, uint8_t *block) {
    move_block(type, (uint8_t *)panel_block, row, block, false);
}

void floats_read(weight_type type, const uint8_t *data, size_t count, float *out) {
    if (type == WEIGHT_F32) memcpy(out, data, count * sizeof *out);
    else if (type == WEIGHT_F8) /* its bits are those of an f16 that is 256 times too small */
        for (size_t i = 0; i < count; i++)
            out[i] = half_to_float((half)((data[i] & 0x80) << 8 | (data[i] & 0x7F) << 7)) * 256;
    else if (type == WEIGHT_F16)
        for (size_t i = 0; i < count; i++) out[i] = load_half(data + 2 * i);
    else
        for (size_t i = 0; i < count; i++) out[i] = float_from_bits((uint32_t)load_u16(data + 2 * i) << 16);
}

void weight_read_row(weight_type type, const uint8_t *matrix, bool by_rows, int cols, int row, float *out) {
    const weight_format *format = &weight_formats[type];
    uint64_t row_bytes = weight_row_bytes(type, cols);
    if (weight_is_float(type)) {
        floats_read(type, matrix + (uint64_t)row * row_bytes, (size_t)cols, out);
        return;
    }
    int together = by_rows ? 1 : PANEL_ROWS;
    const uint8_t *at = matrix + (uint64_t)(row - row % together) * row_bytes;
    for (int col = 0; col < ROUND_UP(cols, GROUP_COLS);
         col += format->block_cols, at += format->block_bytes * together) {
        uint8_t block[MAX_BLOCK_BYTES];
        decoded_block decoded;
        if (!by_rows) panel_get_block(type, at, row % PANEL_ROWS, block);
        format->decode(by_rows ? at : block, &decoded);
        for (int i = 0; i < format->block_cols; i++)
            out[col + i] = decoded.scale[i / SCALE_COLS] * (float)decoded.codes[i] - decoded.offset[i / SCALE_COLS];
    }
}
