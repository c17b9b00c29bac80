/* Speed beside this machine's limit. Rounds take every measure in turn, so that a noisy spell touches them all. */
#include "base/system.h"
#include "cli/cli.h"
#include "cli/report.h"
#include "cli/terminal.h"
#include "engine/engine.h"
#include "store/store.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { N_SIZES = 7, MAX_SIZE = 1 << (N_SIZES - 1), PASS_REPEATS = 3, DECODE_TOKENS = 32, PREFILL_TOKENS = 512 };
enum { MAX_SAMPLES = 100 * PASS_REPEATS };

typedef struct {
    double values[MAX_SAMPLES];
    int count;
} samples;

typedef struct {
    model *model;
    drafter *drafter;    /* may be NULL */
    sequence base, work; /* every measure starts from a fork of the base */
    sampler sampler;
    candidate best[MAX_SIZE][BEST_LOGITS];
    uint64_t seed;
    buffer *ballast; /* what the roofline reads: far more than any cache */
    uint64_t ballast_bytes;
    int prefill_tokens;
    samples roofline, decode, prefill, drafting, tree[N_SIZES], chain[N_SIZES];
    weft_error *err;
} bench;

static void record(samples *s, double value) {
    int at = s->count++;
    for (; at > 0 && s->values[at - 1] > value; at--) s->values[at] = s->values[at - 1];
    s->values[at] = value;
}

static double median(const samples *s) { return (s->values[(s->count - 1) / 2] + s->values[s->count / 2]) / 2; }

static bool restart(bench *b, int new_slots) {
    return (!interrupted() || FAIL(b->err, WEFT_ERR_CANCELLED, "stopped")) &&
           sequence_fork(&b->work, &b->base, b->base.length, b->err) &&
           sequence_reserve(&b->work, b->work.length + new_slots, b->err);
}

/* One pass over random tokens, the guesses in a binary tree, with logits for the last `n_outputs`. */
static bool run_pass(bench *b, sequence *s, int n_sure, int n_guesses, int n_outputs) {
    int32_t tokens[MAX_PASS_ROWS], parents[MAX_PASS_ROWS], outputs[MAX_PASS_ROWS];
    for (int i = 0; i < n_sure + n_guesses; i++) {
        tokens[i] = (int32_t)(random_next(&b->seed) % (uint64_t)b->model->shape.vocabulary);
        parents[i] = i / 2 - 1;
        outputs[i] = n_sure + n_guesses - n_outputs + i;
    }
    token_tree tree = {s, tokens, n_sure, n_guesses, parents};
    if (!model_forward(b->model, &(pass){.trees = &tree, .n_trees = 1, .outputs = outputs, .n_outputs = n_outputs},
                       b->err) ||
        !model_read_top(b->model, *b->best, n_outputs, b->model->shape.vocabulary, BEST_LOGITS, b->err))
        return false;
    model_commit(b->model, s, n_guesses - 1);
    return true;
}

static bool prefill(bench *b, sequence *s, int count) {
    for (int done = 0, rows = model_prefill_rows(b->model); done < count; done += rows)
        if (!run_pass(b, s, MIN(rows, count - done), 0, done + rows >= count) ||
            (s == &b->base && !progress_step((progress){.report = show_progress}, "filling the context", (uint64_t)done,
                                             (uint64_t)count, b->err)))
            return false;
    return true;
}

static bool time_pass(bench *b, samples *into, int n_sure, int n_guesses) {
    if (!restart(b, n_sure + n_guesses)) return false;
    double start = clock_seconds();
    if (!run_pass(b, &b->work, n_sure, n_guesses, n_sure + n_guesses)) return false;
    record(into, 1e3 * (clock_seconds() - start));
    return true;
}

