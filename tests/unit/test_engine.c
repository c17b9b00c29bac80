/* The scheduler: a reply is the same alone, in a crowd, after eviction and from the cache. */
#include "engine/engine.h"
#include "random_model.h"

#include <pthread.h>

enum { CONTEXT = 400, CLIENTS = 6 };

static const token_list no_end_tokens;

typedef struct {
    engine *engine;
    int32_t prompt[CONTEXT];
    size_t count;
    job_options options;
    token_list reply;
    weft_update last;
} client;

static engine *plain_engine(model *m) { return engine_new(m, &(engine_options){VOCABULARY, &no_end_tokens}, NULL); }

static client make_client(engine *e, uint64_t seed, size_t count, int max_tokens) {
    client c = {.engine = e, .count = count, .options = {{.seed = seed, .temperature = 0.7f}, max_tokens}};
    for (size_t i = 0; i < count; i++) c.prompt[i] = i < 70 ? (int32_t)i : below(&seed, VOCABULARY);
    return c;
}

static void *generate(void *argument) {
    client *c = argument;
    token_list_free(&c->reply);
    job *j = engine_submit(c->engine, c->prompt, c->count, &c->options, NULL);
    c->last.finish = WEFT_RUNNING;
    while (j && c->last.finish == WEFT_RUNNING && job_poll(j, &c->reply, NULL, &c->last, NULL)) continue;
    job_free(j);
    return NULL;
}

static void assert_same_reply(const token_list *a, const token_list *b) {
    assert_int_equal(a->count, b->count);
    assert_memory_equal(a->ids, b->ids, a->count * sizeof *a->ids);
}

static token_list reply_alone(model *m, client c) {
    c.engine = plain_engine(m);
    c.reply = (token_list){0};
    generate(&c);
    engine_free(c.engine);
    return c.reply;
}

/* Together the clients want three times the pages that there are. */
static void a_crowd_changes_no_reply(void **state) {
    (void)state;
    for (size_t config = 0; config < COUNT_OF(configs); config++) {
        random_model r;
        model *m = random_model_open(&r, configs[config], "q4", backend_open(TESTED_DEVICE, 3, NULL), CONTEXT, 3);
        engine *e = plain_engine(m);
        client clients[CLIENTS];
        pthread_t threads[CLIENTS];
        for (int i = 0; i < CLIENTS; i++) clients[i] = make_client(e, (uint64_t)i, 1 + 50 * (size_t)i, 390 - 55 * i);
        for (int i = 0; i < CLIENTS; i++) pthread_create(&threads[i], NULL, generate, &clients[i]);
        for (int i = 0; i < 20; i++) job_free(engine_submit(e, clients[2].prompt, 80, &clients[2].options, NULL));
        for (int i = 0; i < CLIENTS; i++) pthread_join(threads[i], NULL);
        engine_free(e);
        for (int i = 0; i < CLIENTS; i++) {
            token_list alone = reply_alone(m, clients[i]);
            assert_int_equal(clients[i].last.finish, WEFT_FINISH_LENGTH);
            assert_int_equal(alone.count, clients[i].options.max_tokens);
            assert_same_reply(&alone, &clients[i].reply);
            token_list_free(&alone), token_list_free(&clients[i].reply);
        }
        random_model_close(&r);
    }
}

static void the_next_turn_pays_only_for_what_is_new(void **state) {
    (void)state;
    for (size_t config = 0; config < COUNT_OF(configs); config++) {
        random_model r;
        model *m = random_model_open(&r, configs[config], "q4", backend_open(TESTED_DEVICE, 2, NULL), CONTEXT, 3);
        client c = make_client(plain_engine(m), 7, 200, 20);
        c.count = 100;
        generate(&c);
        assert_int_equal(c.last.prompt_cached, 0);
        assert_int_equal(c.last.decode_passes, 19);
        memcpy(c.prompt + 100, c.reply.ids, 20 * sizeof *c.prompt);
        c.count = 200, c.options.marks[0] = 195;
        generate(&c);
        assert_int_equal(c.last.prompt_cached, 119);
        /* As when a template drops the last reply's reasoning, turn after turn. */
        for (size_t turn = 0; turn < 3; turn++) {
            size_t lasting = (size_t)c.options.marks[0];
            c.prompt[c.count - 3] = (c.prompt[c.count - 3] + 1) % VOCABULARY;
            c.count += 30;
            c.options.marks[0] = (int)c.count - 5;
            generate(&c);
            assert_int_equal(c.last.prompt_cached, m->pools.states.n_pages ? lasting : c.count - 33);
        }
        engine_free(c.engine);
        token_list alone = reply_alone(m, c);
        assert_same_reply(&alone, &c.reply);
        token_list_free(&alone), token_list_free(&c.reply);
        random_model_close(&r);
    }
}

static void a_reply_ends_exactly(void **state) {
    (void)state;
    random_model r;
    model *m = random_model_open(&r, configs[0], "q4", backend_open(TESTED_DEVICE, 1, NULL), CONTEXT, 3);
    token_list ends = {0};
    client c = make_client(engine_new(m, &(engine_options){100, &ends}, NULL), 3, CONTEXT - 30, 0);
    generate(&c);
    assert_int_equal(c.last.finish, WEFT_FINISH_CONTEXT);
    assert_int_equal(c.reply.count, 30);
    for (size_t i = 0; i < c.reply.count; i++) assert_true(c.reply.ids[i] < 100);

    size_t first = 0;
    while (c.reply.ids[first] != c.reply.ids[9]) first++;
    token_list_append(&ends, &c.reply.ids[9], 1);
    generate(&c);
    assert_int_equal(c.last.finish, WEFT_FINISH_END);
    assert_int_equal(c.reply.count, first);

    weft_error err;
    assert_null(engine_submit(c.engine, c.prompt, CONTEXT, &c.options, &err));
    assert_int_equal(err.code, WEFT_ERR_CONTEXT);
    assert_null(engine_submit(c.engine, (int32_t[]){VOCABULARY}, 1, &c.options, &err));
    assert_int_equal(err.code, WEFT_ERR_ARGUMENT);
    engine_free(c.engine);
    token_list_free(&ends), token_list_free(&c.reply);
    random_model_close(&r);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_crowd_changes_no_reply),
        cmocka_unit_test(the_next_turn_pays_only_for_what_is_new),
        cmocka_unit_test(a_reply_ends_exactly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
