#include "engine/prefix_cache.h"

bool prefix_cache_clear(prefix_cache *cache) {
    bool held = cache->sequence.length > 0;
    token_list_free(&cache->tokens);
    sequence_clear(&cache->sequence);
    return held;
}

void prefix_cache_put(prefix_cache *cache, sequence *s, const int32_t *tokens) {
    if (s->length > 0) {
        prefix_cache_clear(cache);
        token_list_append(&cache->tokens, tokens, (size_t)s->length);
        if (!sequence_fork(&cache->sequence, s, s->length, NULL)) prefix_cache_clear(cache);
    }
    sequence_clear(s);
}

void prefix_cache_take(prefix_cache *cache, sequence *s, const int32_t *tokens, int count) {
    int common = 0;
    while (common < MIN(count, (int)cache->tokens.count) && tokens[common] == cache->tokens.ids[common]) common++;
    sequence_fork(s, &cache->sequence, common, NULL); /* a failure costs only the reuse */
    prefix_cache_clear(cache);
}