/* The dearest way to 16 nodes: a chain, one question at a time, after a round that accepted a few tokens. */
static bool time_drafting(bench *b) {
    enum { ACCEPTED = 4, DEPTH = 15 };
    drafter *d = b->drafter;
    int32_t tokens[(1 + PASS_REPEATS) * ACCEPTED + 1], rows[ACCEPTED];
    for (size_t i = 0; i < COUNT_OF(tokens); i++)
        tokens[i] = (int32_t)(random_next(&b->seed) % (uint64_t)b->model->shape.vocabulary);
    for (int i = 0; i < ACCEPTED; i++) rows[i] = i;
    draft_state state = draft_state_new(d);
    sequence_clear(&b->work);
    bool ok = true;
    for (int length = ACCEPTED; ok && length < (int)COUNT_OF(tokens); length += ACCEPTED) {
        token_tree chain = {.sequence = &b->work, .tokens = tokens + length - ACCEPTED, .n_sure = ACCEPTED};
        ok = model_forward(b->model, &(pass){.trees = &chain, .n_trees = 1, .taps = &d->taps}, b->err) &&
             model_read_logits(b->model, NULL, 0, 0, b->err);
        double start = clock_seconds();
        drafter_accept(d, &state, tokens, length, rows, ACCEPTED);
        ok = ok && (drafter_rehearse(d, &state, tokens, length, DEPTH) || FAIL_MEMORY(b->err));
        if (length > ACCEPTED) record(&b->drafting, 1e3 * (clock_seconds() - start));
    }
    draft_state_clear(d, &state);
    return ok;
}

static bool run_round(bench *b) {
    backend *device = b->model->backend;
    record(&b->roofline, (double)b->ballast_bytes / 1e9 / device->time_reading(device, b->ballast, b->ballast_bytes));

    if (!restart(b, DECODE_TOKENS)) return false;
    double start = clock_seconds();
    for (int i = 0; i < DECODE_TOKENS; i++)
        if (!run_pass(b, &b->work, 1, 0, 1) ||
            model_sample(b->model, &b->sampler, &(sampling){0}, 0, *b->best, &(token_list){0}, 0, b->err) < 0)
            return false;
    record(&b->decode, DECODE_TOKENS / (clock_seconds() - start));

    for (int size = 0; size < N_SIZES; size++)
        for (int i = 0; i < PASS_REPEATS; i++)
            if (!time_pass(b, &b->tree[size], 1, (1 << size) - 1) ||
                (i == 0 && !time_pass(b, &b->chain[size], 1 << size, 0)))
                return false;

    if (!restart(b, b->prefill_tokens)) return false;
    start = clock_seconds();
    if (!prefill(b, &b->work, b->prefill_tokens)) return false;
    record(&b->prefill, b->prefill_tokens / (clock_seconds() - start));
    return !b->drafter || time_drafting(b);
}

static bool set_up(bench *b, int depth) {
    enum { PIECE = 4 << 20, PIECES = 256 };
    model *m = b->model;
    backend *device = m->backend;
    b->base = b->work = sequence_new(&m->pools);
    b->prefill_tokens = MIN(b->prefill_tokens, m->context - depth);
    if (m->context - depth < MAX(MAX_SIZE, DECODE_TOKENS))
        return FAIL(b->err, WEFT_ERR_CONTEXT, "a depth of %d leaves no room to measure in a context of %d", depth,
                    m->context);
    b->ballast_bytes = PIECE * MAX(1, MIN(PIECES, device->available_memory(device) / 4 / PIECE));
    b->ballast = device->allocate(device, b->ballast_bytes);
    float *noise = b->ballast ? malloc(PIECE) : NULL;
    if (!noise) return FAIL_MEMORY(b->err);
    for (size_t i = 0; i < PIECE / sizeof *noise; i++) noise[i] = random_float(&b->seed);
    for (uint64_t at = 0; at < b->ballast_bytes; at += PIECE)
        device->write(device, buffer_at(b->ballast, at), noise, PIECE);
    free(noise);
    /* The last pass only brings the weights into memory. */
    return sampler_init(&b->sampler, m->shape.vocabulary, b->err) && prefill(b, &b->base, depth) &&
           restart(b, MAX_SIZE) && run_pass(b, &b->work, MAX_SIZE, 0, MAX_SIZE);
}

