/* A model's sizes and settings, read from its config.json and checked. */
#pragma once

#include "backend/ops.h"
#include "base/json.h"

enum { MAX_LAYERS = 1024, MAX_VOCABULARY = 1 << 21, MAX_CONTEXT = 1 << 24 };

typedef struct {
    int n_layers, hidden, vocabulary, max_context;
    int n_heads, n_kv_heads, head_dim;
    int mlp_width;
    float epsilon;
    bool tied, head_norms, attention_bias, mlp_bias, attention_gate;
    bool norms_from_zero; /* a norm's weights are stored less one */
    bool norm_bias, gelu; /* with gelu, an MLP has no up matrix */

    int n_pairs; /* of each head's elements, that RoPE turns */
    bool adjacent_pairs;
    float frequencies[MAX_HEAD_DIM / 2], rope_magnitude;

    bool recurrent[MAX_LAYERS]; /* Gated DeltaNet in place of attention */
    delta_layer delta;          /* its sizes alone */

    bool sparse[MAX_LAYERS]; /* experts in place of the MLP */
    int n_experts, n_chosen, expert_width, shared_expert_width;
    bool renormalize;
    float total_weight, expert_limit; /* as in op_experts */
    int n_hashed;                     /* the first layers, in which the token alone chooses the experts */

    latent_layer latent; /* its sizes alone; no heads unless every layer attends in this way */
    int query_rank, output_groups, output_rank;
    uint8_t ratios[MAX_LAYERS];
    float pooling_frequencies[LATENT_PAIRS]; /* for layers with a ratio */

    int n_streams, sinkhorn_iterations; /* no streams: a plain residual */
    float stream_floor;
} model_shape;

/* The floats that pass from one layer to the next for each token. */
static inline int residual_width(const model_shape *s) { return MAX(s->n_streams, 1) * s->hidden; }

/* Reads keys of one JSON object. The first fault sticks, and later calls return harmless values. */
typedef struct {
    const json *object;
    weft_error *err;
    bool failed;
    bool gguf; /* the weights follow llama.cpp's conventions */
} config_reader;

enum { REQUIRED = 0 };

/* A whole number from 1 to `most`. */
int config_size(config_reader *r, const char *key, int fallback, int most);
/* A number above zero. */
double config_real(config_reader *r, const char *key, double fallback);
bool config_flag(config_reader *r, const char *key, bool fallback);

/* Records a fault, unless there is one already. */
#define CONFIG_FAIL(r, ...) ((r)->failed ? (void)0 : (error_set((r)->err, __VA_ARGS__), (void)((r)->failed = true)))

/* The keys that every family has. `head_dim` is the default for that key, and may raise its limit; 0 means hidden /
 * heads. */
void shape_read_common(config_reader *r, model_shape *shape, int head_dim);

/* The keys of a mixture of experts, for every layer. */
void shape_read_experts(config_reader *r, model_shape *shape);

/* Fills the RoPE fields from either spelling of the keys. `turned_share` is the default share of a head that turns. */
void shape_read_rope(config_reader *r, model_shape *shape, double turned_share);
/* Its second half, for n_pairs that is known. */
void shape_scale_rope(config_reader *r, model_shape *shape, double theta);
