/* The forward pass and the commit. */
#include "model/executor.h"

#include "model/stages.h"
#include "model/steering.h"
#include "model/vision/image_rows.h"

#include <assert.h>

static bool admit(const executor *x, const token_tree *t, weft_error *err) {
    if (!model_check_tokens(x->model, t->tokens, (size_t)t->n_committing + (size_t)t->n_drafts, err)) return false;
    if (t->sequence->length + t->n_committing > x->kv.context)
        return FAIL(err, WEFT_ERR_CONTEXT, "the context of %d tokens is full", x->kv.context);
    return sequence_reserve(t->sequence, tree_slots(t), err) &&
           sequence_reserve_window(t->sequence, tree_slots(t), err);
}

void enqueue_table_angles(executor *x, const batch *b, int table, int position_shift, buffer *out) {
    const rope_table *rope = &x->model->shape.ropes[table];
    if (!x->model->frequencies[table] || !rope->n_pairs) return;
    uint64_t offset = executor_has_short_rope(x) ? sizeof rope->frequencies : 0;
    enqueue_angles(x->device, &(op_angles){.batch = *b,
                                           .frequencies = buffer_at(x->model->frequencies[table], offset),
                                           .n_pairs = rope->n_pairs,
                                           .magnitude = rope->magnitude,
                                           .shift = position_shift,
                                           .out = out});
}

void enqueue_rope_angles(executor *x, const batch *b, int position_shift) {
    for (int i = 0; i < MAX_ROPES; i++) enqueue_table_angles(x, b, i, position_shift, x->scratch.angles[i]);
}

void input_from_buffer(void *user, executor *x, const batch *b, buffer *residual) {
    uint64_t size = float_bytes(b->n_rows, residual_width(&x->model->shape));
    enqueue_copy(x->device, &(op_copy){.to = residual, .from = user, .size = size});
}

static void embed(executor *x, const batch *b, const pass *p, buffer *out) {
    enqueue_embeddings(x->model, b, out);
    write_image_embeddings(x, p, out);
}

static void make_input(executor *x, const batch *b, const pass *p) {
    if (x->model->shape.layer_input_width) {
        embed(x, b, p, x->scratch.branch);
        layer_inputs_run(x, b);
    }
    if (p->input) {
        p->input(p->input_user, x, b, x->scratch.streams);
        return;
    }
    embed(x, b, p, x->scratch.residual);
    streams_spread(x, x->scratch.streams, x->scratch.residual, b->n_rows, false);
}

void executor_run_layer(executor *x, const batch *b, int number) {
    const layer *w = &x->model->layers[number];
    bool has_streams = x->model->shape.streams.count;
    for (int i = 0; i < count_blocks(w->spec); i++) {
        if (has_streams) mixer_enter(x, &w->mixers[i], x->scratch.streams, b->n_rows);
        if (x->model->shape.filters.n_taps) filter_run_block(x, b, w, i);
        else w->spec->blocks[i]->run(x, b, w);
        if (has_streams) mixer_leave(x, b->n_rows);
    }
    if (x->steering.hash && number == x->steering.layer) steering_run(x, b);
}

static void store_layer(executor *x, const batch *b, const layer *w, buffer *norm) {
    if (x->model->shape.streams.count && !norm) mixer_enter(x, &w->mixers[0], x->scratch.streams, b->n_rows);
    w->spec->blocks[0]->store(x, b, w, norm);
}

buffer *join_streams(executor *x, buffer *streams, int n_rows) {
    if (!x->model->shape.streams.count) return streams;
    mixer_enter(x, &x->model->last_mixer, streams, n_rows);
    return x->scratch.residual;
}

void take_taps(executor *x, const taps *t, int layer, buffer *streams, int n_rows) {
    const model_shape *s = &x->model->shape;
    for (int i = 0; i < t->count; i++) {
        if (MIN(t->layers[i], s->n_layers - 1) != layer) continue;
        op_move_rows op = {.to = buffer_at(t->out, float_bytes(i, s->hidden)),
                           .from =
                               buffer_at(streams, float_bytes(t->summed ? 0 : i % MAX(s->streams.count, 1), s->hidden)),
                           .n_rows = n_rows,
                           .cols = s->hidden,
                           .to_stride = t->count * s->hidden,
                           .from_stride = residual_width(s)};
        if (t->layers[i] == s->n_layers) {
            projection norm = {.norm = x->model->head.norm, .cols = s->hidden};
            op.from = prepare_inputs(x, &norm, join_streams(x, streams, n_rows), NULL, n_rows).floats;
            op.from_stride = s->hidden;
        }
        enqueue_move_rows(x->device, &op);
        op.add = true;
        for (int stream = 1; t->summed && stream < s->streams.count; stream++) {
            op.from = buffer_at(streams, float_bytes(stream, s->hidden));
            enqueue_move_rows(x->device, &op);
        }
    }
}

static bool only_fills_the_cache(const pass *p) {
    for (const taps *t = p->taps; t; t = t->more)
        if (t->count) return false;
    return !p->n_outputs && !p->residual_out;
}

static void run_layers(executor *x, const batch *b, const pass *p) {
    const model *m = x->model;
    int end = p->end_layer ? p->end_layer : m->end_layer, first_storing = end - p->n_storing_layers;
    if (m->shape.first_kv_sharer && only_fills_the_cache(p)) end = first_storing = m->shape.first_kv_sharer;
    for (int i = p->first_layer; i < first_storing; i++) {
        executor_run_layer(x, b, i);
        for (const taps *t = p->taps; t; t = t->more) take_taps(x, t, i, x->scratch.streams, b->n_rows);
    }
    for (int i = first_storing; i < end; i++) store_layer(x, b, &m->layers[i], p->storing_norm);
}

