/* Keeps the last finished sequence, so that a prompt which continues it pays only for what is new. */
#pragma once

#include "base/bytes.h"
#include "state/sequence.h"

typedef struct {
    token_list tokens;
    sequence sequence;
} prefix_cache;

/* Takes over the sequence, whose committed tokens are the first of `tokens`, and leaves it empty. */
void prefix_cache_put(prefix_cache *cache, sequence *s, const int32_t *tokens);

/* Moves the longest known start of tokens[0..count) into the empty sequence `s`. */
void prefix_cache_take(prefix_cache *cache, sequence *s, const int32_t *tokens, int count);

/* Returns false if it was empty. */
bool prefix_cache_clear(prefix_cache *cache);
