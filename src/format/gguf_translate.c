/* Makes a GGUF look like the checkpoint that it was converted from. Values stay as they are: the families know what
 * llama.cpp's converter did to them. */
#include "format/gguf.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SIZE = 1 << 24, MAX_BLOCKS = 4096, REQUIRED = -1 };

/* Files often say nothing of sampling, and with greedy decoding Qwen's reasoning goes round in circles. */
#define QWEN3_SAMPLING "\"temperature\": 0.6, \"top_p\": 0.95, \"top_k\": 20, "
#define QWEN35_SAMPLING "\"temperature\": 1, \"top_p\": 0.95, \"top_k\": 20, "

typedef struct {
    const char *name, *model_type;
    bool experts, hybrid;
    const char *sampling;
} architecture;

static const architecture architectures[] = {
    {"llama", "llama", false, false, ""},
    {"qwen3", "qwen3", false, false, QWEN3_SAMPLING},
    {"qwen3moe", "qwen3_moe", true, false, QWEN3_SAMPLING},
    {"qwen35", "qwen3_5_text", false, true, QWEN35_SAMPLING},
    {"qwen35moe", "qwen3_5_moe_text", true, true, QWEN35_SAMPLING},
};

/* The first fault sticks. */
typedef struct {
    checkpoint *c;
    const architecture *kind;
    int n_layers;                 /* without the MTP blocks that follow them */
    bool recurrent[MAX_BLOCKS];   /* by block */
    int64_t key_rows, value_rows; /* of an attention layer's k, and of a recurrent layer's z */
    bytes config;
    weft_error *err;
    bool failed;
} translator;

#define REFUSE(t, ...) ((t)->failed ? (void)0 : (error_set((t)->err, __VA_ARGS__), (void)((t)->failed = true)))

/* ---- The config ---- */

static const json *lookup(translator *t, const char *key, bool required) {
    const json *value = json_get(t->c->metadata, path_format("%s.%s", t->kind->name, key).text);
    if (value ? value->type != JSON_NUMBER : required)
        REFUSE(t, WEFT_ERR_FORMAT, "the key %s.%s is %s; use another file of this model", t->kind->name, key,
               value ? "not a single number" : "missing");
    return t->failed ? NULL : value;
}

static int size_of(translator *t, const char *key, int fallback) {
    const json *value = lookup(t, key, fallback == REQUIRED);
    int64_t size = fallback;
    if (value && (!json_integer(value, &size) || size < (fallback != 0) || size > MAX_SIZE))
        REFUSE(t, WEFT_ERR_FORMAT, "the key %s.%s cannot be %s; download the file again", t->kind->name, key,
               value->text);
    return t->failed ? 1 : (int)size;
}

static void put_number(translator *t, const char *name, const json *value) {
    if (json_is(value, JSON_NUMBER)) bytes_printf(&t->config, "\"%s\": %s, ", name, value->text);
}

static int put_size(translator *t, const char *name, int size) {
    bytes_printf(&t->config, "\"%s\": %d, ", name, size);
    return size;
}

static int copy_size(translator *t, const char *name, const char *key, int fallback) {
    return put_size(t, name, size_of(t, key, fallback));
}

static void put_flag(translator *t, const char *name, bool value) {
    bytes_printf(&t->config, "\"%s\": %s, ", name, value ? "true" : "false");
}

