/* Tries other settings against the best so far. Two take turns, so that a noisy spell touches both. */
#include "cli/cli.h"
#include "cli/terminal.h"
#include "os/system.h"
#include "os/threads.h"
#include "runtime/open.h"
#include "runtime/tuning.h"

#include <stdio.h>

enum { PAIRS = 6, SECONDS = 50, DRAFTS = 7, TILE_ROWS = 32 };
static const double least_gain = 1.02, least_seconds = 0.05;

typedef enum { DECODING, TILES, PREFILL } workload;

/* The cheapest trials come first, for a model on which the time runs out. */
static const struct {
    tuned setting;
    workload work;
    int values[3];
} trials[] = {{.setting = TUNED_PREFETCH_KIB, .work = DECODING, .values = {16, 48, 96}},
              {.setting = TUNED_TILE_TOKENS, .work = TILES, .values = {4}},
              {.setting = TUNED_PREFILL_ROWS, .work = PREFILL, .values = {64, 32, 256}}};

typedef struct {
    opened_model opened;
    tuning tuning;
} contender;

typedef struct {
    const arguments *arguments;
    contender best;
    double deadline;
    weft_error *err;
} search;

static bool open_contender(const search *s, int threads, contender *out) {
    weft_load_options options = load_options(s->arguments);
    options.device = "cpu";
    options.draft = "none";
    options.threads = threads;
    options.context = MAX_TREE_ROWS;
    if (!open_model(&out->opened, s->arguments->operands[0], &options, ALSO_CONFIGS, s->err)) return false;
    out->tuning = out->opened.device->backend->tuning;
    return true;
}

static bool run_chain(const search *s, executor *x, int n_rows, int n_outputs) {
    int32_t tokens[MAX_TREE_ROWS];
    for (int i = 0; i < n_rows; i++) tokens[i] = i % x->model->shape.vocabulary;
    int32_t outputs[1 + DRAFTS];
    for (int i = 0; i < n_outputs; i++) outputs[i] = i;
    sequence work = sequence_new(&x->kv);
    token_tree chain = {.sequence = &work, .tokens = tokens, .n_committing = n_rows};
    bool ok = (!interrupted() || FAIL(s->err, WEFT_ERR_CANCELLED, "stopped")) &&
              executor_forward(x, &(pass){.trees = &chain, .n_trees = 1, .outputs = outputs, .n_outputs = n_outputs},
                               s->err) &&
              executor_wait(x, s->err);
    sequence_clear(&work);
    return ok;
}

/* Tokens a second, or 0 on failure. Decoding is a plain pass and a speculative one. */
static double speed_of(const search *s, const contender *c, workload work) {
    executor *x = c->opened.instance.executor;
    x->device->backend->tuning = c->tuning;
    int rows = MIN(work == PREFILL ? c->tuning.prefill_rows : TILE_ROWS, x->kv.context);
    double start = clock_seconds(), tokens = 0;
    do {
        if (work != DECODING ? !run_chain(s, x, rows, 0)
                             : !run_chain(s, x, 1, 1) || !run_chain(s, x, 1 + DRAFTS, 1 + DRAFTS))
            return 0;
        tokens += work != DECODING ? rows : 2 + DRAFTS;
    } while (clock_seconds() - start < least_seconds);
    return tokens / (clock_seconds() - start);
}

/* A winner is ahead in every pair, which one of equal speed is less than once in 64 times. */
static bool duel(const search *s, const contender *rival, workload work, const char *label, bool *won) {
    double gain = 0;
    int pairs = 0;
    for (*won = true; *won && pairs < PAIRS && clock_seconds() < s->deadline; pairs++) {
        double speeds[2];
        for (int turn = 0, side = pairs % 2; turn < 2; turn++, side = !side)
            if ((speeds[side] = speed_of(s, side ? rival : &s->best, work)) == 0) return false;
        gain += speeds[1] / speeds[0];
        *won = speeds[1] > least_gain * speeds[0];
    }
    if (*won && pairs < PAIRS) {
        *won = false;
        fprintf(stderr, "%s: out of time\n", label);
    } else fprintf(stderr, "%s: %.2f times the speed, %s\n", label, gain / pairs, *won ? "kept" : "not kept");
    return true;
}

static bool try_threads(search *s, int threads) {
    contender rival = {0};
    bool won = false;
    bool ok = open_contender(s, threads, &rival) && speed_of(s, &rival, DECODING) > 0 &&
              duel(s, &rival, DECODING, path_format("threads %d", threads).text, &won);
    close_model(ok && won ? &s->best.opened : &rival.opened);
    if (ok && won) s->best = rival;
    return ok;
}

static bool try_value(search *s, tuned setting, int value, workload work) {
    contender rival = s->best;
    bool won;
    if (!value || (work == PREFILL && value > rival.opened.instance.executor->kv.context)) return true;
    *tuned_value(&rival.tuning, setting) = value;
    if (!duel(s, &rival, work, path_format("%s %d", tuned_name(setting), value).text, &won)) return false;
    if (won) s->best = rival;
    return true;
}

static bool run(const arguments *a, weft_error *err) {
    search s = {.arguments = a, .err = err};
    int cores = MIN(system_cores(), MAX_THREADS);
    /* Fewer threads spare slow cores and a full bus; more use both threads of a core. */
    const int threads[] = {cores, MIN(2 * cores, MAX_THREADS), cores - 1, 3 * cores / 4, cores / 2};
    bool ok = open_contender(&s, cores, &s.best) && speed_of(&s, &s.best, DECODING) > 0;
    s.deadline = clock_seconds() + SECONDS;
    for (size_t i = 1; ok && i < COUNT_OF(threads) && clock_seconds() < s.deadline; i++)
        if (threads[i] && threads[i] != threads[i - 1]) ok = try_threads(&s, threads[i]);
    for (size_t i = 0; i < COUNT_OF(trials); i++)
        for (size_t j = 0; ok && j < COUNT_OF(trials[i].values); j++)
            ok = try_value(&s, trials[i].setting, trials[i].values[j], trials[i].work);
    ok = ok && tuning_save(s.best.opened.device->backend->threads, s.best.tuning, err);
    if (ok) printf("threads %d\n", s.best.opened.device->backend->threads);
    for (tuned i = 0; ok && i < N_TUNED; i++) printf("%s %d\n", tuned_name(i), *tuned_value(&s.best.tuning, i));
    close_model(&s.best.opened);
    return ok;
}

const command tune_command = {
    .name = "tune",
    .operands = "MODEL",
    .summary = "Find the CPU settings that are fastest on this machine, and keep them.",
    .min_operands = 1,
    .max_operands = 1,
    .options = OPTION_BIT(OPTION_QUANT),
    .run = run,
};
