/* Finds a model's tensors by name and checks them against the config. The first fault sticks, so that a block's loading
 * code is a plain list. Names are relative to the loader's prefix.
 *
 * In a converted model, the matrix NAME.weight is the tensor NAME.q4 or NAME.q8, of bytes [panels][blocks][bytes], with
 * NAME.channel_scales beside the first matrix of a projection and NAME.remainder.q4 beside a q4 head. */
#pragma once

#include "model/model.h"

/* In a converted model's metadata. */
#define FORMAT_KEY "weft.format"
#define FORMAT_VERSION "1"
#define QUANT_KEY "weft.quant"

struct loader {
    model *model;
    int layer;
    char prefix[64];
    weight_type random_type;
    bool observe, q8_cache;
    uint64_t page_bytes, state_bytes; /* what the layers so far keep in each page, and for each sequence */
    int widest;                       /* of the activations inside a layer */
    bool *used;                       /* for each tensor of the source */
    weft_error *err;
    bool failed;
};

void load_fail_memory(loader *l);
bool has_tensor(const loader *l, const char *name);

/* NULL once there is a fault. */
buffer *load_allocate(loader *l, uint64_t size);
/* A buffer with a copy of `data`. NULL data counts as memory that ran out. */
buffer *load_values(loader *l, const void *data, uint64_t size);

/* A float tensor as f32, from malloc, or NULL. A model without weights gets the value `typical` throughout. */
float *read_floats(loader *l, const char *name, const int64_t *shape, int rank, float typical);
buffer *load_vector(loader *l, const char *name, int count);
buffer *load_table(loader *l, const char *name, int rows, int cols);
/* The same, with the one added back if the family stores norms without it. */
buffer *load_norm(loader *l, const char *name, int count);
/* The norm before a projection, with its bias if the family has those. `name` is without .weight. */
void load_input_norm(loader *l, projection *p, const char *name, int count);

/* An I32 or I64 tensor [rows][cols] as int32. Each must be from 0 to below `end`. */
buffer *load_numbers(loader *l, const char *name, int rows, int cols, int end);

/* Entry i of a tensor of block scales. */
float block_scale_at(const tensor *scales, size_t i);

enum {
    WITH_BIAS = 1,     /* there is a NAME.bias too */
    NEVER_ROUNDED = 2, /* small and sensitive: conversion leaves it as it is */
    SPARSE = 4,        /* a pass may read little or none of it */
    NOT_COUNTED = 8,   /* in what one token reads */
    ROUTED = 16,       /* a pass reads it if any of its rows chooses it */
    BARE_NAME = 32,    /* the tensor is NAME, without .weight */
    STAYS = 64,        /* on the card, even if the host takes its layer */
};

/* Rows first_row.. of entry `index` of the tensor [count][rows][cols]. */
typedef struct {
    const char *tensor;
    int count, rows, index, first_row;
} matrix_part;

typedef struct {
    const char *name; /* without .weight */
    int rows, cols;
    unsigned flags;
    matrix_part part; /* if its tensor is set, where the matrix is in place of NAME.weight */
} matrix_source;

/* Loads every layer of the model's family. `stem` is what comes before a layer's number. */
void load_layers(loader *l, const char *stem);

/* Loads a matrix that reads the projection's input. Its data is placed once everything is found. */
void load_matrix_from(loader *l, projection *input, matrix *out, const matrix_source *from);
/* The same, as the projection's next matrix. */
void load_matrix(loader *l, projection *p, const char *name, int rows, int cols, unsigned flags);

/* Adds the head's second plane, if it has one. */
void load_remainder(loader *l, projection *p);

/* Fails on a tensor that nothing asked for, since the model would then compute something else than its makers'. */
void load_check_leftovers(loader *l);

/* Decides what a card leaves with its host. Fails before the weights are placed if they and the context cannot fit. */
bool load_check_memory(loader *l, const model_options *options);

/* Hands every matrix to the backend, making up those of a model without weights. */
void load_place_matrices(loader *l);