/* Like llama.cpp, this reads none of YaRN's further keys: the converter gives yarn_attn_factor two meanings. */
static void put_rope(translator *t, int head_dim) {
    int64_t turned = size_of(t, "rope.dimension_count", head_dim);
    bytes_printf(&t->config, "\"partial_rotary_factor\": %" PRId64 "e-9, ", turned * 1000000000 / MAX(head_dim, 1));
    put_number(t, "rope_theta", lookup(t, "rope.freq_base", false));
    if (json_number(lookup(t, "rope.scaling.attn_factor", false), 1) != 1)
        REFUSE(t, WEFT_ERR_UNSUPPORTED, "the key %s.rope.scaling.attn_factor is not supported", t->kind->name);
    const char *type =
        json_string(json_get(t->c->metadata, path_format("%s.rope.scaling.type", t->kind->name).text), "linear");
    const json *factor = lookup(t, "rope.scaling.factor", false);
    if (!factor) factor = lookup(t, "rope.scale_linear", false);
    if (!strcmp(type, "none") || (!strcmp(type, "linear") && json_number(factor, 0) == 0)) return;
    bytes_append_text(&t->config, "\"rope_scaling\": {");
    put_number(t, "factor", factor);
    put_number(t, "original_max_position_embeddings", lookup(t, "rope.scaling.original_context_length", false));
    bytes_append_text(&t->config, "\"rope_type\": ");
    json_write_string(&t->config, type, strlen(type));
    bytes_append_text(&t->config, "}, ");
}

static void put_attention(translator *t) {
    int hidden = copy_size(t, "hidden_size", "embedding_length", REQUIRED);
    int heads = copy_size(t, "num_attention_heads", "attention.head_count", REQUIRED);
    int head_dim = copy_size(t, "head_dim", "attention.key_length", MAX(hidden / heads, 1));
    t->key_rows = (int64_t)head_dim * copy_size(t, "num_key_value_heads", "attention.head_count_kv", heads);
    put_flag(t, "attention_bias", checkpoint_find(t->c, "blk.0.attn_output.bias"));
    put_rope(t, head_dim);
}

static void put_feed_forward(translator *t) {
    if (!t->kind->experts) {
        if (size_of(t, "expert_count", 0))
            REFUSE(t, WEFT_ERR_UNSUPPORTED, "the architecture '%s' is not supported with experts", t->kind->name);
        copy_size(t, "intermediate_size", "feed_forward_length", REQUIRED);
        put_flag(t, "mlp_bias", checkpoint_find(t->c, "blk.0.ffn_down.bias"));
        return;
    }
    copy_size(t, "num_experts", "expert_count", REQUIRED);
    copy_size(t, "num_experts_per_tok", "expert_used_count", REQUIRED);
    copy_size(t, "moe_intermediate_size", "expert_feed_forward_length", REQUIRED);
    if (t->kind->hybrid) copy_size(t, "shared_expert_intermediate_size", "expert_shared_feed_forward_length", REQUIRED);
    put_flag(t, "norm_topk_prob", true);
}

/* Only newer files list the recurrent layers, but the tensors tell in all of them. */
static void put_recurrence(translator *t) {
    int width = copy_size(t, "linear_key_head_dim", "ssm.state_size", REQUIRED);
    put_size(t, "linear_value_head_dim", width);
    copy_size(t, "linear_num_key_heads", "ssm.group_count", REQUIRED);
    t->value_rows = (int64_t)width * copy_size(t, "linear_num_value_heads", "ssm.time_step_rank", REQUIRED);
    copy_size(t, "linear_conv_kernel_dim", "ssm.conv_kernel", REQUIRED);
    bytes_append_text(&t->config, "\"layer_types\": [");
    for (int i = 0; i < t->n_layers; i++) {
        t->recurrent[i] = checkpoint_find(t->c, path_format("blk.%d.ssm_a", i).text);
        bytes_printf(&t->config, "%s\"%s_attention\"", i ? ", " : "", t->recurrent[i] ? "linear" : "full");
    }
    bytes_append_text(&t->config, "], ");
}

