/* What the files of DeepSeek V4's attention share.
 *
 * Nothing that a pass computes touches the state until all of its rows have attended. Until then each token is a node,
 * and a row finds the token at any position through its lineage: among its ancestors, or else in the state. Both hold
 * the same bits, and sums run in position order, so it makes no difference where a token is found. */
#pragma once

#include "backend/cpu/cpu.h"

/* All that a token leaves in one layer. */
typedef struct {
    int32_t position, page;
    float angles[2 * LATENT_PAIRS]; /* cosine and sine in turn */
    half row[MAX_LATENT_DIM];
    half pooled[N_POOLS][MAX_LATENT_DIM];      /* if it ends a group */
    float inputs[N_POOLS][4 * MAX_LATENT_DIM]; /* values, then gates */
} latent_node;
_Static_assert(sizeof(latent_node) <= LATENT_NODE_BYTES, "a layer's guesses");

/* The shared scratch. */
typedef struct {
    latent_node sure[MAX_PASS_ROWS];        /* by row */
    int32_t chosen[MAX_PASS_ROWS][MAX_TOP]; /* by the indexer, in rising order */
    float scores[MAX_LATENT_CONTEXT / INDEXED_RATIO];
} latent_work;
_Static_assert(sizeof(latent_work) <= SHARED_SCRATCH_BYTES, "scratch");

typedef struct {
    const latent_layer *layer;
    const batch_tree *tree;
    const int32_t *pages;
    latent_node *own, *sure; /* the second is the tree's first */
    int position;
    latent_node *path[MAX_GUESSES];
} lineage;

void lineage_init(lineage *v, const cpu *c, const op_latent *op, int row);

/* For any position in the row's window. */
const half *lineage_row(const lineage *v, int position);
/* For any group that the row sees. */
const half *lineage_pooled_row(const lineage *v, int group);
/* The indexer's keys of one page, as [INDEX_DIM][PAGE_KEYS], in the page or in `spare`. Unseen ones are stale. */
enum { PAGE_KEYS = PAGE_TOKENS / INDEXED_RATIO };
const half *lineage_keys(const lineage *v, int page, half *spare);

/* RoPE on the end of x[0..width); with a `direction` of -1, backwards. */
void latent_turn(float *x, int width, const float *angles, float direction);
/* Rounds a query or key of the indexer, if the layer does that. */
void latent_round_index(const latent_layer *l, float *x);

/* The steps of op_latent, around attention itself. */
void latent_make_nodes(backend *b, const op_latent *op);
void latent_choose_groups(backend *b, const op_latent *op);
void latent_keep_sure_nodes(backend *b, const op_latent *op);
