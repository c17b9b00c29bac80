/* The operations that a model is made of.
 *
 * An operation takes buffers and sizes, and only enqueues work. Whatever differs between two passes of one size
 * (tokens, positions, tree shapes, page tables) is in buffers, so a pass can be recorded once and replayed.
 *
 * Exactness: a row's result depends on that row's inputs alone. The order of every sum is fixed by the matrix's shape
 * or by absolute position, never by the number of rows or threads. Unless said otherwise, buffers hold f32. */
#pragma once

#include "quant/weights.h"

#include <math.h>

/* An address in a backend's memory. Only the backend may look behind it. */
typedef struct buffer buffer;

static inline buffer *buffer_at(buffer *b, uint64_t offset) { return (buffer *)((char *)b + offset); }

enum {
    MAX_PASS_ROWS = 256,
    MAX_GUESSES = 255,    /* uncommitted nodes of one sequence */
    MAX_HIDDEN = 1 << 15, /* the residual */
    MAX_WIDTH = 1 << 17,  /* any other activation */
    MAX_HEAD_DIM = 256,
    HEAD_DIM_STEP = 16,
    MAX_PRODUCTS = 4,
    PAGE_TOKENS = 64,
    REFINED_LOGITS = 64,
    MAX_DELTA_DIM = 128,
    CONV_TAPS = 4,
    MAX_EXPERTS = 1024,
    MAX_CHOICES = 16, /* experts for each token, a shared one included */
    MAX_TOP = 1024,
    MAX_STREAMS = 4,
};

typedef struct {
    weight_type type;
    int32_t rows, cols; /* outputs, inputs */
    bool by_rows;       /* an integer type that lies row by row, as in a GGUF file, and not in panels */
    bool on_host;       /* see backend_with_host */
    buffer *data;
    buffer
        *block_scales; /* of F8: a float for each block of FP8_BLOCK rows and columns; of FP4: its blocks' last bytes */
    buffer *bias;      /* [rows], or NULL */
} matrix;

/* Of its `data`. */
static inline uint64_t matrix_row_bytes(const matrix *m) {
    return m->type == WEIGHT_FP4 && m->by_rows ? (uint64_t)m->cols / 2 : weight_row_bytes(m->type, m->cols);
}

static inline uint64_t matrix_bytes(const matrix *m) {
    return m->by_rows ? matrix_row_bytes(m) * (uint64_t)m->rows : weight_matrix_bytes(m->type, m->rows, m->cols);
}

/* Inputs made ready for matrices of any type. */
typedef struct {
    int32_t n_rows, cols;
    buffer *floats;         /* [n_rows][cols] */
    buffer *rounded;        /* int8 in the backend's own order, of at most rounded_bytes(); NULL if nothing needs it */
    buffer *channel_scales; /* for that, padded to whole groups; NULL for no scales and no transform */
} activations;

static inline uint64_t rounded_bytes(int n_rows, int cols) {
    return (uint64_t)ROUND_UP(n_rows, 16) * (uint64_t)CEIL_DIV(cols, GROUP_COLS) * 2 * GROUP_COLS;
}

/* One tree of a pass. A committed token's cache slot is its position; guess g has slot n_committed + g. */
typedef struct {
    int32_t first_row, n_rows;
    int32_t n_committed; /* with this pass's sure nodes */
    int32_t n_guesses;   /* with those of earlier passes that this one extends */
    int32_t first_page;  /* where its page table starts in batch.pages */
    int32_t first_guess; /* where its guesses start in batch.parents */
    int32_t n_sure;      /* of its rows */
    int32_t state;       /* its page of fixed-size state */
} batch_tree;

typedef struct {
    int32_t token, position, slot, tree;
} batch_row;

typedef struct {
    int32_t n_rows, n_trees;
    buffer *rows;    /* batch_row[n_rows] */
    buffer *trees;   /* batch_tree[n_trees] */
    buffer *pages;   /* int32 page numbers */
    buffer *parents; /* int32 for each guess: an earlier guess of its tree, or -1 for the last committed token */
} batch;

/* One layer's share of the page pool: keys and values for PAGE_TOKENS slots, in the backend's own order. */
typedef struct {
    buffer *first_page;
    uint64_t page_stride;
    int32_t n_heads, head_dim;
    bool q8; /* bytes, with an f16 scale for each head's key and value; else f16 */
} kv_layer;

