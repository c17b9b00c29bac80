#include "model/stages.h"

#include "backend/remote.h"
#include "model/vision/image_rows.h"

bool executor_add_stage(model *first_model, executor *first, executor *stage, weft_error *err) {
    if (stage->kv.states.n_pages && !first->kv.states.n_pages)
        return FAIL(err, WEFT_ERR_UNSUPPORTED, "the first device must hold one of the model's recurrent layers");
    executor *last = first;
    while (last->next) last = last->next;
    last->next = stage;
    last->batches.mirror = &stage->batches;
    page_pool_add_part(&first->kv.pages, &stage->kv.pages);
    page_pool_add_part(&first->kv.states, &stage->kv.states);
    page_pool_add_part(&first->kv.windows, &stage->kv.windows);
    /* These are what callers reckon with. */
    const model *m = stage->model;
    first_model->weight_bytes += m->weight_bytes;
    first_model->pass_bytes += m->pass_bytes;
    first_model->routed_bytes += m->routed_bytes;
    first_model->kv.page_bytes += m->kv.page_bytes;
    first_model->kv.state_bytes += m->kv.state_bytes;
    first_model->kv.window_page_bytes += m->kv.window_page_bytes;
    return true;
}

static bool is_tapped(const pass *p, int layer, int n_layers) {
    for (const taps *t = p->taps; t; t = t->more)
        for (int i = 0; i < t->count; i++)
            if (MIN(t->layers[i], n_layers - 1) == layer) return true;
    return false;
}

static bool is_last(const executor *s, int layer) { return layer + 1 == s->model->shape.n_layers; }

/* Whether the pass needs this layer's output on the first device. */
static bool is_wanted(const executor *s, const pass *p, int layer) {
    return is_tapped(p, layer, s->model->shape.n_layers) || (is_last(s, layer) && (p->n_outputs || p->residual_out));
}

/* The last layer's output stays where it is. */
static bool must_keep(const executor *s, const pass *p, int layer) {
    return !is_last(s, layer) && is_wanted(s, p, layer);
}

static uint64_t residual_bytes(const executor *x, int n_rows) {
    return float_bytes(n_rows, residual_width(&x->model->shape));
}

bool stages_prepare(executor *x, const pass *p, weft_error *err) {
    if (!device_secure_reads(x->device, err)) return false;
    for (executor *s = x; s; s = s->next) {
        const model *m = s->model;
        if (!s->kept && !(s->kept = arena_alloc(&s->memory, (size_t)m->shape.n_layers, sizeof(buffer *))))
            return FAIL_MEMORY(err);
        for (int i = m->first_layer; i < m->end_layer; i++)
            if (must_keep(s, p, i) && !s->kept[i] &&
                !(s->kept[i] = buffer_set_allocate(&s->buffers, residual_bytes(s, s->max_rows), err)))
                return false;
    }
    return true;
}

static bool run_stage(executor *s, const batch *b, const pass *p, weft_error *err) {
    const model *m = s->model;
    for (int i = m->first_layer; i < m->end_layer; i++) {
        executor_run_layer(s, b, i);
        if (must_keep(s, p, i)) input_from_buffer(s->scratch.streams, s, b, s->kept[i]);
    }
    device_submit(s->device);
    return model_check_experts(m, err);
}

/* Gives the next stage the residual, and runs it. */
static bool hand_on(executor *from, const batch *b, const pass *p, weft_error *err) {
    executor *s = from->next;
    if (!device_secure_reads(s->device, err) || !device_carry(s->device, s->scratch.streams, from->device,
                                                              from->scratch.streams, residual_bytes(s, b->n_rows), err))
        return false;
    batch own = s->batches.empty;
    own.n_rows = b->n_rows;
    own.n_trees = b->n_trees;
    s->attended = &s->kv;
    s->sees_ahead = from->sees_ahead;
    enqueue_rope_angles(s, &own, p->position_shift);
    write_image_angles(s, &own, p);
    return run_stage(s, &own, p, err);
}

bool stages_start(executor *x, const batch *b, const pass *p, weft_error *err) {
    if (!run_stage(x, b, p, err)) return false;
    for (executor *s = x; s->next; s = s->next)
        if (!hand_on(s, b, p, err)) return false;
    for (executor *s = x; s; s = s->next) {
        for (int i = s->model->first_layer; i < s->model->end_layer; i++)
            if (is_wanted(s, p, i))
                device_read_later(s->device, is_last(s, i) ? s->scratch.streams : s->kept[i],
                                  residual_bytes(s, b->n_rows));
        device_dispatch(s->device);
    }
    return true;
}

bool stages_finish(executor *x, int n_rows, const pass *p, weft_error *err) {
    for (executor *s = x; s; s = s->next) {
        for (int i = s->model->first_layer; i < s->model->end_layer; i++) {
            if (!is_wanted(s, p, i)) continue;
            if (!device_deliver(x->device, x->scratch.streams, s->device, residual_bytes(x, n_rows), err)) return false;
            for (const taps *t = p->taps; t; t = t->more) take_taps(x, t, i, x->scratch.streams, n_rows);
        }
    }
    return true;
}