/* What generation_config.json would say. A file has room for one end token of each kind, so others go by name. */
static void put_generation(translator *t) {
    static const char *const sampling[][2] = {{"temperature", "temp"},
                                              {"top_k", "top_k"},
                                              {"top_p", "top_p"},
                                              {"min_p", "min_p"},
                                              {"repetition_penalty", "penalty_repeat"}};
    static const char *const end_keys[] = {"eos", "eot", "eom"};
    static const char *const end_names[] = {"<|endoftext|>", "<|end_of_text|>", "<|eom_id|>"};
    const json *metadata = t->c->metadata, *tokens = json_get(metadata, "tokenizer.ggml.tokens");
    bytes_append_text(&t->config, t->kind->sampling); /* of equal keys the last wins */
    for (size_t i = 0; i < COUNT_OF(sampling); i++)
        put_number(t, sampling[i][0], json_get(metadata, path_format("general.sampling.%s", sampling[i][1]).text));
    bytes ids = {0};
    for (size_t i = 0; i < COUNT_OF(end_keys); i++) {
        const json *id = json_get(metadata, path_format("tokenizer.ggml.%s_token_id", end_keys[i]).text);
        if (json_is(id, JSON_NUMBER)) bytes_printf(&ids, ",%s", id->text);
    }
    for (size_t id = 0; id < json_count(tokens); id++)
        for (size_t i = 0; i < COUNT_OF(end_names); i++)
            if (!strcmp(json_string(json_at(tokens, id), ""), end_names[i])) bytes_printf(&ids, ",%zu", id);
    bytes_printf(&t->config, "\"eos_token_id\": [%s], ", ids.length ? ids.data + 1 : "");
    t->config.failed |= ids.failed;
    bytes_free(&ids);
}

static void write_config(translator *t) {
    const tensor *embedding = checkpoint_find(t->c, "token_embd.weight");
    const json *tokens = json_get(t->c->metadata, "tokenizer.ggml.tokens");
    bytes_printf(&t->config, "{\"vocab_size\": %" PRId64 ", ",
                 embedding ? embedding->shape[0] : (int64_t)json_count(tokens));
    put_size(t, "num_hidden_layers", t->n_layers);
    copy_size(t, "max_position_embeddings", "context_length", REQUIRED);
    put_number(t, "rms_norm_eps", lookup(t, "attention.layer_norm_rms_epsilon", true));
    put_flag(t, "tie_word_embeddings", !checkpoint_find(t->c, "output.weight"));
    put_attention(t);
    put_feed_forward(t);
    if (t->kind->hybrid) put_recurrence(t);
    put_generation(t);
    bytes_printf(&t->config, "\"model_type\": \"%s\"}", t->kind->model_type);
}

/* ---- The tensors. One that no table knows keeps its name, and loading refuses it. ---- */

/* A name that ends in a dot stands for its weight and its bias. */
typedef struct {
    const char *theirs, *ours;
} renaming;

static const renaming global_names[] = {
    {"token_embd.", "model.embed_tokens."},
    {"output_norm.", "model.norm."},
    {"output.", "lm_head."},
    {0},
};

static const renaming mtp_names[] = {
    {"nextn.eh_proj.", "mtp.fc."},
    {"nextn.enorm.", "mtp.pre_fc_norm_embedding."},
    {"nextn.hnorm.", "mtp.pre_fc_norm_hidden."},
    {"nextn.shared_head_norm.", "mtp.norm."},
    {"nextn.embed_tokens.", "mtp.embed_tokens."},
    {"nextn.shared_head_head.", "mtp.lm_head."},
    {0},
};

static const renaming layer_names[] = {
    {"attn_norm.", "input_layernorm."},
    {"attn_q.", "self_attn.q_proj."},
    {"attn_k.", "self_attn.k_proj."},
    {"attn_v.", "self_attn.v_proj."},
    {"attn_output.", "self_attn.o_proj."},
    {"attn_q_norm.", "self_attn.q_norm."},
    {"attn_k_norm.", "self_attn.k_norm."},
    {"attn_qkv.", "linear_attn.in_proj_qkv."},
    {"attn_gate.", "linear_attn.in_proj_z."},
    {"ssm_beta.", "linear_attn.in_proj_b."},
    {"ssm_alpha.", "linear_attn.in_proj_a."},
    {"ssm_a", "linear_attn.decay"},
    {"ssm_dt.bias", "linear_attn.dt_bias"},
    {"ssm_conv1d.", "linear_attn.conv1d."},
    {"ssm_norm.", "linear_attn.norm."},
    {"ssm_out.", "linear_attn.out_proj."},
    {"ffn_norm.", "post_attention_layernorm."},
    {"post_attention_norm.", "post_attention_layernorm."},
    {"ffn_gate.", "mlp.gate_proj."},
    {"ffn_up.", "mlp.up_proj."},
    {"ffn_down.", "mlp.down_proj."},
    {"ffn_gate_inp.", "mlp.gate."},
    {"ffn_gate_exps.weight", "mlp.experts.gate_proj"},
    {"ffn_up_exps.weight", "mlp.experts.up_proj"},
    {"ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"},
    {"ffn_down_exps.weight", "mlp.experts.down_proj"},
    {"ffn_gate_inp_shexp.", "mlp.shared_expert_gate."},
    {"ffn_gate_shexp.", "mlp.shared_expert.gate_proj."},
    {"ffn_up_shexp.", "mlp.shared_expert.up_proj."},
    {"ffn_down_shexp.", "mlp.shared_expert.down_proj."},
    {0},
};