static void report_sizes(bytes *r, const char *key, const samples sizes[N_SIZES]) {
    report_key(r, key);
    bytes_append_text(r, "{");
    for (int size = 0; size < N_SIZES; size++)
        report_number(r, path_format("%d", 1 << size).text, median(&sizes[size]));
    bytes_append_text(r, "}");
}

static bool report(const bench *b, bool as_json) {
    const model *m = b->model;
    uint64_t token_bytes = model_pass_bytes(m, 1, b->base.length + DECODE_TOKENS / 2);
    double roofline = median(&b->roofline), decode = median(&b->decode), used = decode * (double)token_bytes / 1e9;
    if (!as_json) {
        printf("%s%s | %s, %d threads | depth %d\n", m->quant, m->random ? ", RANDOM WEIGHTS" : "", m->backend->name,
               m->backend->threads, b->base.length);
        printf("memory   %.1f GB/s\n", roofline);
        printf("decode   %.1f tok/s at %s a token: %.1f GB/s, %.0f%% of the memory's\n", decode,
               human_bytes(token_bytes).text, used, 100 * used / roofline);
        printf("prefill  %.1f tok/s over %d tokens\n\nnodes  tree, ms  chain, ms\n", median(&b->prefill),
               b->prefill_tokens);
        for (int size = 0; size < N_SIZES; size++)
            printf("%5d %9.1f %10.1f\n", 1 << size, median(&b->tree[size]), median(&b->chain[size]));
        if (b->drafter) printf("\ndrafting a chain of 16 nodes  %.1f ms\n", median(&b->drafting));
        return true;
    }
    bytes r = {0};
    report_number(&r, "roofline_gb_s", roofline);
    report_number(&r, "bytes_per_token", (double)token_bytes);
    report_number(&r, "decode_tok_s", decode);
    report_number(&r, "decode_gb_s", used);
    report_number(&r, "prefill_tok_s", median(&b->prefill));
    report_number(&r, "prefill_tokens", b->prefill_tokens);
    report_sizes(&r, "pass_ms", b->tree);
    report_sizes(&r, "chain_ms", b->chain);
    if (b->drafter) report_number(&r, "draft_ms", median(&b->drafting));
    report_number(&r, "depth", b->base.length);
    report_flag(&r, "random_weights", m->random);
    report_text(&r, "quant", m->quant);
    report_text(&r, "device", m->backend->name);
    report_number(&r, "threads", m->backend->threads);
    return report_print(&r, b->err);
}

static bool run(const arguments *a, weft_error *err) {
    weft_load_options options = load_options(a);
    if (!options.draft) options.draft = "none";
    opened_model opened;
    bench b = {.err = err, .prefill_tokens = option_int(a, OPTION_PREFILL, PREFILL_TOKENS)};
    int rounds = option_int(a, OPTION_ROUNDS, 3);
    bool ok = store_open(&opened, a->operands[0], &options, true, err);
    b.model = opened.model;
    b.drafter = opened.guesses.drafter;
    ok = ok && set_up(&b, option_int(a, OPTION_DEPTH, 0));
    for (int round = 0; ok && round < rounds; round++)
        ok = progress_step((progress){.report = show_progress}, "measuring", (uint64_t)round, (uint64_t)rounds, err) &&
             run_round(&b);
    clear_progress();
    ok = ok && report(&b, a->text[OPTION_JSON]);
    sequence_clear(&b.work);
    sequence_clear(&b.base);
    sampler_free(&b.sampler);

    store_close(&opened);
    return ok;
}

const command bench_command = {"bench",
                               "MODEL",
                               "Measure speed beside the memory's limit.\n"
                               "MODEL may be a config.json, which gives random weights of that shape.",
                               1,
                               1,
                               LOAD_OPTIONS | OPTION_RANGE(OPTION_DEPTH, OPTION_JSON),
                               run};