static void run_head(executor *x, int n_rows, const pass *p) {
    const scratch *s = &x->scratch;
    const model_shape *shape = &x->model->shape;
    const projection *head = p->head ? p->head : &x->model->head;
    activations in = prepare_inputs(x, head, join_streams(x, s->streams, n_rows), s->output_rows, p->n_outputs);
    op_matmul logits = one_matmul(in, head->matrices[0], s->logits);
    enqueue_matmul(x->device, &logits);
    if (head->remainder.data)
        enqueue_refine(x->device, &(op_refine){.in = in, .remainder = head->remainder, .logits = s->logits});
    if (shape->logit_cap > 0)
        enqueue_activate(x->device,
                         &(op_activate){.gate = s->logits,
                                        .n_rows = p->n_outputs,
                                        .cols = head->matrices[0].rows,
                                        .activation = {.kind = ACTIVATION_SOFT_CAP, .limit = shape->logit_cap}});
    if (!p->states_out) return;
    op_move_rows states = whole_rows(p->states_out, in.floats, p->n_outputs, residual_width(shape), false);
    if (shape->streams.count) {
        states.from = s->streams;
        states.rows = s->output_rows;
    }
    enqueue_move_rows(x->device, &states);
}

static void write_outputs(executor *x, const pass *p) {
    device_write(x->device, x->scratch.output_rows, p->outputs, sizeof *p->outputs * (uint64_t)p->n_outputs);
}

/* What follows the last layer. */
static void end_pass(executor *x, int n_rows, const pass *p) {
    if (p->residual_out)
        enqueue_copy(x->device, &(op_copy){.to = p->residual_out,
                                           .from = x->scratch.streams,
                                           .size = float_bytes(n_rows, residual_width(&x->model->shape))});
    if (p->n_outputs) run_head(x, n_rows, p);
    device_submit(x->device);
}

/* A device works on its own if it is a GPU or another rank's. Others compute in the thread that gives them work. */
int executor_pipeline_depth(const executor *x) {
    int depth = 1;
    while ((x = x->next)) depth += x->device->backend->slow_reads;
    return depth;
}

bool executor_start(executor *x, const pass *p, weft_error *err) {
    assert(p->n_outputs <= x->max_outputs);
    if (x->next && !stages_prepare(x, p, err)) return false;
    for (int i = 0; !p->lent && i < p->n_trees; i++)
        if (!admit(x, &p->trees[i], err)) return false;
    batch b = p->lent ? batch_write_readers(&x->batches, p->lent, p->trees->tokens, p->trees->n_drafts)
                      : batch_write(&x->batches, p->trees, p->n_trees, p->first_draft);
    x->attended = p->lent ? p->lent->pools : &x->kv;
    if (!x->next) write_outputs(x, p); /* a write later on would cut the list of operations in two */
    enqueue_rope_angles(x, &b, p->position_shift + (p->lent != NULL));
    write_image_angles(x, &b, p);
    x->sees_ahead = x->model->shape.image_attention && p->images && p->images->embeddings;
    make_input(x, &b, p);
    if (x->next) return stages_start(x, &b, p, err);
    run_layers(x, &b, p);
    end_pass(x, b.n_rows, p);
    return true;
}

bool executor_finish(executor *x, const pass *p, weft_error *err) {
    if (!x->next) return true;
    int n_rows = 0;
    for (int i = 0; i < p->n_trees; i++) n_rows += p->trees[i].n_committing + p->trees[i].n_drafts;
    if (!stages_finish(x, n_rows, p, err)) return false;
    write_outputs(x, p);
    end_pass(x, n_rows, p);
    return true;
}

bool executor_forward(executor *x, const pass *p, weft_error *err) {
    return executor_start(x, p, err) && executor_finish(x, p, err);
}

void executor_commit(executor *x, sequence *s, int draft) {
    if (!s->n_drafts) return;
    assert(draft < 0 || x->next || drafts_are_kept(&x->batches, s));
    commit_plan plan = {0};
    sequence_commit(s, draft, &plan);
    for (; x; x = x->next) {
        const model *m = x->model;
        device_write(x->device, x->scratch.commit_plan, &plan, sizeof plan);
        for (const layer *w = m->layers + m->first_layer; w < m->layers + m->end_layer; w++)
            for (int i = 0; i < count_blocks(w->spec); i++)
                if (w->spec->blocks[i]->commit) w->spec->blocks[i]->commit(x, w, x->scratch.commit_plan);
        device_submit(x->device);
    }
}

bool executor_wait(executor *x, weft_error *err) {
    return device_wait(x->device, err) && model_check_experts(x->model, err) &&
           (!x->next || executor_wait(x->next, err));
}

bool executor_read_logits(executor *x, float *out, int first, int count, weft_error *err) {
    int vocabulary = x->model->shape.vocabulary;
    buffer *from = buffer_at(x->scratch.logits, float_bytes(first, vocabulary));
    if (!device_read(x->device, out, from, float_bytes(count, vocabulary), err) || !model_check_experts(x->model, err))
        return false;
    return !count || !isnan(out[0]) ||
           FAIL(err, WEFT_ERR_FORMAT, "%s: the logits are NaN; the weights are damaged", x->model->source->name);
}
