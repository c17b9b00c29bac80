/* The blocks that layers are made of. Each reads the residual stream and adds its result to it. */
#pragma once

#include "backend/ops.h"

typedef struct model model;
typedef struct loader loader;

/* Matrices that read the same input, and so share its norm, its channel scales and its rounding. */
typedef struct {
    const char *name; /* of the first matrix */
    int layer;        /* -1 for the embedding, n_layers for the head */
    buffer *norm, *channel_scales;
    int n_matrices;
    matrix matrices[MAX_PRODUCTS];
    matrix remainder; /* of the head in q4: what the first rounding left */
    buffer *squares;  /* if set, passes add their inputs' squares to it */
} projection;

typedef struct {
    projection qkv, output;
    buffer *q_norm, *k_norm;
    uint64_t page_offset;
} attention_weights;

typedef struct {
    projection gate_up, down;
} mlp_weights;

typedef struct {
    attention_weights attention;
    mlp_weights mlp;
} layer;

/* A pass's working memory, for MAX_PASS_ROWS rows. */
typedef struct {
    batch batch;
    buffer *outputs, *moves;
    buffer *residual, *normed, *rounded, *angles;
    buffer *products[MAX_PRODUCTS], *mixed; /* a block's first products, and the input of its last */
    buffer *logits;
} scratch;

/* Enqueues the norm, scales and rounding of `in` for this projection. `chosen_rows` may be NULL. */
activations projection_prepare(model *m, const projection *p, buffer *in, buffer *chosen_rows, int n_rows);

kv_layer attention_cache(const model *m, const attention_weights *w);

void attention_load(loader *l, attention_weights *w);
void attention_run(model *m, const batch *b, const attention_weights *w);

void mlp_load(loader *l, mlp_weights *w);
void mlp_run(model *m, const batch *b, const mlp_weights *w);
