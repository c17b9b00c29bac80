/* Runs one scenario of operations twice with the same random numbers, on the tested backend and on plain C, and
 * compares all that it records. */
#pragma once

#include "base/arena.h"
#include "kv/batch.h"
#include "random_panels.h"
#include "tested_device.h"

#ifndef EMULATED
#define EMULATED 0
#endif

typedef struct {
    device *device;
    buffer_set buffers;
    arena memory;
    uint64_t seed;
    bytes recorded; /* floats, which the plain side writes and the tested side compares with */
    size_t n_compared;
    bool is_plain;
    char about[200]; /* the scenario's shape, for messages */
} side;

static inline int between(side *s, int least, int most) { return least + below(&s->seed, most - least + 1); }
static inline bool chance(side *s, int one_in) { return !below(&s->seed, one_in); }
#define ONE_OF(s, ...) ((const int[]){__VA_ARGS__}[below(&(s)->seed, COUNT_OF(((const int[]){__VA_ARGS__})))])
#define DESCRIBE(s, ...) snprintf((s)->about, sizeof(s)->about, __VA_ARGS__)

/* Everything that these hand out lasts until the scenario ends. */
static inline void *host_array(side *s, size_t count, size_t size) {
    void *memory = arena_alloc(&s->memory, MAX(count, 1), size);
    if (!memory) abort();
    return memory;
}

static inline buffer *new_buffer(side *s, uint64_t size) {
    weft_error err;
    buffer *b = buffer_set_allocate(&s->buffers, size, &err);
    require(b, &err);
    return b;
}

/* It waits, since a backend may read a model's constants before earlier work has ended. */
static inline buffer *buffer_with(side *s, const void *data, uint64_t size) {
    buffer *b = new_buffer(s, size);
    device_write(s->device, b, data, size);
    assert_true(device_wait(s->device, NULL));
    return b;
}

/* Uniform within `spread` of `centre`. */
static inline buffer *random_floats(side *s, int count, float centre, float spread) {
    float *values = host_array(s, (size_t)count, sizeof *values);
    for (int i = 0; i < count; i++) values[i] = centre + spread * random_float(&s->seed);
    return buffer_with(s, values, float_bytes(1, count));
}

static inline float *download(side *s, buffer *from, int count) {
    float *values = host_array(s, (size_t)count, sizeof *values);
    weft_error err;
    require(device_read(s->device, values, from, float_bytes(1, count), &err), &err);
    return values;
}

/* The two sides must be within this relative distance. With a bound of 0 they must have the same bytes. */
static inline void expect_values(side *s, const float *values, int count, double bound, const char *what) {
    if (s->is_plain) {
        bytes_append(&s->recorded, values, float_bytes(1, count));
        return;
    }
    const float *plain = (const float *)s->recorded.data + s->n_compared;
    s->n_compared += (size_t)count;
    assert_true(s->n_compared * sizeof *plain <= s->recorded.length);
    double apart = distance(values, plain, (size_t)count);
    if (bound > 0 ? !(apart <= bound) : memcmp(values, plain, float_bytes(1, count)) != 0)
        fail_msg("%s: %g apart, with %s", what, apart, s->about);
}

static inline void expect(side *s, buffer *from, int count, double bound, const char *what) {
    expect_values(s, download(s, from, count), count, bound, what);
}

/* The scenario gets its round's number. */
static inline void run_twins(void (*scenario)(side *s, int round), int rounds) {
    device *devices[] = {device_new(open_plain(), NULL), device_new(open_tested(2), NULL)};
    /* An emulated GPU takes seconds for each round. An odd step still meets both kinds of a `round % 2`. */
    int step = EMULATED ? CEIL_DIV(rounds, 4) | 1 : 1;
    for (int round = 0; round < rounds; round += step) {
        side s = {0};
        for (size_t i = 0; i < COUNT_OF(devices); i++) {
            s = (side){.device = devices[i],
                       .buffers = {.device = devices[i]},
                       .seed = mix64((uint64_t)round + 1),
                       .recorded = s.recorded,
                       .is_plain = !i};
            scenario(&s, round);
            buffer_set_free(&s.buffers);
            arena_free(&s.memory);
        }
        assert_true(s.n_compared > 0 && s.n_compared * sizeof(float) == s.recorded.length);
        bytes_free(&s.recorded);
    }
    for (size_t i = 0; i < COUNT_OF(devices); i++) device_free(devices[i]);
}

/* ---- Matrices and their inputs ---- */

/* The nearest width from `cols` up that the type can have. */
static inline int width_for(weight_type type, int cols) {
    return weight_is_float(type) || type <= WEIGHT_Q8 ? cols : ROUND_UP(cols, weight_formats[type].block_cols);
}

