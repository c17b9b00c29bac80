/* Keeps the state of the last conversation, so that a prompt which continues it pays only for what is new. */
#pragma once

#include "base/bytes.h"
#include "state/sequence.h"

/* Templates that drop a reply's reasoning make the next prompt part from the latest state, and recurrent state cannot
 * rewind. A snapshot from before the reply serves then. */
typedef enum { LATEST, SNAPSHOT, N_CACHE_ENTRIES } cache_entry;

typedef struct {
    token_list tokens[N_CACHE_ENTRIES];
    sequence sequences[N_CACHE_ENTRIES];
    sequence drafts[N_CACHE_ENTRIES]; /* the drafter's, which may be shorter */
} prefix_cache;

prefix_cache prefix_cache_new(sequence_pools *pools, sequence_pools *draft_pools);

/* Keeps forks of the sequences, whose committed tokens are the first of `tokens`. */
void prefix_cache_keep(prefix_cache *cache, cache_entry entry, const sequence *s, const sequence *draft,
                       const int32_t *tokens);

/* Gives the empty sequences the longest known start of tokens[0..count), and lets go of what that makes useless. */
void prefix_cache_take(prefix_cache *cache, sequence *s, sequence *draft, const int32_t *tokens, int count);

/* Drops one entry. Returns false if there was none. */
bool prefix_cache_evict(prefix_cache *cache);
