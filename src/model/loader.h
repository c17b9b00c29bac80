/* Finds a model's tensors by name and checks them against the config. The first fault sticks, so that a block's loading
 * code is a plain list.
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
    char prefix[64]; /* of the names that follow */
    weight_type random_type;
    uint64_t page_bytes; /* what the layers so far keep in each page */
    int widest;          /* of the activations inside a layer */
    bool *used;          /* for each tensor of the source */
    weft_error *err;
    bool failed;
};

/* Loads a tensor of `count` floats as f32. */
buffer *load_vector(loader *l, const char *name, int count);

/* Adds NAME.weight, and with `bias` NAME.bias, to the projection. Its data is placed once everything is found. */
void load_matrix(loader *l, projection *p, const char *name, int rows, int cols, bool bias);

/* Adds the head's second plane, if it has one. */
void load_remainder(loader *l, projection *p);

/* Fails on a tensor that nothing asked for, since the model would then compute something else than its makers'. */
void load_check_leftovers(loader *l);

/* Hands every matrix to the backend, making up those of a model without weights. */
void load_place_matrices(loader *l);

/* NULL, with the fault recorded, when memory runs out. */
buffer *load_allocate(loader *l, uint64_t size);
