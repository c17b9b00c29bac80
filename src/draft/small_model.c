/* A smaller model with the target's vocabulary. */
#include "draft/drafter.h"

#include <string.h>

static bool load(drafter *d, const drafter_files *files, const model_options *options, weft_error *err) {
    const family *known;
    model_shape ours;
    const model_shape *theirs = &d->target->shape;
    if (!family_read(files->main, &known, &ours, err)) return false;
    if (ours.vocabulary != theirs->vocabulary)
        return FAIL(err, WEFT_ERR_FORMAT,
                    "%s has a vocabulary of %d tokens, but the target has %d; draft with a model of the same series",
                    files->main->name, ours.vocabulary, theirs->vocabulary);
    model_options how = *options;
    how.context = MIN(how.context, ours.max_context);
    return (d->model = model_load(files->main, d->target->backend, &how, err));
}

static bool run_chain(drafter *d, draft_state *s, const int32_t *tokens, int n, int n_outputs) {
    token_tree chain = {.sequence = &s->sequence, .tokens = tokens, .n_sure = n};
    pass p = {.trees = &chain, .n_trees = 1, .outputs = &(int32_t){n - 1}, .n_outputs = n_outputs};
    return model_forward(d->model, &p, NULL);
}

static bool follow(drafter *d, draft_state *s, const int32_t *tokens, int n) { return run_chain(d, s, tokens, n, 0); }

static bool begin(drafter *d, draft_state *s, const int32_t *tokens, int n, answer *out) {
    return run_chain(d, s, tokens, n + 1, 1) && shortlist_read_top(&d->shortlist, d->model, out, 1);
}

static bool ask(drafter *d, draft_state *s, int first, int count, answer *out) {
    question_pass p;
    question_pass_init(&p, d, &s->sequence, first, count, 1);
    memcpy(s->guessed + first - 1, p.tokens, (size_t)count * sizeof *p.tokens);
    return model_forward(d->model, &p.pass, NULL) && shortlist_read_top(&d->shortlist, d->model, out, count);
}

const drafter_kind small_model_drafter = {"model", load, follow, begin, ask};
