/* A card with less and less memory: its host takes routed experts first, then layers, and the logits stay. */
#include "deferred.h"
#include "random_model.h"

#include <math.h>

enum { LENGTH = 24 };

typedef struct {
    bool fits;
    host_share share;
    uint64_t weight_bytes;
    float logits[LENGTH][VOCABULARY];
} outcome;

/* With a `chunk` of 0 it only loads. */
static outcome run_with(const char *config, uint64_t memory, int chunk) {
    checkpoint source;
    weft_error err;
    backend *card = tests_the_cpu() ? deferred_open(1) : backend_open(TESTED_DEVICE, 1, NULL);
    backend *b = backend_with_host(card, backend_open("cpu", 2, NULL), NULL);
    model_options options = {
        .random_quant = "q8", .context = LENGTH, .sequences = 1, .may_split = true, .memory = memory};
    model *m = model_load(config_only(&source, config), b, &options, &err);
    outcome o = {m != NULL};
    if (m) o.share = m->host_share, o.weight_bytes = m->weight_bytes;
    else assert_int_equal(err.code, WEFT_ERR_MEMORY);
    int32_t numbers[LENGTH];
    for (int i = 0; i < LENGTH; i++) numbers[i] = i;
    sequence s = sequence_new(m ? &m->pools : NULL);
    for (int at = 0; m && chunk && at < LENGTH; at += chunk) {
        pass p = {&(token_tree){.sequence = &s, .tokens = numbers + at, .n_sure = chunk}, 1, numbers, chunk};
        if (!model_forward(m, &p, &err) || !model_read_logits(m, o.logits[at], 0, chunk, &err))
            fail_msg("%s", err.message);
    }
    sequence_clear(&s);
    b->destroy(b);
    model_free(m);
    arena_free(&source.memory);
    return o;
}

/* The median of the rows' relative distances, since rounding may tip a choice of experts in a few. */
static bool mostly_near(const outcome *a, const outcome *b) {
    int near = 0;
    for (int row = 0; row < LENGTH; row++) {
        double error = 0, size = 0;
        for (int i = 0; i < VOCABULARY; i++)
            error += pow(a->logits[row][i] - b->logits[row][i], 2), size += pow(b->logits[row][i], 2);
        near += sqrt(error / size) < 0.04;
    }
    return near > LENGTH / 2;
}

static void squeeze(const char *config, int expert_layers, int n_layers) {
    outcome whole = run_with(config, 0, LENGTH), last = whole;
    assert_true(whole.fits && !whole.share.bytes);
    uint64_t memory = 0, step = whole.weight_bytes / 12;
    for (uint64_t more = 1 << 28; more > step / 2; more /= 2) {
        outcome o = run_with(config, memory + more, 0);
        if (!o.fits || o.share.bytes) memory += more;
    }
    bool only_experts = false;
    for (; last.share.whole_layers < n_layers; memory -= step) {
        last = run_with(config, memory, LENGTH);
        assert_true(last.fits && last.share.bytes && mostly_near(&last, &whole));
        assert_true(!last.share.whole_layers || last.share.expert_layers == expert_layers);
        only_experts |= !last.share.whole_layers;
    }
    assert_int_equal(only_experts, expert_layers > 0);
    outcome one_by_one = run_with(config, memory, 1);
    assert_memory_equal(one_by_one.logits, last.logits, sizeof last.logits);
    assert_true(!run_with(config, 1 << 20, 0).fits);
}

static void a_dense_model_loses_layers(void **state) {
    (void)state;
    squeeze(configs[0], 0, 2);
}

static void a_mixture_loses_its_experts_first(void **state) {
    (void)state;
    squeeze(configs[2], 3, 3);
    squeeze(LATENT_CONFIG, 3, 3);
}

static void a_limit_counts_the_buffers_of_a_card(void **state) {
    (void)state;
    uint64_t buffers = 0, least[2] = {0};
    for (int lazy = 0; lazy < 2; lazy++)
        for (uint64_t more = 1 << 28; more > 1000; more /= 2) {
            checkpoint source;
            backend *b = backend_open("cpu", 1, NULL);
            b->is_card = !lazy;
            model_options options = {.random_quant = "q8", .context = LENGTH, .memory = least[lazy] + more};
            model *m = model_load(config_only(&source, configs[0]), b, &options, NULL);
            if (m) buffers = m->buffer_bytes;
            else least[lazy] += more;
            b->destroy(b);
            model_free(m);
            arena_free(&source.memory);
        }
    assert_true(buffers > 10000 && least[0] == least[1]);
}

static uint64_t no_memory(backend *b) { return (void)b, 0; }
static buffer *no_buffer(backend *b, uint64_t size) { return (void)b, (void)size, NULL; }

static void a_full_card_is_named(void **state) {
    (void)state;
    const char *messages[] = {"of card memory and 0 B is available; close other programs", "out of card memory"};
    for (size_t i = 0; i < COUNT_OF(messages); i++) {
        checkpoint source;
        weft_error err;
        backend *b = backend_open(TESTED_DEVICE, 1, NULL);
        b->available_memory = no_memory, b->is_card |= tests_the_cpu();
        if (i) b->allocate = no_buffer;
        assert_true(!model_load(config_only(&source, configs[0]), b, &(model_options){.random_quant = "q8"}, &err));
        if (!strstr(err.message, messages[i])) fail_msg("%s", err.message);
        b->destroy(b);
        arena_free(&source.memory);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_dense_model_loses_layers),
        cmocka_unit_test(a_mixture_loses_its_experts_first),
        cmocka_unit_test(a_limit_counts_the_buffers_of_a_card),
        cmocka_unit_test(a_full_card_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
