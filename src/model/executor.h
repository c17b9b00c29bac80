/* An executor runs a model. It has the one primitive of the engine: forward a batch of token trees, then commit a path.
 * Prefill is a chain, plain decoding a tree of one node, and speculative decoding a bushy tree.
 *
 * It borrows the model's weights, and owns a KV cache and the working memory of a pass. One thread at a time may use
 * it, and the other executors of its device. */
#pragma once

#include "kv/batch.h"
#include "model/model.h"

/* A pass's working memory. Only the executor and the blocks use it. */
typedef struct {
    buffer *residual;           /* [rows][hidden]: what a block reads */
    buffer *streams, *update;   /* what passes between layers, and what a block adds to; without streams, `residual` */
    buffer *normed, *quantized; /* the inputs of the matmul at hand */
    buffer *outputs[MAX_MATMULS], *mixed; /* a block's first matmuls, and the input of its last */
    buffer *branch, *zeros;               /* [rows][hidden]: a block's result before its norm; and zeros, which stay */
    buffer *filtered, *filter_changes;    /* a block's input after its filter, and what its filters' weights gain */
    buffer *layer_inputs;                 /* [rows][layers][layer_input_width] */
    buffer *angles[MAX_ROPES];
    buffer *mixing, *pooling[2 * N_POOLS], *latent_nodes, *chosen_groups;
    buffer *expert_choices, *expert_work;
    buffer *drafts; /* what layers with fixed-size state keep of draft tokens */
    buffer *output_rows, *commit_plan, *logits;
} scratch;

/* A direction that is added to a layer's output, or projected out of it. */
typedef struct {
    uint64_t hash; /* of all the rest; 0 if the model is not steered */
    int layer;
    projection along, back;
} steering;

struct executor {
    const model *model;
    device *device;
    kv_pools kv;
    int max_rows, max_outputs;
    bool sees_ahead; /* the pass at hand is one image whose rows see each other */
    batch_writer batches;
    scratch scratch;
    steering steering;
    executor *next;           /* the next stage's, if the layers lie on several devices */
    buffer **kept;            /* in a stage: for each layer, its output if a pass has tapped it */
    const kv_pools *attended; /* in the pass at hand: its own, or a lender's */
    /* For calibration: if set, it is called with the inputs of each projection, once they have been enqueued. */
    void (*observe)(void *observer, const projection *p, activations in);
    void *observer;
    buffer_set buffers;
    arena memory;
};

typedef struct {
    kv_size kv;
    int max_rows;    /* of a pass; at most the max_rows of the model's slowest backend */
    int max_outputs; /* of a pass; at most MAX_TREE_ROWS */
} executor_size;

executor *executor_new(const model *m, executor_size size, weft_error *err);
/* Clear its sequences first. Accepts NULL. */
void executor_free(executor *x);

/* From now on, the layer's output gains scale * direction[hidden], or with `remove` loses its part along it. */
bool executor_steer(executor *x, int layer, const float *direction, float scale, bool remove, weft_error *err);

/* The most rows of a prompt for one pass. Experts share the rows out, so a pass with them needs all that it can get. */
static inline int executor_prefill_rows(const executor *x) {
    return x->model->routed_bytes ? x->max_rows : MIN(x->max_rows, x->device->backend->tuning.prefill_rows);
}

/* How many of a prompt's last rows to compute in the next pass. A pass without logits skips the layers that store no
 * keys, so where a model has those, the last token gets a pass of its own. */
static inline int executor_last_chunk(const executor *x, int rows) {
    return rows - (x->model->shape.first_kv_sharer && rows > 2 * x->device->backend->free_rows);
}

/* Whether LongRoPE uses its frequencies for short contexts. As in llama.cpp and vLLM, the size of the context decides,
 * since the keys of a text that grew past the limit would otherwise have to be computed again. */
static inline bool executor_has_short_rope(const executor *x) {
    return x->kv.context <= x->model->shape.ropes[0].short_context;
}

/* ---- Passes ---- */

enum { MAX_TAPS = 32 };

/* Copies of the residual after some layers, for a drafter. Layer n_layers stands for the final norm. Of a residual with
 * streams, tap i gets stream i % n_streams, or if they are `summed`, the sum of all. */
typedef struct taps {
    const struct taps *more; /* for another reader; may be NULL */
    int count, layers[MAX_TAPS];
    bool summed;
    buffer *out; /* [rows][count][hidden] */
} taps;

/* Makes the input of the first layer, residual[rows][residual_width()], in place of the tokens' embeddings. */
typedef void pass_input(void *user, executor *x, const batch *b, buffer *residual);

/* The pass_input that copies the buffer `user`, which an earlier pass has filled as its residual_out. */
pass_input input_from_buffer;

