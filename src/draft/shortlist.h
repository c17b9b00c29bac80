/* A drafter's output head, cut down to the tokens that are worth guessing: the first of the vocabulary, which
 * byte-pair encoding orders by frequency, and a ring of rarer ones that the text or the target has brought up. */
#pragma once

#include "model/model.h"

enum { SHORTLIST_RING = 2048 };

typedef struct {
    backend *backend;
    matrix whole, *list;
    int n_common, ring_size, next;
    int32_t ring[SHORTLIST_RING];
    bool *listed; /* by token */
    buffer *newcomers;
} shortlist;

/* Makes the drafter's head, after its own norm, a shortlist of `head`. With no ring it needs no memory. */
bool shortlist_attach(shortlist *s, model *drafter, const projection *head, bool with_ring, weft_error *err);
void shortlist_admit(shortlist *s, const int32_t *tokens, int count);

static inline int32_t shortlist_token(const shortlist *s, int row) {
    return row < s->n_common ? row : s->ring[row - s->n_common];
}

/* As model_read_top, for a pass of the drafter. */
bool shortlist_read_top(const shortlist *s, model *drafter, candidate (*out)[TOP_CANDIDATES], int n_rows);
