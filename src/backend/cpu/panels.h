/* One panel of a matrix of any type, times prepared inputs: what all the matmuls are made of. */
#pragma once

#include "backend/cpu/cpu.h"

/* Where a token's first input group lies; its others follow TILE_TOKENS apart. */
static inline input_group *groups_of(const activations *in, int token) {
    int groups = CEIL_DIV(in->cols, GROUP_COLS);
    return (input_group *)in->quantized + (token - token % TILE_TOKENS) * groups + token % TILE_TOKENS;
}

static inline int panel_count(const matrix *m) { return CEIL_DIV(m->rows, PANEL_ROWS); }
static inline int panel_height(const matrix *m, int panel) { return MIN(PANEL_ROWS, m->rows - panel * PANEL_ROWS); }

/* Rounds one token's floats into its groups. */
void quantize_token(const kernels *k, const activations *out, int token, const float *x, const float *channel_scales);

/* A panel, and what its thread is likely to read after it, which is fetched meanwhile. */
typedef struct {
    const matrix *matrix;
    int number;
    int first, end;       /* the run of panels that it is part of */
    const void *next_run; /* where the next one begins; NULL if it follows in memory */
} panel_in_run;

static inline const uint8_t *panel_data(const matrix *m, int panel) {
    return (const uint8_t *)m->data + matrix_row_bytes(m) * (uint64_t)(panel * PANEL_ROWS);
}

static inline panel_in_run lone_panel(const matrix *m, int number) {
    return (panel_in_run){.matrix = m, .number = number, .end = panel_count(m)};
}

/* out[0..count) = the panel times tokens first..first + count, plus the bias. */
void panel_matmul(const cpu *c, panel_sums *out, panel_in_run panel, const activations *in, int first, int count);

/* Sets, or adds to, the panel's columns of out[tokens][m->rows]. */
void panel_store(buffer *out, const matrix *m, int panel, panel_sums *sums, int tokens, bool add);

/* One panel of op_gated, given the gate's. The up projection's run is followed by `next_up`, which may be NULL. */
void panel_gated(const cpu *c, panel_sums *scratch, const op_gated *op, panel_in_run panel, const void *next_up);
