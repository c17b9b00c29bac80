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

/* out[0..count) = the panel times tokens first..first + count, plus the bias. */
void panel_matmul(const cpu *c, panel_sums *out, const matrix *m, int panel, const activations *in, int first,
                  int count);

/* Sets, or adds to, the panel's columns of out[tokens][m->rows]. */
void panel_store(buffer *out, const matrix *m, int panel, panel_sums *sums, int tokens, bool add);

/* One panel of op_gated. */
void panel_gated(const cpu *c, panel_sums *scratch, const op_gated *op, int panel);