static inline uint64_t kv_layer_page_bytes(int n_heads, int head_dim, bool q8) {
    return (uint64_t)n_heads * (uint64_t)(q8 ? head_dim + 2 : 2 * head_dim) * 2 * PAGE_TOKENS;
}

/* out[row] = the table's row for that token, with the rotation undone. */
typedef struct {
    batch batch;
    matrix table, remainder; /* the remainder's data may be NULL */
    buffer *channel_scales;  /* NULL if not rotated */
    buffer *out;
} op_embed;

/* out[row] = cosines, then sines, of (position + shift) * frequencies[0..n_pairs), times `magnitude`. */
typedef struct {
    batch batch;
    buffer *frequencies;
    int32_t n_pairs;
    float magnitude;
    int32_t shift;
    buffer *out;
} op_angles;

/* RMS norm, channel scales, Hadamard transform and rounding to int8. */
typedef struct {
    buffer *in;
    buffer *chosen_rows; /* int32[out.n_rows], or NULL for the first rows */
    buffer *norm;        /* [cols]; with NULL there is no norm, and out.floats must be `in` */
    buffer *norm_bias;   /* may be NULL */
    float epsilon;
    activations out;
} op_prepare;

/* out[i] = matrices[i] * in, or with `add`, out[i] += that. */
typedef struct {
    activations in;
    int32_t n_matrices;
    bool add;
    matrix matrices[MAX_PRODUCTS];
    buffer *out[MAX_PRODUCTS];
    /* If set, a matrix is cut into so many bands of whole FP8_BLOCKs of rows, and `in` into as many runs of rows. Each
     * band takes its own run, so `out` has only the rows of one. */
    int32_t n_bands;
} op_multiply;

ANYWHERE int multiply_rows(const activations *in, int n_bands) { return in->n_rows / MAX(n_bands, 1); }

/* out = silu(gate * in) * (up * in), or if `up` has no rows, gelu(gate * in) */
typedef struct {
    activations in;
    matrix gate, up;
    buffer *out;
    float limit; /* if set, gate * in is capped at it, and up * in at plus and minus it */
} op_gated;

/* Adds remainder * in to the REFINED_LOGITS largest logits of each row. Of equal logits the lower token wins. */
typedef struct {
    activations in;
    matrix remainder;
    buffer *logits;
} op_refine;

/* The places and values of each row's `count` largest values, largest first; of equal values, the earlier. */
typedef struct {
    buffer *in; /* [n_rows][cols] */
    int32_t n_rows, cols, count;
    buffer *places, *values; /* [n_rows][count]; places are int32 */
} op_top;

/* Noise is -ln(-ln u) with u from 32 bits, so no token further than this below the best can win. */
#define NOISE_RANGE 26.1f

ANYWHERE uint32_t noise_bits(uint64_t key, int32_t token) {
    return (uint32_t)(mix64(key + 0x9e3779b97f4a7c15u * (uint64_t)token) >> 32);
}

/* The leading ones of u bound the noise, which spares most tokens the logarithms. */
static inline float noise_ceiling(uint32_t bits) {
    return 0.6932f * (float)(__builtin_clzll((uint64_t)(uint32_t)~bits << 32 | 1u << 31) + 1);
}

/* Within a thousandth of the sampler's own. */
ANYWHERE float rough_noise(uint32_t bits) {
    return -logf(bits >> 31 ? -log1pf(((float)~bits + 0.5f) * -0x1p-32f) : -logf(((float)bits + 0.5f) * 0x1p-32f));
}

/* Of some logits, with (logit - bar) / temperature as their scores. */
typedef struct {
    float mass;                /* the sum of e to each score */
    float luckiest, runner_up; /* the two highest of score plus noise, or -NOISE_RANGE if that is higher */
    int32_t token;             /* the luckiest, or -1 */
    float logit;               /* its own */
} logit_tail;

ANYWHERE logit_tail empty_tail(void) {
    logit_tail none = {0, -NOISE_RANGE, -NOISE_RANGE, -1, 0};
    return none;
}

ANYWHERE logit_tail join_tails(logit_tail a, logit_tail b) {
    logit_tail both = b.luckiest > a.luckiest ? b : a;
    both.mass = a.mass + b.mass, both.runner_up = fmaxf(both.runner_up, fminf(a.luckiest, b.luckiest));
    return both;
}

