/* Llama, and Qwen3, which adds a norm to each query and key head. */
#include "model/family.h"

static void read_llama(config_reader *r, model_shape *shape) {
    shape_read_common(r, shape, 0);
    shape->mlp_width = config_size(r, "intermediate_size", REQUIRED, MAX_WIDTH);
    shape->mlp_bias = config_flag(r, "mlp_bias", false);
}

static void read_qwen3(config_reader *r, model_shape *shape) {
    shape_read_common(r, shape, 128);
    shape->mlp_width = config_size(r, "intermediate_size", REQUIRED, MAX_WIDTH);
    shape->head_norms = true;
}

static void load_layer(loader *l, layer *weights) {
    attention_load(l, &weights->attention);
    mlp_load(l, &weights->mlp);
}

static void run_layer(model *m, const batch *b, const layer *weights) {
    attention_run(m, b, &weights->attention);
    mlp_run(m, b, &weights->mlp);
}

const family llama_family = {"llama", {"llama"}, read_llama, load_layer, run_layer};
const family qwen3_family = {"qwen3", {"qwen3"}, read_qwen3, load_layer, run_layer};
