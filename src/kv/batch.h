/* Turns token trees into the batch that backends read (backend/batch.h). */
#pragma once

#include "kv/sequence.h"

/* Owns the buffers of a batch, and the host's memory in which one is put together. */
typedef struct batch_writer {
    struct batch_writer *mirror; /* on the next stage's device; batch_write gives it the same batch */
    buffer_set buffers;
    batch empty;
    buffer *window_pages; /* stands in for batch.pages in sliding-window layers */
    int max_rows;
    batch_row *rows;
    walk_step *walk;
    uint8_t *paths;
    uint64_t n_batches;
    int furthest_position; /* of any row of the last batch */
} batch_writer;

/* Call batch_writer_free whatever the result. */
bool batch_writer_init(batch_writer *w, device *d, int max_rows, const kv_pools *pools, weft_error *err);
void batch_writer_free(batch_writer *w);

/* Records the trees' nodes in their sequences, whose slots must be reserved, and writes the batch. Its buffers last
 * until the next call. Its draft tokens are numbered from `first_draft` on. */
batch batch_write(batch_writer *w, const token_tree *trees, int n_trees, int first_draft);

/* A batch whose rows only read the sequence's committed tokens. Each row is a tree of its own, which passes for the
 * last of those tokens. */
batch batch_write_readers(batch_writer *w, const sequence *s, const int32_t *tokens, int count);

/* Layers with fixed-size state keep the draft tokens of the last batch only, unless a pipeline gives each of its
 * batches numbers of its own, which this does not know of. */
static inline bool drafts_are_kept(const batch_writer *w, const sequence *s) {
    return sequence_can_rewind(s) || s->draft_batch == w->n_batches;
}
