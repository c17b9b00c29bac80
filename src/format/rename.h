/* Gives tensors the names that the loaders know, and cuts fused ones apart. */
#pragma once

#include "format/checkpoint.h"

/* Names are without .weight or .bias. Several new ones share the rows: two equally, three as q, k and v. */
typedef struct {
    const char *from, *to[3];
} new_name;

/* Both lists end with {0}. A tensor that they do not name stays as it is. */
typedef struct {
    const new_name *outer;
    const char *block; /* BLOCK.N.name becomes layers.N.name */
    const new_name *inner;
    int queries_per_key;
} renaming;

/* Leaves them sorted. */
bool rename_tensors(checkpoint *c, const renaming *how, weft_error *err);
