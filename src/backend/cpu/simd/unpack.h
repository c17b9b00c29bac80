/* Each integer type's way from a panel's block to a tile, for LANES rows at once. */
#pragma once

/* Rows first..first + LANES of one block, and the place in the tile where they go. */
typedef struct {
    const uint8_t *block;
    weight_tile *tile;
    int first, col;
} unpacking;

/* The fields at byte `at` of the block. */
INLINE ints field_word(unpacking u, int at) { return i_load(u.block + at * PANEL_ROWS + 4 * u.first); }
INLINE floats field_half(unpacking u, int at) { return f_load_halves(u.block + at * PANEL_ROWS + 2 * u.first); }

INLINE void put_codes(unpacking u, int col, ints codes) { i_store(u.tile->codes[(u.col + col) / 4][u.first], codes); }

INLINE void put_scale(unpacking u, int span, int col, floats scale, floats offset) {
    f_store(&u.tile->scale[(u.col + col) / span][u.first], scale);
    f_store(&u.tile->offset[(u.col + col) / span][u.first], offset);
}

INLINE void unpack_q4(unpacking u) {
    EACH (i, 16) put_codes(u, 4 * i, byte_bits(field_word(u, i / 2 * 4), i % 2 * 4, 4));
    floats scale = field_half(u, 32);
    EACH (i, 2) put_scale(u, 32, 32 * i, scale, scale * 8.0f);
}

INLINE void unpack_q8(unpacking u) {
    EACH (i, 16) put_codes(u, 4 * i, field_word(u, 4 * i));
    floats scale = field_half(u, 64);
    EACH (i, 2) put_scale(u, 32, 32 * i, scale, scale * 128.0f);
}

static void unpack(weight_tile *out, weight_type type, const uint8_t *panel_blocks, int groups) {
    const weight_format *format = &weight_formats[type];
    unpacking u = {.block = panel_blocks, .tile = out};
    for (; u.col < groups * GROUP_COLS; u.col += format->block_cols, u.block += format->block_bytes * PANEL_ROWS) {
        for (u.first = 0; u.first < PANEL_ROWS; u.first += LANES) {
            switch (type) {
            case WEIGHT_Q4: unpack_q4(u); break;
            case WEIGHT_Q8: unpack_q8(u); break;
            default: break;
            }
        }
    }
}
