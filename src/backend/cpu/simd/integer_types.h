/* What the kernels of integer matmuls are written over. A weight_kind is a constant wherever they are inlined, so each
 * type gets loops of its own. */
#pragma once

/* Up to TILE_COLS columns of a panel, unpacked. The scales and offsets have an entry for each span. */
typedef struct {
    _Alignas(64) uint8_t codes[TILE_COLS / 4][PANEL_ROWS][4];
    float scale[TILE_COLS / SCALE_COLS][PANEL_ROWS], offset[TILE_COLS / SCALE_COLS][PANEL_ROWS];
} weight_tile;

/* Rows first..first + LANES of a block, from its column `col` on. */
typedef struct {
    const uint8_t
        *words; /* where those rows would have their first word, which makes most addresses constant offsets */
    weight_tile *tile;
    ptrdiff_t first;
    unsigned col;
} place;

typedef struct {
    ints words[2];
} eight_codes;

/* The codes from column p.col + col on. Only p.col, a multiple of the type's period, is unknown to the compiler. */
typedef eight_codes codes_reader(place p, int col);
/* Puts the scales of a whole block into the tile, from this span on. */
typedef void scales_unpacker(place p, int span);

typedef struct {
    int bits; /* every code is below 2^bits */
    int span; /* columns that share a scale */
    /* A weight is its scale times its code less 2^(bits - 1). If not, the tile has offsets to subtract. */
    bool centred;
    int block_cols, block_bytes;
    int period;   /* the columns after which the codes lie in the same way again; whole groups */
    int scale_at; /* the place of a block's one f16 scale, or IN_TILE */
    codes_reader *codes;
} weight_kind;

enum { IN_TILE = -1 };

/* Sums of integer matmuls, for each token and vector of rows. */
typedef ints dot_sums[TILE_TOKENS][PANEL_VECTORS];

INLINE place rows_below(place p, int vectors) {
    p.words += vectors * VECTOR_BYTES;
    p.first += vectors * LANES;
    return p;
}

INLINE eight_codes codes_of(weight_kind KIND, place p, int vector, int col) {
    return KIND.codes(rows_below(p, vector), col);
}

/* What sums start from, to cancel the zero of a centred span from `col` on. It is for a zero of 8. */
INLINE int32_t start_of(weight_kind KIND, const input_group *x, int col) {
    return KIND.span == 64 ? x->start64 : KIND.span == 32 ? x->starts32[col / 32] : x->starts16[col / 16];
}
