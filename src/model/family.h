/* A model family: how to read its config, which tensors it has, and what one layer does. */
#pragma once

#include "model/loader.h"

typedef struct family {
    const char *name;
    const char *model_types[5]; /* in config.json */
    void (*read_shape)(config_reader *r, model_shape *shape);
    void (*load_layer)(loader *l, layer *weights);
    void (*run_layer)(model *m, const batch *b, const layer *weights);
    void (*find_tensors)(loader *l, void *unused); /* NULL if those around the layers have the usual names */
} family;

extern const family llama_family, qwen3_family, qwen35_family, deepseek4_family;

/* The part of a config that describes the text model. */
const json *text_config(const json *config);

/* Finds the family and reads the shape, from the config alone. */
bool family_read(const checkpoint *source, const family **found, model_shape *shape, weft_error *err);
