/* Steering: a direction that is added to a layer's output, or projected out of it. Two thin products do either, so no
 * backend needs an operation for it:  x += back * (along * x) + bias. */
#include "model/model.h"

#include <math.h>

enum { RANK = 64 }; /* only the first is used, but every backend takes this width */

static bool place(model *m, projection *p, int rows, int cols, const float *weights) {
    *p = (projection){.cols = cols, .n_matrices = 1, .matrices = {{WEIGHT_F32, rows, cols}}};
    return m->backend->place(m->backend, p->matrices, weights, true);
}

bool model_steer(model *m, int layer, const float *direction, float scale, bool remove, weft_error *err) {
    int width = m->shape.hidden;
    size_t size = sizeof(float) * (size_t)width;
    double squares = 0;
    for (int i = 0; i < width; i++) squares += (double)direction[i] * direction[i];
    if (m->shape.n_streams)
        return FAIL(err, WEFT_ERR_UNSUPPORTED, "a model with several residual streams cannot be steered");
    if (!(squares > 0 && squares < 1e30))
        return FAIL(err, WEFT_ERR_FORMAT, "the direction must be finite and not zero");
    float *along = arena_alloc(&m->memory, RANK, size), *back = arena_alloc(&m->memory, RANK, size);
    float *bias = arena_alloc(&m->memory, 1, size);
    steering *s = &m->steering;
    if (!along || !back || !bias) return FAIL_MEMORY(err);
    for (int i = 0; i < width; i++) {
        along[i] = (float)(direction[i] / sqrt(squares));
        if (remove) back[i * RANK] = -along[i];
        else bias[i] = scale * direction[i];
    }
    if (!place(m, &s->along, RANK, width, along) || !place(m, &s->back, width, RANK, back) ||
        !(s->back.matrices[0].bias = m->backend->allocate(m->backend, size)))
        return backend_fail_memory(m->backend, err);
    m->backend->write(m->backend, s->back.matrices[0].bias, bias, size);
    s->layer = layer;
    s->mark = (mix64(hash_bytes(back, RANK * size) + (uint64_t)layer) ^ hash_bytes(bias, size)) | 1;
    return true;
}

void steering_run(model *m, const batch *b) {
    project(m, &m->steering.along, m->scratch.residual, NULL, b->n_rows, m->scratch.mixed);
    project_out(m, b, &m->steering.back);
}
