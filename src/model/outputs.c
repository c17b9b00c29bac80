/* The calls that wait for a pass's results. The backend does all the work that grows with the vocabulary, and the host
 * chooses among the best logits. */
#include "model/model.h"

#include <math.h>

/* scratch.top has the places and the values of each row's best logits, and then the tails. The host's copy is alike. */
static op_top top_of(const model *m, int n_rows, int cols, int count) {
    const scratch *s = &m->scratch;
    count = MIN(count, cols);
    return (op_top){s->logits, n_rows, cols, count, s->top, buffer_at(s->top, 4 * (uint64_t)(n_rows * count))};
}

static uint64_t top_bytes(const op_top *top) { return sizeof(candidate) * (uint64_t)(top->n_rows * top->count); }
static uint64_t tails_bytes(int n_rows) { return sizeof(logit_tail) * TAIL_PARTS * (uint64_t)n_rows; }

/* Waits for `top`, and for so many rows' tails after it. */
static bool read_candidates(model *m, const op_top *top, int n_tails, candidate *out, int count, weft_error *err) {
    if (!m->backend->read(m->backend, m->outputs.top, top->places, top_bytes(top) + tails_bytes(n_tails), err))
        return false;
    const int32_t *places = (const int32_t *)m->outputs.top;
    const float *values = (const float *)(places + top->n_rows * top->count);
    for (int row = 0; row < top->n_rows; row++)
        for (int i = 0, at = row * top->count; i < count; i++, at++)
            *out++ = i < top->count ? (candidate){values[at], places[at]} : (candidate){-INFINITY, 0};
    return true;
}

bool model_read_logits(model *m, float *out, int first, int count, weft_error *err) {
    uint64_t row = (uint64_t)m->shape.vocabulary * sizeof *out;
    return m->backend->read(m->backend, out, buffer_at(m->scratch.logits, (uint64_t)first * row), (uint64_t)count * row,
                            err) &&
           (!count || !isnan(out[0]) ||
            FAIL(err, WEFT_ERR_FORMAT, "%s: the logits are NaN; the weights are damaged", m->source->name));
}

bool model_read_top(model *m, candidate *out, int n_rows, int cols, int count, weft_error *err) {
    op_top top = top_of(m, n_rows, cols, count);
    m->backend->top(m->backend, &top);
    return read_candidates(m, &top, 0, out, count, err);
}

/* Of these outputs, as their requests say. */
static void sum_tails(model *m, const sampler *s, int first, int count) {
    op_top all = top_of(m, m->outputs.count, m->shape.vocabulary, BEST_LOGITS), some = all;
    some.in = buffer_at(all.in, sizeof(float) * (uint64_t)first * (uint64_t)all.cols);
    some.values = buffer_at(all.values, sizeof(float) * (uint64_t)(first * all.count));
    some.n_rows = count;
    uint64_t at = top_bytes(&all) + tails_bytes(first);
    buffer *requests = m->scratch.tail_requests;
    m->backend->write(m->backend, requests, m->outputs.tails + first, sizeof(tail_request) * (uint64_t)count);
    m->backend->tail(m->backend, &(op_tail){some, s->n_tokens, requests, buffer_at(m->scratch.top, at)});
}

bool model_read_best(model *m, const sampler *s, candidate (*out)[BEST_LOGITS], const planned_draw *draws, int count,
                     weft_error *err) {
    bool any = false;
    m->outputs.count = count;
    for (int i = 0; i < count; i++) {
        const sampling *how = m->backend->is_card && draws ? draws[i].how : NULL;
        bool likely = how && how->temperature > 0 && (!how->top_k || how->top_k > BEST_LOGITS * 3 / 4);
        m->outputs.tails[i] =
            likely ? (tail_request){sampler_noise_key(how, draws[i].length), how->temperature} : (tail_request){0};
        any |= likely;
    }
    op_top top = top_of(m, count, m->shape.vocabulary, BEST_LOGITS);
    m->backend->top(m->backend, &top);
    if (any) sum_tails(m, s, 0, count);
    return read_candidates(m, &top, any ? count : 0, *out, BEST_LOGITS, err);
}

static bool find_tail(model *m, const sampler *s, int output, tail_request wanted, logit_tail *all, weft_error *err) {
    op_top top = top_of(m, m->outputs.count, m->shape.vocabulary, BEST_LOGITS);
    uint64_t at = top_bytes(&top) + tails_bytes(output);
    logit_tail *parts = (logit_tail *)(m->outputs.top + at);
    tail_request *known = &m->outputs.tails[output];
    if (known->key != wanted.key || known->temperature != wanted.temperature) {
        *known = wanted;
        sum_tails(m, s, output, 1);
        if (!m->backend->read(m->backend, parts, buffer_at(m->scratch.top, at), tails_bytes(1), err)) return false;
    }
    *all = parts[0];
    for (int i = 1; i < TAIL_PARTS; i++) *all = join_tails(*all, parts[i]);
    return true;
}

int32_t model_sample(model *m, sampler *s, const sampling *how, int output, const candidate best[BEST_LOGITS],
                     const token_list *history, size_t n_prompt, weft_error *err) {
    int32_t token = sampler_choose_among(s, how, best, BEST_LOGITS, NULL, history->ids, history->count, n_prompt);
    if (token < 0 && how->temperature > 0) {
        logit_tail tail;
        tail_request wanted = {sampler_noise_key(how, history->count), how->temperature};
        if (!find_tail(m, s, output, wanted, &tail, err)) return -1;
        token = sampler_choose_among(s, how, best, BEST_LOGITS, &tail, history->ids, history->count, n_prompt);
    }
    if (token >= 0) return token;
    float **row = &m->outputs.row;
    if (!*row && !(*row = arena_alloc(&m->memory, (size_t)m->shape.vocabulary, sizeof **row)))
        return FAIL_MEMORY(err), -1;
    return model_read_logits(m, *row, output, 1, err)
               ? sampler_choose(s, how, *row, history->ids, history->count, n_prompt)
               : -1;
}
