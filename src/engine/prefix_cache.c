#include "engine/prefix_cache.h"

prefix_cache prefix_cache_new(sequence_pools *pools, sequence_pools *draft_pools) {
    return (prefix_cache){.sequences = {sequence_new(pools), sequence_new(pools)},
                          .drafts = {sequence_new(draft_pools), sequence_new(draft_pools)}};
}

static bool drop(prefix_cache *cache, cache_entry entry) {
    bool held = cache->sequences[entry].length > 0;
    token_list_free(&cache->tokens[entry]);
    sequence_clear(&cache->sequences[entry]);
    sequence_clear(&cache->drafts[entry]);
    return held;
}

bool prefix_cache_evict(prefix_cache *cache) { return drop(cache, LATEST) || drop(cache, SNAPSHOT); }

/* Here and below, a failure costs only the reuse. */
void prefix_cache_keep(prefix_cache *cache, cache_entry entry, const sequence *s, const sequence *draft,
                       const int32_t *tokens) {
    if (!s->length) return;
    drop(cache, entry);
    token_list_append(&cache->tokens[entry], tokens, (size_t)s->length);
    if (!sequence_fork(&cache->sequences[entry], s, s->length, NULL)) drop(cache, entry);
    else sequence_fork(&cache->drafts[entry], draft, draft->length, NULL);
}

void prefix_cache_take(prefix_cache *cache, sequence *s, sequence *draft, const int32_t *tokens, int count) {
    for (cache_entry entry = 0; entry < N_CACHE_ENTRIES; entry++) {
        const token_list *known = &cache->tokens[entry];
        int common = 0;
        while (common < MIN(count, (int)known->count) && tokens[common] == known->ids[common]) common++;
        bool whole = common == cache->sequences[entry].length;
        if (common > s->length && (whole || sequence_can_rewind(s)) &&
            sequence_fork(s, &cache->sequences[entry], common, NULL)) {
            const sequence *kept = &cache->drafts[entry];
            sequence_fork(draft, kept,
                          kept->length <= common      ? kept->length
                          : sequence_can_rewind(kept) ? common
                                                      : 0,
                          NULL);
        }
        if (entry == LATEST || !whole) drop(cache, entry);
    }
}
