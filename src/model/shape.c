#include "model/shape.h"

#include <math.h>
#include <string.h>

static const json *lookup(config_reader *r, const char *key, bool required) {
    const json *value = json_get(r->object, key);
    if (json_present(value)) return value;
    if (required) CONFIG_FAIL(r, WEFT_ERR_FORMAT, "%s is missing", key);
    return NULL;
}

int config_size(config_reader *r, const char *key, int fallback, int most) {
    const json *value = lookup(r, key, fallback == REQUIRED);
    int64_t size = MAX(fallback, 1);
    if (value && (!json_integer(value, &size) || size < 1 || size > most))
        CONFIG_FAIL(r, WEFT_ERR_FORMAT, "%s must be a whole number from 1 to %d", key, most);
    return r->failed ? 1 : (int)size;
}

double config_real(config_reader *r, const char *key, double fallback) {
    const json *value = lookup(r, key, fallback == REQUIRED);
    double real = value ? json_number(value, 0) : fallback;
    if (!(real > 0 && real < 1e30)) CONFIG_FAIL(r, WEFT_ERR_FORMAT, "%s must be a number above zero", key);
    return r->failed ? 1 : real;
}

bool config_flag(config_reader *r, const char *key, bool fallback) {
    const json *value = lookup(r, key, false);
    if (value && value->type != JSON_TRUE && value->type != JSON_FALSE)
        CONFIG_FAIL(r, WEFT_ERR_FORMAT, "%s must be true or false", key);
    return value ? value->type == JSON_TRUE : fallback;
}

void shape_read_common(config_reader *r, model_shape *s, int head_dim) {
    int widest_head = MAX(head_dim, MAX_HEAD_DIM);
    s->n_layers = config_size(r, "num_hidden_layers", REQUIRED, MAX_LAYERS);
    s->hidden = config_size(r, "hidden_size", REQUIRED, MAX_HIDDEN);
    s->vocabulary = config_size(r, "vocab_size", REQUIRED, MAX_VOCABULARY);
    s->max_context = config_size(r, "max_position_embeddings", 2048, MAX_CONTEXT);
    s->n_heads = config_size(r, "num_attention_heads", REQUIRED, MAX_WIDTH / MAX_HEAD_DIM / 2);
    s->n_kv_heads = config_size(r, "num_key_value_heads", s->n_heads, s->n_heads);
    s->head_dim = config_size(r, "head_dim", head_dim ? head_dim : MAX(1, s->hidden / s->n_heads), widest_head);
    s->epsilon = (float)config_real(r, "rms_norm_eps", 1e-6);
    s->tied = config_flag(r, "tie_word_embeddings", false);
    s->attention_bias = config_flag(r, "attention_bias", false);
    if (s->n_heads % s->n_kv_heads)
        CONFIG_FAIL(r, WEFT_ERR_FORMAT, "%d heads cannot share %d key-value heads", s->n_heads, s->n_kv_heads);
    if (s->head_dim % HEAD_DIM_STEP || s->head_dim > widest_head)
        CONFIG_FAIL(r, WEFT_ERR_UNSUPPORTED, "heads are %d wide; weft needs a multiple of %d, up to %d", s->head_dim,
                    HEAD_DIM_STEP, widest_head);
    const char *activation = json_string(json_get(r->object, "hidden_act"), "silu");
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        CONFIG_FAIL(r, WEFT_ERR_UNSUPPORTED, "the activation '%s' is not supported, only silu", activation);
}

void shape_read_experts(config_reader *r, model_shape *s) {
    static const char *const keys[] = {"num_experts", "num_local_experts", "n_routed_experts"};
    const char *key = keys[0];
    for (size_t i = COUNT_OF(keys); i-- > 0;)
        if (json_present(json_get(r->object, keys[i]))) key = keys[i];
    s->n_experts = config_size(r, key, REQUIRED, MAX_EXPERTS);
    s->n_chosen = config_size(r, "num_experts_per_tok", REQUIRED, MIN(s->n_experts, MAX_CHOICES - 1));
    s->expert_width = config_size(r, "moe_intermediate_size", REQUIRED, MAX_HIDDEN);
    memset(s->sparse, true, (size_t)s->n_layers);
}
