#include "model/loader.h"

#include "base/half.h"

#include <inttypes.h>
#include <stdlib.h>

#define LOAD_FAIL CONFIG_FAIL

static void fail_memory(loader *l) { l->failed = l->failed || !FAIL_MEMORY(l->err); }

static void remember(loader *l, bytes *list, const void *item, size_t size) {
    bytes_append(list, item, size);
    if (list->failed) fail_memory(l);
}

buffer *load_allocate(loader *l, uint64_t size) {
    buffer *b = l->failed ? NULL : l->model->backend->allocate(l->model->backend, size);
    if (!b) fail_memory(l);
    return b;
}

static const tensor *take(loader *l, const char *name, const char *suffix) {
    const checkpoint *source = l->model->source;
    const tensor *t = checkpoint_find(source, path_format("%s%s", name, suffix).text);
    if (t) l->used[t - source->tensors] = true;
    return t;
}

static path shape_text(const int64_t *shape, int rank) {
    path text = {""};
    for (int i = 0; i < rank; i++) text = path_format("%s%s%" PRId64, text.text, i ? ", " : "", shape[i]);
    return text;
}

static void check_shape(loader *l, const tensor *t, const int64_t *shape, int rank) {
    if (t->rank != rank || memcmp(t->shape, shape, (size_t)rank * sizeof *shape) != 0)
        LOAD_FAIL(l, WEFT_ERR_FORMAT,
                  "%s has the shape [%s], but the config implies [%s]; the files do not belong together", t->name,
                  shape_text(t->shape, t->rank).text, shape_text(shape, rank).text);
}

static const tensor *take_floats(loader *l, const char *name, const char *suffix, const int64_t *shape, int rank,
                                 weight_type *type) {
    const tensor *t = take(l, name, suffix);
    if (!t)
        LOAD_FAIL(l, WEFT_ERR_FORMAT, "the tensor %s%s is missing; the weights do not match the config", name, suffix);
    else if (!weight_type_named(t->type, type) || !weight_is_float(*type))
        LOAD_FAIL(l, WEFT_ERR_UNSUPPORTED, "%s has the type %s; weft reads F32, F16 and BF16", t->name, t->type);
    else check_shape(l, t, shape, rank);
    return l->failed ? NULL : t;
}

static buffer *load_floats(loader *l, const char *name, const char *suffix, int count) {
    model *m = l->model;
    weight_type type = WEIGHT_F32;
    const tensor *t = m->random ? NULL : take_floats(l, name, suffix, (int64_t[]){count}, 1, &type);
    size_t size = (size_t)count * sizeof(float);
    buffer *out = load_allocate(l, size);
    float *values = l->failed ? NULL : malloc(size);
    if (!values) return fail_memory(l), NULL;
    if (t) floats_read(type, t->data, (size_t)count, values), remember(l, &m->vectors, &t, sizeof(const tensor *));
    else
        for (int i = 0; i < count; i++) values[i] = 1;
    m->backend->write(m->backend, out, values, size);
    free(values);
    m->weight_bytes += size;
    m->pass_bytes += size;
    return out;
}

buffer *load_vector(loader *l, const char *name, int count) { return load_floats(l, l->prefix, name, count); }

/* The converted form of the matrix, if the source has it. */
static const tensor *take_rounded(loader *l, const char *name, matrix *out) {
    for (weight_type type = WEIGHT_Q4; type <= WEIGHT_Q8; type++) {
        const weight_format *format = &weight_formats[type];
        const tensor *t = take(l, name, path_format(".%s", format->name).text);
        if (!t) continue;
        out->type = type;
        int64_t shape[] = {CEIL_DIV(out->rows, PANEL_ROWS), CEIL_DIV(out->cols, format->block_cols),
                           (int64_t)format->block_bytes * PANEL_ROWS};
        check_shape(l, t, shape, 3);
        if (strcmp(t->type, "U8") != 0) LOAD_FAIL(l, WEFT_ERR_FORMAT, "%s must have the type U8", t->name);
        return t;
    }
    return NULL;
}

static const char *add_matrix(loader *l, matrix *out, const char *name, const tensor *t) {
    stored_matrix stored = {out, arena_copy(&l->model->memory, name, strlen(name)), t ? t->data : NULL};
    if (!stored.name) fail_memory(l);
    remember(l, &l->model->matrices, &stored, sizeof stored);
    l->model->weight_bytes += weight_matrix_bytes(out->type, out->rows, out->cols);
    return stored.name;
}