/* What a tail depends on, beside the logits. */
typedef struct {
    uint64_t key;      /* of the noise */
    float temperature; /* 0 if this row's tail is not wanted */
} tail_request;

enum { TAIL_PARTS = 16 };

/* Samples among each row's logits from the last of its largest down, which is its bar, so that the host need not read
 * them. */
typedef struct {
    op_top largest;   /* which has run; its places are not used */
    int32_t n_tokens; /* later columns are padding */
    buffer *requests; /* tail_request[n_rows] */
    buffer *out;      /* logit_tail[n_rows][TAIL_PARTS], each of some of them */
} op_tail;

/* Row first + i of `to` becomes row rows[i] of `from`, which has the same type and width. */
typedef struct {
    matrix to, from;
    buffer *rows; /* int32[count] */
    int32_t first, count;
} op_gather;

/* Norms each head of q and k, turns them by the row's angles, stores k and v in the row's slot, and then lets each row
 * attend to the committed tokens up to its position and to the guesses on its own path. Overwrites k.
 * Without q it only stores. */
typedef struct {
    batch batch;
    kv_layer cache;
    int32_t n_query_heads;
    buffer *q, *k, *v;
    buffer *q_norm, *k_norm; /* [head_dim], or NULL */
    float epsilon;
    buffer *angles;
    int32_t n_pairs;
    bool adjacent_pairs; /* element 2i turns with 2i + 1, and not i with i + n_pairs */
    bool gated;          /* each head of q is followed by a gate, whose sigmoid multiplies that head's output */
    int32_t window;      /* if set, a row sees only so many positions up to its own */
    bool see_ahead;      /* a row also sees the later rows of its tree, which is a chain */
    buffer *out;
} op_attend;

/* Copies cache slots in the order given. A slot is numbered page * PAGE_TOKENS + its place in the page. */
typedef struct {
    kv_layer cache;
    buffer *moves; /* int32: the number of moves, then from and to for each */
} op_move_slots;

/* One Gated DeltaNet layer. A token brings it `channels`: all q, all k, then all v. */
typedef struct {
    int32_t n_key_heads, n_value_heads, key_dim, value_dim;
    bool tiled_heads; /* value head j uses key head j % n_key_heads, and not j / (n_value_heads / n_key_heads) */
    buffer *conv;     /* [CONV_TAPS][channels], oldest tap first */
    buffer *decay;    /* [n_value_heads], below zero */
    buffer *step_bias;
    buffer *first_state; /* this layer's share of the first page of fixed-size state, in the backend's own order */
    uint64_t state_stride;
    buffer *guesses; /* what the layer keeps of each guess until the commit */
} delta_layer;

/* What a backend may keep for one token of each value head: the inputs of its convolution, and two gates. */
static inline uint64_t delta_token_floats(const delta_layer *d) {
    return (uint64_t)(2 * d->key_dim + d->value_dim) + 16;
}

/* A guess may also keep its step: a key, and the change to the values. */
static inline uint64_t delta_guess_floats(const delta_layer *d) {
    return delta_token_floats(d) + (uint64_t)(d->key_dim + d->value_dim);
}

static inline uint64_t delta_state_bytes(const delta_layer *d) {
    uint64_t head = (uint64_t)(d->key_dim * d->value_dim) + (CONV_TAPS - 1) * delta_token_floats(d);
    return (uint64_t)d->n_value_heads * head * sizeof(float);
}

/* The convolution and the recurrence, then out = norm(result) * silu(z) for each head. Sure nodes advance the state,
 * which starts from zero at position 0. Guesses only read it, and give the bits that they would give as sure nodes. */
typedef struct {
    batch batch;
    delta_layer layer;
    buffer *channels, *z, *beta, *step;
    buffer *norm; /* [value_dim] */
    float epsilon;
    buffer *out;
} op_delta;

/* Advances the state along guesses of the last pass. */
typedef struct {
    delta_layer layer;
    buffer *path; /* int32: the state's page, the number of guesses, then their places in batch.parents */
} op_delta_commit;

