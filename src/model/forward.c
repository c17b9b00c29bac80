/* The forward pass and the commit, which only enqueue. */
#include "model/family.h"

#include <assert.h>
#include <math.h>

bool model_check_tokens(const model *m, const int32_t *tokens, size_t count, weft_error *err) {
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= m->shape.vocabulary)
            return FAIL(err, WEFT_ERR_ARGUMENT, "the token id %d is outside the model's vocabulary of %d", tokens[i],
                        m->shape.vocabulary);
    return true;
}

static bool admit(const model *m, const token_tree *t, weft_error *err) {
    if (!model_check_tokens(m, t->tokens, (size_t)t->n_sure + (size_t)t->n_guesses, err)) return false;
    if (t->sequence->length + t->n_sure > m->context)
        return FAIL(err, WEFT_ERR_CONTEXT, "the context of %d tokens is full", m->context);
    return sequence_reserve(t->sequence, tree_slots(t), err);
}

/* Puts the trees' nodes, page tables and guesses into the batch's buffers. */
static batch describe(model *m, const pass *p) {
    backend *device = m->backend;
    batch b = m->scratch.batch;
    batch_row rows[MAX_PASS_ROWS];
    batch_tree trees[MAX_PASS_ROWS];
    int32_t n_pages = 0, n_guesses = 0;
    for (; b.n_trees < p->n_trees; b.n_trees++) {
        const token_tree *t = &p->trees[b.n_trees];
        sequence *s = t->sequence;
        int n_rows = t->n_sure + t->n_guesses;
        assert(n_rows > 0 && b.n_rows + n_rows <= MAX_PASS_ROWS);
        /* Recurrent layers keep the guesses of one pass only, by their place in it. */
        assert(t->n_sure || !s->n_guesses || sequence_can_rewind(s) ||
               (s->guess_pass == m->n_passes && !s->first_guess && p->n_trees == 1));
        sequence_add_tree(t, b.n_trees, rows + b.n_rows);
        trees[b.n_trees] =
            (batch_tree){b.n_rows, n_rows, s->length, s->n_guesses, n_pages, n_guesses, t->n_sure, s->state};
        s->guess_pass = m->n_passes + 1, s->first_guess = n_guesses;
        device->write(device, buffer_at(b.pages, 4 * (uint64_t)n_pages), s->pages, 4 * (uint64_t)s->n_pages);
        device->write(device, buffer_at(b.parents, 4 * (uint64_t)n_guesses), s->parents, 4 * (uint64_t)s->n_guesses);
        b.n_rows += n_rows, n_pages += s->n_pages, n_guesses += s->n_guesses;
    }
    m->n_passes++;
    device->write(device, b.rows, rows, (uint64_t)b.n_rows * sizeof *rows);
    device->write(device, b.trees, trees, (uint64_t)b.n_trees * sizeof *trees);
    device->write(device, m->scratch.outputs, p->outputs, (uint64_t)p->n_outputs * sizeof *p->outputs);
    return b;
}

bool model_begin(model *m, const pass *p, batch *b, weft_error *err) {
    for (int i = 0; i < p->n_trees; i++)
        if (!admit(m, &p->trees[i], err)) return false;
    *b = describe(m, p);
    m->backend->angles(m->backend, &(op_angles){*b, m->frequencies, m->shape.n_pairs, m->shape.rope_magnitude,
                                                p->position_shift, m->scratch.angles});
    return true;
}

void model_embed(const model *m, const batch *b, buffer *out) {
    const projection *table = &m->embedding;
    m->backend->embed(m->backend, &(op_embed){*b, table->matrices[0], table->remainder, table->channel_scales, out});
}

buffer *model_join_streams(model *m, buffer *streams, int n_rows) {
    if (!m->shape.n_streams) return streams;
    mixer_enter(m, &m->last_mixer, streams, n_rows);
    return m->scratch.residual;
}