/* What follows `stem` in `name`, or NULL if it does not stand for that name. */
static const char *ending_after(const char *name, const char *stem) {
    if (!starts_with(name, stem)) return NULL;
    const char *rest = name + strlen(stem);
    return (rest[-1] == '.' ? !strcmp(rest, "weight") || !strcmp(rest, "bias") : !*rest) ? rest : NULL;
}

static bool rename_by(const renaming *table, const char *name, const char *prefix, path *out) {
    for (; table->theirs; table++) {
        const char *ending = ending_after(name, table->theirs);
        if (ending) return *out = path_format("%s%s%s", prefix, table->ours, ending), true;
    }
    return false;
}

/* The block of "blk.N.REST" and its REST, or -1. */
static int block_of(const char *name, const char **rest) {
    size_t digits = starts_with(name, "blk.") ? strspn(name += strlen("blk."), "0123456789") : 0;
    if (!digits || digits > 4 || name[digits] != '.') return -1;
    *rest = name + digits + 1;
    return (int)strtol(name, NULL, 10);
}

static void set_name(translator *t, tensor *to, path name) {
    const char *copy = arena_copy(&t->c->memory, name.text, strlen(name.text));
    if (copy) to->old_name = tensor_label(to), to->name = copy;
    else t->failed = t->failed || !FAIL_MEMORY(t->err);
}

/* Makes the last `rows` rows of a tensor a new one, named "blk.BLOCK.STEM" and its ending. */
static void cut_off(translator *t, size_t index, int64_t rows, int block, const char *stem) {
    tensor *tail = t->failed ? NULL : checkpoint_add(t->c, 1), *head = &t->c->tensors[index];
    if (!tail) {
        t->failed = t->failed || !FAIL_MEMORY(t->err);
        return;
    }
    *tail = *head;
    if (rows < 1 || rows >= head->shape[0]) {
        REFUSE(t, WEFT_ERR_FORMAT, "%s has too few rows; download the file again", head->name);
        return;
    }
    tail->size = head->size / (uint64_t)head->shape[0] * (uint64_t)rows;
    tail->shape[0] = rows;
    head->size -= tail->size;
    head->shape[0] -= rows;
    if (head->data) tail->data += head->size;
    set_name(t, tail, path_format("blk.%d.%s%s", block, stem, strrchr(head->name, '.')));
}

/* The converter may join matrices that read the same input. Returns the GGUF name of the part that stays, without
 * the block's; the other parts become tensors at the end of the list. */
static path unfuse(translator *t, size_t index, int block, const char *name) {
    const char *ending;
    if ((ending = ending_after(name, "attn_qkv.")) && (block >= t->n_layers || !t->recurrent[block])) {
        cut_off(t, index, t->key_rows, block, "attn_v");
        cut_off(t, index, t->key_rows, block, "attn_k");
        return path_format("attn_q.%s", ending);
    }
    if ((ending = ending_after(name, "attn_qkv_gate."))) {
        cut_off(t, index, t->value_rows, block, "attn_gate");
        return path_format("attn_qkv.%s", ending);
    }
    if ((ending = ending_after(name, "ssm_beta_alpha."))) {
        cut_off(t, index, t->c->tensors[index].shape[0] / 2, block, "ssm_alpha");
        return path_format("ssm_beta.%s", ending);
    }
    return path_format("%s", name);
}