/* Pools each group of `ratio` tokens into one row. A token brings a value and a gate for each channel. */
typedef struct {
    int32_t width;         /* of a row; 0 if the layer has no such compressor */
    buffer *position_bias; /* [ratio][channels], added to the gates */
    buffer *norm;
} compressor;

enum {
    MAX_LATENT_DIM = 512,
    LATENT_PAIRS = 32, /* RoPE turns the last elements of a row, neighbours together */
    MAX_LATENT_CONTEXT = 1 << 23,
    INDEXED_RATIO = 4, /* a layer of this ratio has an indexer, and each of its rows also pools the group before */
    INDEX_DIM = 128,
    LATENT_NODE_BYTES = 20 << 10,
};
enum { POOL_ROWS, POOL_KEYS, N_POOLS }; /* what attention reads, and what the indexer does */

/* DeepSeek V4's attention. One row is both key and value for all heads. A token sees the rows of the last `window`
 * tokens and the pooled rows of finished groups: all of them, or the `index_top` that the indexer ranks highest.
 *
 * The window and the unfinished groups are fixed-size state. A pooled row lies in the page of its group's last token.
 */
typedef struct {
    int32_t n_heads, head_dim, window, ratio; /* with a ratio of 0 nothing is pooled */
    int32_t index_heads, index_top;
    bool rounded; /* rows are rounded to FP8, and the indexer's vectors to FP4, as in training */
    float epsilon;
    buffer *frequencies, *norm, *sinks;
    compressor pools[N_POOLS];
    buffer *first_page, *first_state; /* this layer's shares, in the backend's own order */
    uint64_t page_stride, state_stride;
    buffer *guesses; /* LATENT_NODE_BYTES for each, until the commit */
} latent_layer;

ANYWHERE int latent_overlap(const latent_layer *l) { return l->ratio == INDEXED_RATIO ? 2 : 1; }
ANYWHERE int latent_channels(const latent_layer *l, int pool) { return latent_overlap(l) * l->pools[pool].width; }
/* The tokens that one row is pooled from. */
ANYWHERE int latent_reach(const latent_layer *l) { return latent_overlap(l) * l->ratio; }
ANYWHERE int latent_page_rows(const latent_layer *l) { return l->ratio ? CEIL_DIV(PAGE_TOKENS, l->ratio) : 0; }
ANYWHERE bool ends_group(const latent_layer *l, int position) { return l->ratio && (position + 1) % l->ratio == 0; }
ANYWHERE int groups_seen(const latent_layer *l, int position) { return l->ratio ? (position + 1) / l->ratio : 0; }

ANYWHERE bool must_choose(const latent_layer *l, int position) {
    return l->ratio == INDEXED_RATIO && groups_seen(l, position) > l->index_top;
}

static inline uint64_t latent_page_bytes(const latent_layer *l) {
    return sizeof(uint16_t) * (uint64_t)(latent_page_rows(l) * (l->pools[POOL_ROWS].width + l->pools[POOL_KEYS].width));
}

static inline uint64_t latent_state_bytes(const latent_layer *l) {
    int channels = latent_channels(l, POOL_ROWS) + latent_channels(l, POOL_KEYS);
    return sizeof(uint16_t) * (uint64_t)(l->window * l->head_dim) +
           sizeof(float) * (uint64_t)(latent_reach(l) * 2 * channels);
}

/* Norms and turns q and kv, pools, attends, and turns the result back. Sure nodes then join the state. Without q
 * it only stores. */
typedef struct {
    batch batch;
    latent_layer layer;
    buffer *q, *kv;
    buffer *values[N_POOLS], *gates[N_POOLS];
    op_multiply index_queries; /* need not be run while no row has more than index_top to choose from */
    buffer *index_weights;     /* [rows][index_heads] */
    int32_t n_groups;
    int32_t context; /* no committed token lies beyond it */
    buffer *out;     /* [n_groups][rows][n_heads / n_groups][head_dim] */
} op_latent;

/* Makes guesses of the last pass part of the state. */
typedef struct {
    latent_layer layer;
    buffer *path; /* as in op_delta_commit */
} op_latent_commit;

/* Hyper-connections: the residual is several streams, and each token decides how they feed a block and each other.
 * This gives the block's input, clears its `update`, and leaves in `mixing` what op_update_streams needs. */
