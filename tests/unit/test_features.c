/* A model that needs what its backend lacks is refused by name, with the code on which `auto` turns to the CPU. */
#include "random_model.h"

static void assert_refused(const char *config, int lacked, const char *words) {
    checkpoint source;
    weft_error err = {0};
    backend *b = backend_open("cpu", 1, NULL);
    b->lacks = feature_bit(lacked);
    model *m =
        model_load(config_only(&source, config), b, &(model_options){.random_quant = "q8", .q8_cache = true}, &err);
    assert_int_equal(err.code, words ? WEFT_ERR_DEVICE : WEFT_OK);
    assert_true(words ? !m && strstr(err.message, words) && strstr(err.message, "use --device cpu") : m != NULL);
    b->destroy(b);
    model_free(m);
    arena_free(&source.memory);
}

static void each_feature_is_asked_for(void **state) {
    (void)state;
    assert_refused(LATENT_CONFIG, FEATURE_LATENT_ATTENTION, "DeepSeek V4's attention");
    assert_refused(LATENT_CONFIG, FEATURE_STREAMS, "hyper-connections");
    assert_refused(LATENT_CONFIG, FEATURE_ROOT_SCORES, "routing");
    assert_refused(configs[0], FEATURE_Q8_CACHE, "a cache in q8");
    assert_refused(configs[0], WEIGHT_Q8, "weights of type q8");
    assert_refused(configs[0], FEATURE_STREAMS, NULL);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_feature_is_asked_for)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
