#include "kv/batch.h"

#include <assert.h>
#include <stdlib.h>

enum { PATH_BYTES = MAX_TREE_ROWS * MAX_DRAFTS };

bool batch_writer_init(batch_writer *w, device *d, int max_rows, const kv_pools *pools, weft_error *err) {
    *w = (batch_writer){.buffers = {.device = d},
                        .max_rows = max_rows,
                        .rows = calloc((size_t)max_rows, sizeof *w->rows),
                        .walk = calloc((size_t)max_rows, sizeof *w->walk),
                        .paths = calloc(PATH_BYTES, 1)};
    if (!w->rows || !w->walk || !w->paths) return FAIL_MEMORY(err);
    batch *b = &w->empty;
    uint64_t table_bytes = sizeof(int32_t) * (uint64_t)kv_context_pages(pools->context);
    return (b->rows = buffer_set_allocate(&w->buffers, sizeof *w->rows * (uint64_t)max_rows, err)) &&
           (b->walk = buffer_set_allocate(&w->buffers, sizeof *w->walk * (uint64_t)max_rows, err)) &&
           (b->trees = buffer_set_allocate(&w->buffers, sizeof(batch_tree) * MAX_TREE_ROWS, err)) &&
           (b->pages = buffer_set_allocate(&w->buffers, table_bytes * MAX_TREE_ROWS, err)) &&
           (w->window_pages =
                buffer_set_allocate(&w->buffers, table_bytes * (pools->window ? MAX_TREE_ROWS : 1), err)) &&
           (b->paths = buffer_set_allocate(&w->buffers, PATH_BYTES, err));
}

void batch_writer_free(batch_writer *w) {
    buffer_set_free(&w->buffers);
    free(w->rows);
    free(w->walk);
    free(w->paths);
}

/* ---- The walk ---- */

/* Node 0 stands for the parents of all roots, and node i + 1 for the tree's draft row i. A link of 0 means none. */
typedef struct {
    int16_t size, first_child, next_sibling, largest_child;
} tree_links;

typedef struct {
    tree_links links[1 + MAX_DRAFTS];
    int first_row;
    walk_step *next;
} walker;

static void walk_children(walker *w, int parent, int level);

static void walk_subtree(walker *w, int node, int level, int flags) {
    if (w->links[node].first_child) flags |= WALK_HAS_CHILDREN;
    *w->next++ =
        (walk_step){.row = (int16_t)(w->first_row + node - 1), .level = (uint8_t)level, .flags = (uint8_t)flags};
    walk_children(w, node, level + !(flags & WALK_LAST_SIBLING));
}

/* A child that is not the last has under half of its parent's descendants, which bounds the levels. */
static void walk_children(walker *w, int parent, int level) {
    int flags = parent ? 0 : WALK_ROOT, last = w->links[parent].largest_child;
    for (int child = w->links[parent].first_child; child; child = w->links[child].next_sibling) {
        if (child == last) continue;
        walk_subtree(w, child, level, flags);
        if (w->links[child].first_child) flags |= WALK_FOLLOWS_SUBTREE;
    }
    if (last) walk_subtree(w, last, level, flags | WALK_LAST_SIBLING);
}

/* `earlier` draft tokens were waiting before this tree. */
static void plan_walk(const token_tree *t, int earlier, walk_step *out) {
    walker w = {.first_row = t->n_committing, .next = out + t->n_committing};
    for (int child = t->n_drafts; child > 0; child--) {
        tree_links *parent = &w.links[MAX(t->parents[child - 1] - earlier, -1) + 1];
        parent->size = (int16_t)(parent->size + ++w.links[child].size);
        w.links[child].next_sibling = parent->first_child;
        parent->first_child = (int16_t)child;
        if (!parent->largest_child || w.links[child].size > w.links[parent->largest_child].size)
            parent->largest_child = (int16_t)child;
    }
    walk_children(&w, 0, 0);
}

/* ---- Rows ---- */

/* Adds the tree's nodes to its sequence, and describes them from rows[first_row] on. `n_path_bytes` counts the paths so
 * far. */
static void add_rows(batch_writer *w, const token_tree *t, int number, int first_row, int *n_path_bytes) {
    sequence *s = t->sequence;
    batch_row *row = w->rows + first_row;
    if (t->n_committing) s->n_drafts = 0;
    assert(s->n_drafts + t->n_drafts <= MAX_DRAFTS);
    if (t->n_drafts) plan_walk(t, s->n_drafts, w->walk + first_row);
    for (int i = 0; i < t->n_committing; i++, s->length++)
        *row++ = (batch_row){.token = t->tokens[i], .position = s->length, .slot = s->length, .tree = number};
    for (int i = 0; i < t->n_drafts; i++) {
        int draft = s->n_drafts++;
        assert(t->parents[i] >= -1 && t->parents[i] < draft);
        s->parents[draft] = t->parents[i];
        int depth = sequence_draft_depth(s, draft);
        assert(*n_path_bytes + depth <= PATH_BYTES);
        *row++ = (batch_row){.token = t->tokens[t->n_committing + i],
                             .position = s->length + depth - 1,
                             .slot = s->length + draft,
                             .tree = number,
                             .path = *n_path_bytes};
        *n_path_bytes += depth;
        for (uint8_t *at = w->paths + *n_path_bytes; draft >= 0; draft = s->parents[draft]) *--at = (uint8_t)draft;
    }
}