void model_tap(model *m, const taps *t, int layer, buffer *streams, int n_rows) {
    const model_shape *s = &m->shape;
    uint64_t row_bytes = sizeof(float) * (uint64_t)s->hidden;
    for (int i = 0; t && i < t->count; i++) {
        op_move_rows op = {.to = buffer_at(t->out, (uint64_t)i * row_bytes),
                           .from = buffer_at(streams, (uint64_t)(i % MAX(s->n_streams, 1)) * row_bytes),
                           .n_rows = n_rows,
                           .cols = s->hidden,
                           .to_stride = t->count * s->hidden,
                           .from_stride = residual_width(s)};
        if (MIN(t->layers[i], s->n_layers - 1) != layer) continue;
        if (t->layers[i] == s->n_layers) {
            projection norm = {.norm = m->head.norm, .cols = s->hidden};
            op.from = projection_prepare(m, &norm, model_join_streams(m, streams, n_rows), NULL, n_rows).floats;
            op.from_stride = s->hidden;
        }
        m->backend->move_rows(m->backend, &op);
    }
}

void model_run_layers(model *m, const batch *b, const pass *p) {
    for (int i = p->first_layer; i < (p->end_layer ? p->end_layer : m->shape.n_layers); i++) {
        m->family->run_layer(m, b, &m->layers[i]);
        if (m->steering.mark && i == m->steering.layer) steering_run(m, b);
        for (const taps *t = p->taps; t; t = t->more) model_tap(m, t, i, m->scratch.streams, b->n_rows);
    }
    if (p->n_outputs) model_join_streams(m, m->scratch.streams, b->n_rows);
}

void model_run_head(model *m, int n_outputs) {
    const scratch *s = &m->scratch;
    activations in = projection_prepare(m, &m->head, s->residual, s->outputs, n_outputs);
    m->backend->multiply(
        m->backend, &(op_multiply){.in = in, .n_matrices = 1, .matrices = {m->head.matrices[0]}, .out = {s->logits}});
    if (m->head.remainder.data) m->backend->refine(m->backend, &(op_refine){in, m->head.remainder, s->logits});
}

bool model_forward(model *m, const pass *p, weft_error *err) {
    batch b;
    if (!model_begin(m, p, &b, err)) return false;
    backend *device = m->backend;
    const scratch *s = &m->scratch;
    uint64_t residual_bytes = (uint64_t)b.n_rows * (uint64_t)residual_width(&m->shape) * sizeof(float);
    if (p->residual_in) {
        device->copy(device, &(op_copy){s->streams, p->residual_in, residual_bytes});
    } else {
        model_embed(m, &b, s->residual);
        streams_spread(m, s->residual, b.n_rows, false);
    }
    model_run_layers(m, &b, p);
    if (p->residual_out) device->copy(device, &(op_copy){p->residual_out, s->streams, residual_bytes});
    if (p->n_outputs) model_run_head(m, p->n_outputs);
    return true;
}

uint64_t model_pass_bytes(const model *m, int n_rows, int depth) {
    double unchosen = m->shape.n_experts ? 1 - (double)m->shape.n_chosen / m->shape.n_experts : 0;
    uint64_t more_experts = (uint64_t)((double)m->routed_bytes * (unchosen - pow(unchosen, n_rows)));
    return m->pass_bytes + more_experts + model_cache_bytes(m, depth) + m->pools.states.page_bytes;
}

void model_commit(model *m, sequence *s, int guess) {
    if (!s->n_guesses) return;
    assert(sequence_can_rewind(s) || guess < 0 || s->guess_pass == m->n_passes);
    commit_plan plan = {0};
    sequence_commit(s, guess, &plan);
    m->backend->write(m->backend, m->scratch.commit, &plan, sizeof plan);
    buffer *accepted = buffer_at(m->scratch.commit, offsetof(commit_plan, path));
    for (const layer *l = m->layers; l < m->layers + m->shape.n_layers; l++) {
        if (l->recurrent) delta_commit(m, &l->delta, accepted);
        else if (m->shape.latent.n_heads) latent_commit(m, &l->latent, accepted);
        else attention_commit(m, &l->attention, buffer_at(m->scratch.commit, offsetof(commit_plan, moves)));
    }
}