typedef struct {
    activations streams; /* [rows][n_streams][hidden] */
    matrix weights;      /* a row for each stream; with `mixing`, one more for each, then one for each pair */
    buffer *base, *scales;
    int32_t n_streams, iterations; /* of Sinkhorn's normalisation */
    float epsilon, floor;          /* of the RMS norm, and of the shares */
    buffer *out, *update;          /* [rows][hidden] */
    buffer *mixing;                /* [rows][PANEL_ROWS]; NULL if only `out` is wanted */
} op_mix_streams;

typedef struct {
    buffer *streams, *update, *mixing;
    int32_t n_rows, n_streams, hidden;
} op_update_streams;

typedef struct {
    matrix gate, up, down;
    buffer *channel_scales; /* of down's input; may be NULL */
    buffer *squares;        /* if set, op_sum_squares on down's input */
    int32_t place;          /* starts as 0, and is then the backend's own */
} expert;

/* For each row: choose the n_chosen experts with the largest router logits (the lower number on a tie), then
 * out += weight * down(silu(gate(in)) * up(in)) for each in that order, and last for the shared expert. An expert's
 * weights are read once for all the rows that chose it. */
typedef struct {
    activations in;
    buffer *router_logits;               /* [rows][n_experts]; the weights are their softmax */
    bool renormalize;                    /* the softmax is over the chosen alone */
    bool shared;                         /* there is such an expert */
    buffer *shared_logits;               /* [rows], whose sigmoid weighs it; NULL for a weight of 1 */
    buffer *experts;                     /* expert[n_experts], then the shared one */
    int32_t n_experts, n_chosen, widest; /* of the experts */
    uint32_t types;                      /* a bit for each weight_type among their matrices */
    buffer *work;                        /* of expert_work_bytes() */
    buffer *out;
    bool cached;  /* the routed experts come through the backend's expert cache */
    bool on_host; /* as their matrices are */

    /* With a `total_weight`, an expert's score is sqrt(softplus(logit)) instead. The weights are the chosen ones'
     * scores, scaled to that sum. */
    float total_weight;
    buffer *choice_bias;   /* [n_experts], added to the scores for choosing alone */
    buffer *token_choices; /* or, in place of choosing, int32[n_tokens][n_chosen] */
    int32_t n_tokens;
    buffer *rows; /* batch_row, for their tokens */
    float limit;  /* as in op_gated */
} op_experts;

enum { DISK_BLOCK = 4096 };

/* The room that an expert takes in a cache, where each of its tensors is read in whole blocks. */
static inline uint64_t cached_expert_bytes(const expert *e) {
    const matrix *all[] = {&e->gate, &e->up, &e->down};
    uint64_t sum = 0;
    for (size_t i = 0; i < COUNT_OF(all); i++) sum += weight_matrix_bytes(all[i]->type, all[i]->rows, all[i]->cols);
    return ROUND_UP(sum, DISK_BLOCK) + 2 * COUNT_OF(all) * 2 * DISK_BLOCK;
}

static inline uint64_t expert_work_bytes(int n_experts, int n_chosen, int hidden, int widest) {
    int uses = MAX_PASS_ROWS * (n_chosen + 1), padded = uses + 16 * MIN(n_experts + 1, uses);
    return sizeof(float) * (uint64_t)uses * (uint64_t)(hidden + widest) + rounded_bytes(padded, hidden) +
           rounded_bytes(padded, widest);
}

typedef struct {
    buffer *to, *from;
    uint64_t size;
} op_copy;

/* The first `cols` of to[i] become, or with `add` gain, those of from[rows[i]]. Strides count floats. */
typedef struct {
    buffer *to, *from;
    buffer *rows; /* int32[n_rows], or NULL for the first rows */
    int32_t n_rows, cols, to_stride, from_stride;
    bool add;
} op_move_rows;

/* sums[col] += in[row][col]^2 over all rows, and sums[cols] counts the rows. */
typedef struct {
    activations in;
    buffer *sums;
} op_sum_squares;

/* clang-format off */
#define FOR_EACH_OP(X) \
    X(embed) X(angles) X(prepare) X(multiply) X(gated) X(refine) X(top) X(tail) X(gather) X(attend) X(move_slots) \
    X(delta) X(delta_commit) X(latent) X(latent_commit) X(mix_streams) X(update_streams) X(experts) X(copy) \
    X(move_rows) X(sum_squares)
/* clang-format on */