static void write_page_table(batch_writer *w, const sequence *s, int first) {
    device *d = w->buffers.device;
    uint64_t start = sizeof *s->pages * (uint64_t)first, size = sizeof *s->pages * (uint64_t)s->n_pages;
    device_write(d, buffer_at(w->empty.pages, start), s->pages, size);
    if (s->pools->window) device_write(d, buffer_at(w->window_pages, start), s->window_pages, size);
}

static void write_rows(batch_writer *to, const batch_writer *from, const batch *b, const batch_tree *trees,
                       int n_path_bytes) {
    device *d = to->buffers.device;
    memmove(to->rows, from->rows, sizeof *to->rows * (size_t)b->n_rows);
    to->furthest_position = 0;
    for (int row = 0; row < b->n_rows; row++)
        to->furthest_position = MAX(to->furthest_position, to->rows[row].position);
    device_write(d, to->empty.rows, to->rows, sizeof *to->rows * (uint64_t)b->n_rows);
    device_write(d, to->empty.trees, trees, sizeof *trees * (uint64_t)b->n_trees);
    if (!n_path_bytes) return;
    device_write(d, to->empty.walk, from->walk, sizeof *from->walk * (uint64_t)b->n_rows);
    /* Whole words are the fastest to write. */
    device_write(d, to->empty.paths, from->paths, (uint64_t)ROUND_UP(n_path_bytes, 4));
}

batch batch_write(batch_writer *w, const token_tree *trees, int n_trees, int first_draft) {
    batch b = w->empty;
    batch_tree described[MAX_TREE_ROWS];
    int n_pages = 0, n_drafts = first_draft, n_path_bytes = 0;
    assert(n_trees <= MAX_TREE_ROWS);
    for (; b.n_trees < n_trees; b.n_trees++) {
        const token_tree *t = &trees[b.n_trees];
        sequence *s = t->sequence;
        int n_rows = t->n_committing + t->n_drafts;
        assert(n_rows > 0 && b.n_rows + n_rows <= w->max_rows);
        /* Recurrent layers find earlier draft tokens by their number in the batch, which so must stay the same. */
        assert(t->n_committing || !s->n_drafts || sequence_can_rewind(s) ||
               (drafts_are_kept(w, s) && !s->first_draft && n_trees == 1));
        add_rows(w, t, b.n_trees, b.n_rows, &n_path_bytes);
        described[b.n_trees] = (batch_tree){.first_row = b.n_rows,
                                            .n_rows = n_rows,
                                            .n_committing = t->n_committing,
                                            .n_committed = s->length,
                                            .n_drafts = s->n_drafts,
                                            .first_draft = n_drafts,
                                            .first_page = n_pages,
                                            .state = s->state};
        s->draft_batch = w->n_batches + 1;
        s->first_draft = n_drafts;
        for (batch_writer *to = w; to; to = to->mirror) write_page_table(to, s, n_pages);
        /* Every sequence of this pass has its pages, so only later work can get the ones that it gives back. */
        sequence_slide_window(s);
        b.n_rows += n_rows;
        n_pages += s->n_pages;
        n_drafts += s->n_drafts;
        assert(sequence_can_rewind(s) || n_drafts <= MAX_TREE_ROWS);
    }
    w->n_batches++;
    for (batch_writer *to = w; to; to = to->mirror) write_rows(to, w, &b, described, n_path_bytes);
    return b;
}

batch batch_write_readers(batch_writer *w, const sequence *s, const int32_t *tokens, int count) {
    device *d = w->buffers.device;
    batch b = w->empty;
    batch_tree described[MAX_TREE_ROWS];
    assert(s->length > 0 && count <= MIN(MAX_TREE_ROWS, w->max_rows));
    b.n_rows = b.n_trees = count;
    for (int i = 0; i < count; i++) {
        w->rows[i] = (batch_row){.token = tokens[i], .position = s->length - 1, .slot = s->length - 1, .tree = i};
        described[i] = (batch_tree){.first_row = i, .n_rows = 1, .n_committing = 1, .n_committed = s->length};
    }
    uint64_t table_size = sizeof *s->pages * (uint64_t)CEIL_DIV(s->length, PAGE_TOKENS);
    device_write(d, b.pages, s->pages, table_size);
    if (s->pools->window) device_write(d, w->window_pages, s->window_pages, table_size);
    device_write(d, b.rows, w->rows, sizeof *w->rows * (uint64_t)count);
    device_write(d, b.trees, described, sizeof *described * (uint64_t)count);
    w->furthest_position = s->length;
    return b;
}