/* What images mean for one tree. */
typedef struct {
    int rope_shift;          /* earlier images took so many more positions than rows */
    const float *embeddings; /* if set, the tree's rows are those of this image from `first` on */
    int first, cols;
} tree_image;

/* All but the first four members may be left zero. */
typedef struct {
    const token_tree *trees; /* of different sequences; their nodes, in order, are the rows */
    int n_trees;
    const int32_t *outputs; /* the rows that need logits */
    int n_outputs;

    const tree_image *images; /* for each tree */
    pass_input *input;
    void *input_user;
    int position_shift;         /* for RoPE alone */
    int first_layer, end_layer; /* 0, 0: all */
    int n_storing_layers;       /* so many last layers only store their keys and values, and give no output */
    buffer *storing_norm;       /* those layers use this in place of their own norms, and read scratch.residual */
    const projection *head;     /* in place of the model's */

    /* For a model with a kv_lender, the lender's sequence. The one tree's tokens then all stand at that sequence's end,
     * where they see its committed tokens and not each other. */
    const sequence *lent;

    int first_draft; /* passes that are in flight together give their draft tokens different numbers */

    const taps *taps;
    buffer *residual_out; /* [rows][residual_width()]: the last layer's output */
    /* [n_outputs][residual_width()]: the outputs after the final norm; or with streams, before they are joined */
    buffer *states_out;
} pass;

/* Submits the pass to the device. On failure no sequence has gained a token. */
bool executor_forward(executor *x, const pass *p, weft_error *err);

/* The same in two halves, for a pipeline. So many passes are worth having in flight, for all devices to work at once.
 * They finish in the order in which they started, with the same `p`. A pass's logits and taps are there once it has
 * finished, and its draft tokens can be committed until another pass takes their numbers. */
int executor_pipeline_depth(const executor *x);
bool executor_start(executor *x, const pass *p, weft_error *err);
bool executor_finish(executor *x, const pass *p, weft_error *err);

/* The logits of the last pass's outputs, [n_outputs][the rows of its head]. They last until the next pass. */
static inline buffer *executor_logits(const executor *x) { return x->scratch.logits; }

/* Makes the path down to `draft` (-1: no draft token) part of the sequence. If the model has fixed-size state, draft
 * tokens last only until a pass takes their numbers, unless that pass and the one before hold this sequence alone. */
void executor_commit(executor *x, sequence *s, int draft);

/* Waits for all passes. Fails, for good, once the device has failed or an expert could not be read. */
bool executor_wait(executor *x, weft_error *err);

/* Waits, and copies the logits of the last pass's outputs first..first + count to out[count][vocabulary]. */
bool executor_read_logits(executor *x, float *out, int first, int count, weft_error *err);

/* ---- Steps that drafters and conversion build on. They only enqueue. `chosen_rows` may be NULL. ---- */

/* out[rows][hidden] = the model's embeddings of the batch's tokens. The batch may be another executor's. */
void enqueue_embeddings(const model *m, const batch *b, buffer *out);
/* The same from any table, and with a scale as in op_embed. */
void enqueue_table_rows(device *d, const projection *table, float scale, const batch *b, buffer *out);

/* Fills scratch.angles for the positions of the batch's rows, plus the shift. */
void enqueue_rope_angles(executor *x, const batch *b, int position_shift);

/* The same for one of the model's tables, into `out`. */
void enqueue_table_angles(executor *x, const batch *b, int table, int position_shift, buffer *out);

/* Norms, scales and quantises `in` for this projection. The result lasts until the next such step. */
activations prepare_inputs(executor *x, const projection *p, buffer *in, buffer *chosen_rows, int n_rows);

/* out = the projection's first matrix * norm(in) */
void project(executor *x, const projection *p, buffer *in, buffer *chosen_rows, int n_rows, buffer *out);

/* What the final norm reads, given the last layer's output. */
buffer *join_streams(executor *x, buffer *streams, int n_rows);

/* Takes the taps that follow this layer from its output. */
void take_taps(executor *x, const taps *t, int layer, buffer *streams, int n_rows);

/* Runs a layer's blocks on scratch.streams, and any steering. */
void executor_run_layer(executor *x, const batch *b, int number);

/* ---- For blocks ---- */

/* For a projection with clamps: out = its matrices[i] * norm(in). Without a norm, `in` is clamped in place. */
void project_clamped(executor *x, const projection *p, int i, buffer *in, int n_rows, buffer *out);
/* scratch.outputs[i] = the projection's matrices[i] * norm(residual) */
activations project_in(executor *x, const batch *b, const projection *p);
/* update += the projection's matrix * scratch.mixed */
void project_out(executor *x, const batch *b, const projection *p);
/* Adds scratch.branch to the residual, through the projection's output norm. */
void add_branch(executor *x, const batch *b, const projection *p);
