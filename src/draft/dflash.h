/* DFlash: a few Qwen3 layers that fill in a block of masked positions in one pass. Their context is keys and values
 * made straight from the target's tapped layers. Weaver builds on these functions. */
#pragma once

#include "draft/drafter.h"

enum { MAX_BLOCK = 64 };

/* A kind's own struct begins with this one. */
typedef struct {
    int block_size;
    int32_t mask_token;
    projection context;
    buffer *context_norm;
    answer marginals[MAX_BLOCK - 1];
} dflash;

/* Fills d->model, the taps, and the dflash at d->own. */
bool dflash_load(drafter *d, const checkpoint *files, const model_options *options, weft_error *err);
bool dflash_follow(drafter *d, draft_state *s, const int32_t *tokens, int n);

/* Follows, and runs a block as deep as d->depth_limit, which it lowers to what it can do. The model's scratch then
 * holds the logits and the normed states of the positions after the root. */
bool dflash_run_block(drafter *d, draft_state *s, const int32_t *tokens, int n);
