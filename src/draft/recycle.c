#include "draft/recycle.h"

#include <math.h>
#include <stdlib.h>

enum { ENTRIES = 1 << 16, KEPT = 7, LONGEST_KEY = 3, MEMORY = 4 };

/* The mean shares of the candidates after one n-gram. */
typedef struct {
    uint32_t key, count;
    candidate best[KEPT];
} entry;

struct recycler {
    entry entries[ENTRIES]; /* by hash; a newcomer evicts */
};

recycler *recycler_new(void) { return calloc(1, sizeof(recycler)); }

static size_t place_of(const int32_t *end, int order, uint32_t *key) {
    uint64_t hash = hash_bytes(end - order, (size_t)order * sizeof *end);
    *key = (uint32_t)(hash >> 32);
    return hash % ENTRIES;
}

/* Moves the shares towards those of `news` by `weight`, and keeps the largest. */
static void blend(candidate kept[KEPT], const candidate news[KEPT], float weight) {
    candidate all[2 * KEPT];
    int n = KEPT;
    for (int i = 0; i < KEPT; i++) all[i] = (candidate){kept[i].score * (1 - weight), kept[i].token};
    for (int i = 0; i < KEPT; i++) {
        int at = 0;
        while (at < n && all[at].token != news[i].token) at++;
        if (at == n) all[n++] = (candidate){0, news[i].token};
        all[at].score += news[i].score * weight;
    }
    for (int i = 0; i < KEPT; i++) {
        int best = 0;
        for (int j = 1; j < n; j++)
            if (all[j].score > all[best].score) best = j;
        kept[i] = all[best];
        all[best] = all[--n];
    }
}

void recycler_learn(recycler *r, const int32_t *text, int length, const candidate best[TOP_CANDIDATES]) {
    candidate shares[KEPT];
    float total = 0;
    for (int i = 0; i < TOP_CANDIDATES; i++) total += expf(best[i].score - best[0].score);
    if (!isfinite(total)) return;
    for (int i = 0; i < KEPT; i++) shares[i] = (candidate){expf(best[i].score - best[0].score) / total, best[i].token};
    for (int order = 1; order <= MIN(LONGEST_KEY, length); order++) {
        uint32_t key;
        entry *e = &r->entries[place_of(text + length, order, &key)];
        if (e->key != key) *e = (entry){.key = key};
        e->count = MIN(e->count + 1, MEMORY);
        blend(e->best, shares, 1 / (float)e->count);
    }
}

void recycler_offer(const recycler *r, const int32_t *text, int length, offers *o, int parent) {
    candidate shares[KEPT] = {0};
    float support = 0;
    for (int order = 1; order <= MIN(LONGEST_KEY, length); order++) {
        uint32_t key;
        const entry *e = &r->entries[place_of(text + length, order, &key)];
        if (e->key != key || !e->count) continue;
        float weight = (float)(order * order) * sqrtf((float)e->count);
        blend(shares, e->best, weight / (support += weight));
    }
    for (int i = 0; i < KEPT && shares[i].score > 0.005f; i++) {
        offer *child = offers_add(o, parent, shares[i].token, SOURCE_RECYCLED);
        if (!child) return;
        child->evidence[RECYCLED_OFFERED] = 1;
        child->evidence[RECYCLED_SHARE] = logf(shares[i].score);
        child->evidence[RECYCLED_SUPPORT] = logf(support);
    }
}
