/* A drafter: weights that predict what the target would say after a path of tokens.
 *
 * A round begins with a query for the root, and goes on with queries for children of the nodes already queried. Each
 * query gives the best candidates for the next token. A drafter can only lose time, so when one fails it falls silent
 * for that sequence and nobody is told. */
#pragma once

#include "draft/shortlist.h"
#include "model/family.h"
#include "sample/logits.h"

enum {
    MAX_QUERIES = MAX_DRAFTS,    /* in a round */
    MAX_STEP_QUERIES = 64,       /* in one call of drafter_ask */
    MAX_WAITING = MAX_TREE_ROWS, /* tapped rows of one sequence, and the rows of a drafter's pass */
    TOP_CANDIDATES = 16,
    NO_SLOT = -1,
};

typedef struct {
    int32_t token;
    int32_t parent; /* an earlier query; -1 for the root */
    int depth;
} draft_query;

typedef candidate candidates[TOP_CANDIDATES]; /* logits, best first */

/* What a drafter knows of one conversation. It may lag behind the target, and catches up when it is next asked. */
typedef struct {
    const sequence *target;
    sequence sequence;
    int32_t drafted[MAX_DRAFTS]; /* the sequence's draft tokens */
    int slot, n_waiting;         /* where the target's tapped rows wait until the drafter takes them in, and how many */
    bool lost;
} draft_state;

typedef struct drafter drafter;

typedef struct {
    const checkpoint *main;   /* for an MTP head, most often the target's own */
    const checkpoint *weaver; /* may be NULL */
} drafter_files;

typedef struct {
    model_options weights;
    kv_size kv;
    int target_rows; /* the most rows of a pass of the target */
} drafter_options;

/* In follow and begin, `tokens` are the n + 1 from the sequence's length on, and the first n rows that wait are theirs.
 */
typedef struct {
    const char *name;
    /* Sets d->model, and what else the kind needs. drafter_load then makes the model's executor. */
    bool (*load)(drafter *d, const drafter_files *files, const model_options *options, weft_error *err);
    /* Takes n committed tokens into the sequence. NULL if the kind has none, and needs only the last tapped row. */
    bool (*follow)(drafter *d, draft_state *s, const int32_t *tokens, int n);
    /* Follows, and gives the candidates after the root, tokens[n]. May lower d->depth_limit. */
    bool (*begin)(drafter *d, draft_state *s, const int32_t *tokens, int n, candidates *out);
    /* Gives the candidates for d->queries[first..first + count). */
    bool (*ask)(drafter *d, draft_state *s, int first, int count, candidates *out);
} drafter_kind;

extern const drafter_kind small_model_drafter, mtp_drafter, dflash_drafter, weaver_drafter, dflash2_drafter,
    dspark_drafter, assistant_drafter;

struct drafter {
    const drafter_kind *kind;
    const model *target;
    device *device;
    model *model;
    executor *executor; /* has the conversations' sequences */
    struct {
        model *model;
        executor *executor;
        sequence sequence;      /* of the round in progress */
    } adapter;                  /* a second model that corrects the first; only Weaver has one */
    void *own;                  /* the kind's, in `memory` */
    const int32_t *head_tokens; /* if it has a vocabulary of its own, the target's token for each row of its head */
    shortlist shortlist;
    logit_reader reader;

    taps taps; /* to pass to the target */
    page_pool waiting;
    buffer *accepted_rows;

    /* The round in progress. */
    draft_query queries[MAX_QUERIES];
    int n_queries, depth_limit; /* queries are less deep than the limit */

    buffer_set buffers;
    arena memory;
};

/* Whether it reads the target's activations for every token, and so cannot catch up with a text once that is computed.
 */
static inline bool drafter_needs_all_taps(const drafter *d) { return d->taps.count && d->kind->follow; }

/* Or DeepSeek V4's DSpark, which lies in the same place. */
bool has_mtp_head(const checkpoint *source);

/* Chooses the kind by the files. The files and the target must outlive the drafter, which shares the target's device.
 */
drafter *drafter_load(const model *target, const drafter_files *files, const drafter_options *options, weft_error *err);
/* Clear its draft states first. Accepts NULL. */
void drafter_free(drafter *d);

/* ---- One conversation. These accept NULL for no drafter. `length` is the target's, and tokens[length] must be known
 * except in drafter_accept. ---- */

/* The target's sequence must stay where it is. */
draft_state draft_state_new(drafter *d, const sequence *target);
void draft_state_clear(drafter *d, draft_state *s);
/* The target has just committed these rows of its last pass, which had d->taps. */
void drafter_accept(drafter *d, draft_state *s, const int32_t *tokens, int length, const int32_t *rows, int n_rows);
/* Does now what the next round would have to: the `n_new` tokens that the target has just computed, and a bounded
 * number of older ones, so that a drafter far behind never makes one step long. */
void drafter_catch_up(drafter *d, draft_state *s, const int32_t *tokens, int length, int n_new);
/* Leaves all that it knows in the sequence, which can then be forked. */
void drafter_settle(drafter *d, draft_state *s, const int32_t *tokens, int length);

/* In a crowd, settles and frees the last slot for the next sequence, which would else lose its drafter for good. */
void drafter_give_way(drafter *d, draft_state *s, const int32_t *tokens, int length);

/* Begins a round whose root is tokens[length]. False if the drafter has nothing to say. */
bool drafter_begin(drafter *d, draft_state *s, const int32_t *tokens, int length, int depth_limit, candidates *out);
/* The queries get the numbers from d->n_queries on. */
bool drafter_ask(drafter *d, draft_state *s, const draft_query *queries, int count, candidates *out);

/* A round that follows the drafter's own best candidates to `depth`, one query at a time. */
bool drafter_rehearse(drafter *d, draft_state *s, const int32_t *tokens, int length, int depth);

/* ---- For the kinds ---- */

/* Fails, naming both shapes, unless they agree. `what` is the drafter's kind for a person. */
bool drafter_check_fit(const drafter *d, const char *what, int hidden, int n_layers, int vocabulary, weft_error *err);

/* The sequence's tapped rows that wait, as [rows][taps][hidden]. */
buffer *waiting_rows(const drafter *d, const draft_state *s);

/* Runs the pass on d->executor with the shortlist as its head, and gives the best tokens of its outputs. */
bool drafter_predict(drafter *d, pass *p, candidates *out);

/* For the pass_input of a kind that joins each row's token with an earlier state. */
typedef struct {
    const drafter *drafter;
    buffer *states;
    buffer *rows; /* which state each row takes; NULL for the first ones */
} state_input;

/* A pass over queries as draft tokens of a sequence. Query `skipped` is the sequence's draft token 0. */
typedef struct {
    int32_t tokens[MAX_STEP_QUERIES], parents[MAX_STEP_QUERIES], outputs[MAX_STEP_QUERIES];
    token_tree tree;
    pass pass;
} query_pass;

void query_pass_init(query_pass *p, const drafter *d, sequence *s, int first, int count, int skipped);