static void rename_tensor(translator *t, size_t index, int n_blocks) {
    const char *rest = NULL;
    int block = block_of(t->c->tensors[index].name, &rest);
    path name;
    if (block < 0 || block >= n_blocks) {
        if (rename_by(global_names, t->c->tensors[index].name, "", &name)) set_name(t, &t->c->tensors[index], name);
        return;
    }
    path part = unfuse(t, index, block, rest);
    tensor *found = &t->c->tensors[index];
    if (!strcmp(part.text, "ffn_gate_inp_shexp.weight") && found->rank == 1)
        found->rank = 2, found->shape[1] = found->shape[0], found->shape[0] = 1;
    bool mtp = block >= t->n_layers;
    path prefix = path_format("%s.layers.%d.", mtp ? "mtp" : "model", mtp ? block - t->n_layers : block);
    if (rename_by(layer_names, part.text, prefix.text, &name) ||
        (block == t->n_layers && rename_by(mtp_names, part.text, "", &name)))
        set_name(t, found, name);
    else if (mtp) set_name(t, found, path_format("%s%s", prefix.text, rest)); /* the main model can do without it */
}

/* ---- The whole ---- */

static bool find_architecture(translator *t) {
    const json *metadata = t->c->metadata;
    const char *name = json_string(json_get(metadata, "general.architecture"), "");
    const char *type = json_string(json_get(metadata, "general.type"), "model");
    if (!strcmp(name, "clip") || strcmp(type, "model") != 0)
        return FAIL(t->err, WEFT_ERR_UNSUPPORTED,
                    "it is not a language model, but of the type '%.50s'; name the main file",
                    strcmp(name, "clip") != 0 ? type : "mmproj");
    for (size_t i = 0; i < metadata->length; i++)
        if (starts_with(metadata->members[i].key.text, "prism.hadamard."))
            return FAIL(t->err, WEFT_ERR_UNSUPPORTED, "rotated weights (prism.hadamard) are not supported");
    bytes known = {0};
    for (size_t i = 0; i < COUNT_OF(architectures); i++) {
        bytes_printf(&known, "%s%s", i ? ", " : "", architectures[i].name);
        if (!strcmp(name, architectures[i].name)) t->kind = &architectures[i];
    }
    if (!t->kind)
        error_set(t->err, WEFT_ERR_UNSUPPORTED, "the architecture '%.100s' is not supported; weft runs %s", name,
                  bytes_text(&known));
    bytes_free(&known);
    return t->kind;
}

static bool translate(translator *t) {
    checkpoint *c = t->c;
    if (!find_architecture(t)) return false;
    int n_blocks = size_of(t, "block_count", REQUIRED);
    t->n_layers = n_blocks - size_of(t, "nextn_predict_layers", 0);
    if (n_blocks > MAX_BLOCKS || t->n_layers < 1)
        REFUSE(t, WEFT_ERR_FORMAT, "a model cannot have %d layers; download the file again", t->n_layers);
    if (checkpoint_find(c, path_format("blk.%d.nextn.eh_proj.weight", t->n_layers).text) &&
        !checkpoint_find(c, "blk.0.attn_norm.weight"))
        REFUSE(t, WEFT_ERR_UNSUPPORTED, "it holds only the MTP head of a model; name the main file");
    if (t->failed) return false;
    write_config(t);
    for (size_t i = 0; i < c->n_tensors && !t->failed; i++) rename_tensor(t, i, n_blocks);
    if (t->failed) return false;
    if (t->config.failed) return FAIL_MEMORY(t->err);
    return (c->config = json_parse(&c->memory, t->config.data, t->config.length, t->err));
}

bool gguf_translate(checkpoint *c, weft_error *err) {
    translator t = {.c = c, .err = err};
    bool ok = checkpoint_sort(c, err) && (translate(&t) || FAIL_IN(err, "%s", c->name)) && checkpoint_sort(c, err);
    bytes_free(&t.config);
    return ok;
}
