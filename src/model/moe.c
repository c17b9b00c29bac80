/* The mixture-of-experts block. */
#include "model/loader.h"

#include <stdlib.h>

static int experts_in(const model_shape *s) { return s->n_experts + (s->shared_expert_width > 0); }

/* A layer's experts are separate tensors, one stack for each kind, or a stack whose entries are gate rows, then up
 * rows. */
static void load_routed(loader *l, projection *input, matrix *out, int number, const char *kind, int rows, int cols) {
    int n = l->model->shape.n_experts;
    path name = path_format("mlp.experts.%d.%s", number, kind), stack = path_format("mlp.experts.%s", kind);
    matrix_source from = {
        name.text, rows, cols, SPARSE | ROUTED | (number >= l->model->shape.n_chosen ? NOT_COUNTED : 0), {0}};
    if (has_tensor(l, stack.text)) from.part = (matrix_part){stack.text, n, rows, number, 0};
    else if (kind[0] != 'd' && has_tensor(l, "mlp.experts.gate_up_proj"))
        from.part = (matrix_part){"mlp.experts.gate_up_proj", n, 2 * rows, number, kind[0] == 'u' ? rows : 0};
    load_matrix_from(l, input, out, &from);
}

void moe_load(loader *l, moe_weights *w) {
    const model_shape *s = &l->model->shape;
    int hidden = s->hidden, width = s->expert_width, shared = s->shared_expert_width;
    w->experts = arena_alloc(&l->model->memory, (size_t)experts_in(s), sizeof *w->experts);
    if (!w->experts) load_fail_memory(l);
    w->router.norm = load_norm(l, "post_attention_layernorm.weight", hidden);
    load_matrix(l, &w->router, "mlp.gate", s->n_experts, hidden, NEVER_ROUNDED);
    if (shared) load_matrix(l, &w->router, "mlp.shared_expert_gate", 1, hidden, NEVER_ROUNDED);
    for (int i = 0; w->experts && i < s->n_experts; i++) {
        expert_weights *e = &w->experts[i];
        load_routed(l, &w->router, &e->gate, i, "gate_proj", width, hidden);
        load_routed(l, &w->router, &e->up, i, "up_proj", width, hidden);
        load_routed(l, &e->down, &e->down.matrices[0], i, "down_proj", hidden, width);
    }
    if (!shared || !w->experts) return;
    expert_weights *e = &w->experts[s->n_experts];
    load_matrix_from(l, &w->router, &e->gate, &(matrix_source){"mlp.shared_expert.gate_proj", shared, hidden, 0, {0}});
    load_matrix_from(l, &w->router, &e->up, &(matrix_source){"mlp.shared_expert.up_proj", shared, hidden, 0, {0}});
    load_matrix(l, &e->down, "mlp.shared_expert.down_proj", hidden, shared, 0);
}

void moe_write_table(loader *l, moe_weights *w) {
    size_t count = (size_t)experts_in(&l->model->shape);
    expert *table = calloc(count, sizeof *table);
    w->only_q4 = true;
    for (size_t i = 0; table && i < count; i++) {
        const expert_weights *e = &w->experts[i];
        table[i] = (expert){e->gate, e->up, e->down.matrices[0], e->down.channel_scales, e->down.squares};
        w->only_q4 &= e->gate.type == WEIGHT_Q4 && e->up.type == WEIGHT_Q4 && table[i].down.type == WEIGHT_Q4;
    }
    w->table = load_values(l, table, count * sizeof *table);
    free(table);
}

void moe_run(model *m, const batch *b, const moe_weights *w) {
    const scratch *s = &m->scratch;
    activations in = project_in(m, b, &w->router);
    m->backend->experts(m->backend, &(op_experts){.in = in,
                                                  .router_logits = s->products[0],
                                                  .renormalize = m->shape.renormalize,
                                                  .shared_logits = m->shape.shared_expert_width ? s->products[1] : NULL,
                                                  .experts = w->table,
                                                  .n_experts = m->shape.n_experts,
                                                  .n_chosen = m->shape.n_chosen,
                                                  .widest = MAX(m->shape.expert_width, m->shape.shared_expert_width),
                                                  .only_q4 = w->only_q4,
                                                  .work = s->expert_work,
                                                  .out = s->residual});
}
