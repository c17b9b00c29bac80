/* Weight types, and the order in which a matrix's bytes lie.
 *
 * An integer type cuts each row into blocks. A matrix of them is kept in panels of PANEL_ROWS rows, so that one vector
 * load gives the same four bytes of many rows: a panel is its blocks from left to right, and a field at offset o of a
 * block lies at o * PANEL_ROWS, interleaved row by row in units of at most four bytes. Float types stay row by row. */
#pragma once

#include "base/common.h"

enum {
    PANEL_ROWS = 32,
    GROUP_COLS = 64, /* inputs that are rotated together and share an activation scale */
    MAX_BLOCK_COLS = 256,
    MAX_BLOCK_BYTES = 256,
    FP8_BLOCK = 128,
    FP4_BLOCK = 32,
    SCALE_COLS = 16, /* the fewest weights that share a scale in any type */
};

typedef enum {
    WEIGHT_F32,
    WEIGHT_F16,
    WEIGHT_BF16,
    WEIGHT_F8, /* E4M3, to be multiplied by a scale for each block of FP8_BLOCK rows and columns */
    WEIGHT_Q4,
    WEIGHT_Q8,
    WEIGHT_Q4_0, /* from here on, the blocks are a file's own */
    WEIGHT_Q4_1,
    WEIGHT_Q5_0,
    WEIGHT_Q5_1,
    WEIGHT_Q8_0,
    WEIGHT_Q2_K,
    WEIGHT_Q3_K,
    WEIGHT_Q4_K,
    WEIGHT_Q5_K,
    WEIGHT_Q6_K,
    WEIGHT_IQ4_NL,
    WEIGHT_IQ4_XS,
    WEIGHT_MXFP4,
    WEIGHT_FP4, /* MXFP4 as safetensors have it: in column order, with the blocks' last bytes in a tensor apart */
    WEIGHT_IQ2_XXS,
    WEIGHT_IQ2_XS,
    WEIGHT_IQ2_S,
    WEIGHT_IQ3_XXS,
    WEIGHT_IQ3_S,
    WEIGHT_IQ1_S,
    WEIGHT_IQ1_M,
    N_WEIGHT_TYPES,
} weight_type;

/* What every integer type comes down to: weight i is scale[i / SCALE_COLS] * codes[i] - offset[i / SCALE_COLS]. */
typedef struct {
    uint8_t codes[MAX_BLOCK_COLS];
    float scale[MAX_BLOCK_COLS / SCALE_COLS], offset[MAX_BLOCK_COLS / SCALE_COLS];
} decoded_block;

typedef void block_decoder(const uint8_t *block, decoded_block *out);

static inline void block_set_scale(decoded_block *out, int col, int count, float scale, float offset) {
    for (int i = col / SCALE_COLS; i < (col + count) / SCALE_COLS; i++) {
        out->scale[i] = scale;
        out->offset[i] = offset;
    }
}

typedef struct {
    const char *name;
    int block_cols, block_bytes;
    block_decoder *decode; /* NULL for a float type */
    int code_bits;         /* every code is below 2^code_bits */
    uint8_t fields[6];     /* sizes in bytes: 1, 2, or a multiple of 4; then 0 */
} weight_format;

extern const weight_format weight_formats[N_WEIGHT_TYPES];

static inline bool weight_is_float(weight_type type) { return !weight_formats[type].decode; }
bool weight_type_named(const char *name, weight_type *type);

/* Only blocks that are no wider than a group can be padded. */
static inline bool weight_fits(weight_type type, int cols) {
    return weight_formats[type].block_cols <= GROUP_COLS || cols % weight_formats[type].block_cols == 0;
}

/* Integer types pad rows to whole blocks and whole groups, and matrices to whole panels, with zero bytes. */
uint64_t weight_row_bytes(weight_type type, int cols);
uint64_t weight_matrix_bytes(weight_type type, int rows, int cols);

/* Moves one block between its plain form and row `row` of a panel's interleaved block. */
void panel_put_block(weight_type type, uint8_t *panel_block, int row, const uint8_t *block);
void panel_get_block(weight_type type, const uint8_t *panel_block, int row, uint8_t *block);

/* Reads `count` values of a float type. */
void floats_read(weight_type type, const uint8_t *data, size_t count, float *out);

/* Reads one row of a matrix of any type, in panels or `by_rows`. `out` needs room for the row's padding. */
void weight_read_row(weight_type type, const uint8_t *matrix, bool by_rows, int cols, int row, float *out);