/* Its weights reach about 1. */
static inline matrix random_matrix(side *s, weight_type type, int rows, int cols) {
    matrix m = {.type = type, .rows = rows, .cols = cols};
    uint8_t *room = host_array(s, weight_matrix_bytes(type, ROUND_UP(rows, PANEL_ROWS), cols) + 64, 1);
    uint8_t *data = room + (-(uintptr_t)room & 63);
    seed = random_next(&s->seed);
    for (int row = 0; row < rows; row += PANEL_ROWS)
        random_panel(data + weight_matrix_bytes(type, row, cols), type, cols, false);
    weft_error err;
    require(buffer_set_upload(&s->buffers, &m, data, true, &err), &err);
    if (type == WEIGHT_F8)
        m.block_scales = random_floats(s, CEIL_DIV(rows, FP8_BLOCK) * CEIL_DIV(cols, FP8_BLOCK), 0.01f, 0.005f);
    assert_true(device_wait(s->device, NULL));
    return m;
}

static inline activations prepared(side *s, buffer *floats, int n_rows, int cols) {
    activations in = {
        .n_rows = n_rows, .cols = cols, .floats = floats, .quantized = new_buffer(s, quantized_bytes(n_rows, cols))};
    enqueue_prepare(s->device, &(op_prepare){.in = floats, .out = in});
    return in;
}

/* Inputs that lose nothing in being quantised, in groups of any size, so that every backend multiplies the same
 * numbers. A stretch of MAX_BLOCK_COLS has a scale of its own. */
static inline activations exact_inputs(side *s, int n_rows, int cols, float reach) {
    float *values = host_array(s, (size_t)n_rows * (size_t)cols, sizeof *values), step = 0;
    for (int i = 0; i < n_rows * cols; i++) {
        if (i % cols % MAX_BLOCK_COLS == 0) step = ldexpf(reach, -between(s, 7, 9));
        values[i] = step * (float)(i % cols % SCALE_COLS ? between(s, -127, 127) : ONE_OF(s, -127, 127));
    }
    return prepared(s, buffer_with(s, values, float_bytes(n_rows, cols)), n_rows, cols);
}

/* ---- Conversations, for the operations that keep state ---- */

enum { CONVERSATIONS = 3 };

typedef struct {
    kv_pools pools;
    batch_writer writer;
    sequence sequences[CONVERSATIONS];
    buffer *plan; /* a commit_plan */
} conversations;

static inline void conversations_open(conversations *c, side *s, kv_layout layout, int context) {
    kv_size size = {
        .context = context, .spare_pages = CONVERSATIONS * kv_context_pages(context), .n_states = CONVERSATIONS};
    weft_error err;
    require(kv_pools_init(&c->pools, s->device, layout, size, &err) &&
                batch_writer_init(&c->writer, s->device, MAX_TREE_ROWS, &c->pools, &err),
            &err);
    for (int i = 0; i < CONVERSATIONS; i++) c->sequences[i] = sequence_new(&c->pools);
    c->plan = new_buffer(s, sizeof(commit_plan));
}

static inline void conversations_close(conversations *c) {
    for (int i = 0; i < CONVERSATIONS; i++) sequence_clear(&c->sequences[i]);
    batch_writer_free(&c->writer);
    kv_pools_free(&c->pools);
}

enum { MOST_CHAIN = 60, MOST_TREE = 25 };

/* A random tree for each of the first few conversations, of a chain of at most MOST_CHAIN and at most `most_drafts`. */
static inline batch random_batch(conversations *c, side *s, int most_drafts) {
    static const int32_t tokens[MOST_CHAIN + MOST_TREE];
    int32_t parents[CONVERSATIONS][MOST_TREE];
    token_tree trees[CONVERSATIONS];
    int n_trees = between(s, 1, CONVERSATIONS);
    bool single_tokens = chance(s, 5);
    for (int i = 0; i < n_trees; i++) {
        token_tree *t = &trees[i];
        *t = (token_tree){.sequence = &c->sequences[i], .tokens = tokens, .n_committing = 1, .parents = parents[i]};
        if (!single_tokens && !chance(s, 4)) t->n_committing = between(s, MOST_CHAIN / 2, MOST_CHAIN);
        if (!single_tokens && !chance(s, 3)) t->n_drafts = between(s, 0, most_drafts);
        for (int draft = 0; draft < t->n_drafts; draft++)
            parents[i][draft] = chance(s, 3) ? between(s, -1, draft - 1) : draft - 1;
        assert_true(sequence_reserve(t->sequence, tree_slots(t), NULL));
    }
    return batch_write(&c->writer, trees, n_trees, 0);
}

/* Commits a random path of one conversation, and writes the plan for it. False if it had no draft tokens. */
static inline bool commit_random_path(conversations *c, side *s, int which) {
    sequence *own = &c->sequences[which];
    if (!own->n_drafts) return false;
    commit_plan plan = {0};
    sequence_commit(own, between(s, -1, own->n_drafts - 1), &plan);
    device_write(s->device, c->plan, &plan, sizeof plan);
    return true;
}