void load_matrix(loader *l, projection *p, const char *short_name, int rows, int cols, bool bias) {
    if (l->failed) return;
    model *m = l->model;
    path name = path_format("%s%s", l->prefix, short_name);
    matrix *out = &p->matrices[p->n_matrices++];
    *out = (matrix){.type = l->random_type, .rows = rows, .cols = cols};
    const tensor *t = take_rounded(l, name.text, out);
    if (!t && !m->random) t = take_floats(l, name.text, ".weight", (int64_t[]){rows, cols}, 2, &out->type);
    if (l->failed) return;
    const char *kept_name = add_matrix(l, out, name.text, t);
    if (bias) out->bias = load_floats(l, name.text, ".bias", rows);
    if (l->layer >= 0) m->pass_bytes += weight_matrix_bytes(out->type, rows, cols);
    if (l->layer >= 0 && l->layer < m->shape.n_layers) l->widest = MAX(l->widest, MAX(rows, cols));
    if (p->n_matrices > 1) return;
    p->name = kept_name;
    p->layer = l->layer;
    if (!weight_is_float(out->type))
        p->channel_scales = load_floats(l, name.text, ".channel_scales", ROUND_UP(cols, GROUP_COLS));
    remember(l, &m->projections, &p, sizeof(projection *));
}

void load_remainder(loader *l, projection *p) {
    if (l->failed || p->matrices[0].type != WEIGHT_Q4) return;
    path name = path_format("%s.remainder", p->name);
    p->remainder = p->matrices[0];
    const tensor *t = take_rounded(l, name.text, &p->remainder);
    if (!t && !l->model->random) LOAD_FAIL(l, WEFT_ERR_FORMAT, "the tensor %s.q4 is missing", name.text);
    add_matrix(l, &p->remainder, name.text, t);
}

void load_check_leftovers(loader *l) {
    const checkpoint *source = l->model->source;
    for (size_t i = 0; i < source->n_tensors; i++) {
        const char *name = source->tensors[i].name;
        bool derived = strstr(name, "rotary_emb.inv_freq") || (l->model->shape.tied && !strcmp(name, "lm_head.weight"));
        if (!l->used[i] && !derived)
            LOAD_FAIL(l, WEFT_ERR_FORMAT, "the tensor %s has no place in the model that the config describes", name);
    }
}

/* Weights of about 1 / sqrt(cols), so that activations keep their size and no time goes to special values. */
static void make_up(uint8_t *data, const matrix *m, uint64_t seed) {
    uint64_t size = weight_matrix_bytes(m->type, m->rows, m->cols);
    const weight_format *format = &weight_formats[m->type];
    float reach = 1.7f / sqrtf((float)m->cols);
    if (m->type == WEIGHT_BF16) {
        for (uint64_t i = 0; i < size; i += 2)
            memcpy(data + i, &(uint16_t){(uint16_t)(float_bits(random_float(&seed) * reach) >> 16)}, 2);
        return;
    }
    half scales[PANEL_ROWS];
    for (int row = 0; row < PANEL_ROWS; row++) scales[row] = half_from_float(ldexpf(reach, 1 - format->code_bits));
    for (uint8_t *at = data; at < data + size; at += sizeof scales) {
        for (int i = 0; i < (format->block_bytes - 2) * PANEL_ROWS; i += 8, at += 8)
            memcpy(at, &(uint64_t){random_next(&seed)}, 8);
        memcpy(at, scales, sizeof scales);
    }
}

void load_place_matrices(loader *l) {
    model *m = l->model;
    stored_matrix *stored = (stored_matrix *)m->matrices.data;
    for (size_t i = 0; i < m->matrices.length / sizeof *stored && !l->failed; i++) {
        matrix *to = stored[i].matrix;
        if (m->random) {
            uint8_t *data = arena_alloc(&m->memory, weight_matrix_bytes(to->type, to->rows, to->cols) + 64, 1);
            if (data) make_up(data += -(uintptr_t)data % 64, to, i);
            stored[i].data = data;
        }
        if (!stored[i].data || !m->backend->place(m->backend, to, stored[i].data)) fail_memory(l);
    }
}
