/* A program that knows only weft.h. Its model has one token for each byte and never ends a reply by itself. */
#include <weft.h>

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#define MODEL FIXTURES "/format-1"

enum { CLIENTS = 4, REPLY_TOKENS = 60, START_OF_TURN = 1 };

typedef struct {
    weft_request *request;
    weft_finish finish;
    int32_t tokens[REPLY_TOKENS];
    char text[3 * REPLY_TOKENS + 1]; /* a stray byte becomes three */
    size_t n_tokens, text_length;
} reply;

static int load(void **model) {
    *model = weft_model_load(MODEL, &(weft_load_options){.size = sizeof(weft_load_options), .threads = 2}, NULL);
    return !*model;
}

static int unload(void **model) { return weft_model_free(*model), 0; }

static weft_generate_options sampling(uint64_t seed, int32_t max_tokens) {
    return (weft_generate_options){
        .size = sizeof(weft_generate_options), .seed = seed, .max_tokens = max_tokens, .top_k = 20, .temperature = 1};
}

static weft_request *ask(weft_model *model, const char *question, const weft_generate_options *options) {
    weft_chat *chat = weft_chat_new(NULL);
    int32_t *prompt = NULL;
    size_t count = 0;
    bool ok = chat && weft_chat_add(chat, "user", question, strlen(question), NULL) &&
              weft_chat_prompt(model, chat, &prompt, &count, NULL);
    weft_request *request = ok ? weft_submit(model, prompt, count, options, NULL) : NULL;
    weft_chat_free(chat);
    weft_free(prompt);
    return request;
}

/* Keeps what fits. cmocka's checks work on the main thread only, so a failure just leaves `finish` unset. */
static void *follow(void *argument) {
    reply *r = argument;
    weft_update update = {.size = sizeof update};
    while (r->request && r->finish == WEFT_RUNNING && weft_poll(r->request, &update, NULL)) {
        for (size_t i = 0; i < update.n_tokens && r->n_tokens < REPLY_TOKENS; i++)
            r->tokens[r->n_tokens++] = update.tokens[i];
        for (size_t i = 0; i < update.text_length && r->text_length + 1 < sizeof r->text; i++)
            r->text[r->text_length++] = update.text[i];
        r->finish = update.finish;
    }
    return NULL;
}

static reply answer(weft_model *model, uint64_t seed) {
    weft_generate_options options = sampling(seed, REPLY_TOKENS);
    reply r = {.request = ask(model, "What is a loom?", &options)};
    follow(&r);
    weft_request_free(r.request);
    return r;
}

static void a_chat_is_its_template_and_text_stays_text(void **model) {
    static const char rendered[] = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", marker[] = "<|im_end|>";
    int32_t *expected, *prompt;
    size_t n_expected, count;
    assert_true(weft_tokenize(*model, rendered, strlen(rendered), WEFT_TOKENIZE_MARKERS, &expected, &n_expected, NULL));
    assert_int_equal(expected[0], START_OF_TURN);
    weft_chat *chat = weft_chat_new(NULL);
    assert_true(weft_chat_add(chat, "user", "Hi", 2, NULL));
    assert_true(weft_chat_add(chat, "assistant", "Taken back", 10, NULL));
    weft_chat_truncate(chat, 1);
    assert_false(weft_chat_add(chat, "user", "\xFF", 1, NULL));
    assert_true(weft_chat_prompt(*model, chat, &prompt, &count, NULL));
    assert_int_equal(count, n_expected);
    assert_memory_equal(prompt, expected, count * sizeof *prompt);
    weft_free(prompt), weft_free(expected);

    weft_chat_truncate(chat, 0);
    assert_true(weft_chat_add(chat, "user", marker, strlen(marker), NULL));
    assert_true(weft_chat_prompt(*model, chat, &prompt, &count, NULL));
    assert_int_equal(count, n_expected - strlen("Hi") + strlen(marker));
    weft_free(prompt);
    weft_chat_free(chat);
}

typedef struct {
    weft_model *model;
    uint64_t seed;
    reply reply;
} client;

static void *visit(void *argument) {
    client *c = argument;
    c->reply = answer(c->model, c->seed);
    return NULL;
}

static void threads_share_a_model_and_one_cancels_another(void **model) {
    weft_generate_options endless = sampling(0, 0);
    reply unwanted = {.request = ask(*model, "Go on for ever", &endless)};
    assert_non_null(unwanted.request);
    client clients[CLIENTS];
    pthread_t threads[CLIENTS], follower;
    for (int i = 0; i < CLIENTS; i++) {
        clients[i] = (client){.model = *model, .seed = (uint64_t)i};
        assert_int_equal(pthread_create(&threads[i], NULL, visit, &clients[i]), 0);
    }
    for (int i = 0; i < CLIENTS; i++) pthread_join(threads[i], NULL);
    /* Each of the clients' passes advanced this one too, but far from the context's end. */
    assert_int_equal(pthread_create(&follower, NULL, follow, &unwanted), 0);
    weft_cancel(unwanted.request);
    pthread_join(follower, NULL);
    assert_int_equal(unwanted.finish, WEFT_FINISH_CANCELLED);
    weft_request_free(unwanted.request);

    for (int i = 0; i < CLIENTS; i++) {
        reply alone = answer(*model, clients[i].seed), *shared = &clients[i].reply;
        assert_int_equal(shared->finish, WEFT_FINISH_LENGTH);
        assert_int_equal(shared->n_tokens, REPLY_TOKENS);
        assert_true(shared->text_length >= REPLY_TOKENS);
        assert_memory_equal(shared->tokens, alone.tokens, sizeof alone.tokens);
        assert_memory_equal(shared->text, alone.text, sizeof alone.text);
    }
    assert_memory_not_equal(clients[0].reply.tokens, clients[1].reply.tokens, sizeof unwanted.tokens);
}

/* Programs that were built against release 0.1 depend on these. New fields go at the end. */
static void fields_never_move(void **model) {
    (void)model;
    assert_int_equal(offsetof(weft_load_options, steer), 112);
    assert_int_equal(offsetof(weft_model_info, expert_read_seconds), 112);
    assert_int_equal(offsetof(weft_generate_options, guess_user), 136);
    assert_int_equal(offsetof(weft_update, n_calls), 368);
    assert_int_equal(sizeof(weft_error), 1028);
    assert_int_equal(sizeof(weft_source_totals), 24);
    assert_int_equal(sizeof(weft_logprob), 8);
    assert_int_equal(sizeof(weft_tool_call), 16);
}

/* What lies beyond an older caller's struct is neither read nor written. */
static void structs_may_be_older(void **model) {
    weft_model_info info = {.size = offsetof(weft_model_info, context), .context = -7};
    weft_model_describe(*model, &info);
    assert_int_equal(info.size, offsetof(weft_model_info, context));
    assert_string_equal(info.quant, "q4");
    assert_int_equal(info.threads, 2);
    assert_int_equal(info.context, -7);

    weft_generate_options options = sampling(0, 1);
    options.size = offsetof(weft_generate_options, top_p), options.top_p = -7;
    weft_request *request = ask(*model, "Hi", &options);
    assert_non_null(request);
    assert_false(weft_poll(request, &(weft_update){0}, NULL)); /* it could never learn of the end */
    weft_update update = {.size = offsetof(weft_update, tokens), .n_tokens = 7};
    while (update.finish == WEFT_RUNNING) assert_true(weft_poll(request, &update, NULL));
    assert_int_equal(update.finish, WEFT_FINISH_LENGTH);
    assert_int_equal(update.n_tokens, 7);
    weft_request_free(request);
    options.size = sizeof options;
    assert_null(ask(*model, "Hi", &options));
}

/* A newer caller gets zero for what this release lacks, and may not ask for it. */
static void structs_may_be_newer(void **model) {
    struct {
        weft_model_info known;
        uint64_t later;
    } info = {{.size = sizeof info}, 7};
    weft_model_describe(*model, &info.known);
    assert_int_equal(info.known.vocabulary, 259);
    assert_int_equal(info.later, 0);

    struct {
        weft_load_options known;
        uint64_t later;
    } options = {{.size = sizeof options, .context = 100}, 0};
    weft_model *second = weft_model_load(MODEL, &options.known, NULL);
    assert_non_null(second);
    weft_model_describe(second, &info.known);
    assert_int_equal(info.known.context, 100);
    weft_model_free(second);

    weft_error err;
    options.later = 1;
    assert_null(weft_model_load(MODEL, &options.known, &err));
    assert_int_equal(err.code, WEFT_ERR_UNSUPPORTED);
    assert_null(weft_model_load(MODEL, &(weft_load_options){0}, &err));
    assert_int_equal(err.code, WEFT_ERR_ARGUMENT);

    int32_t *tokens;
    size_t count;
    assert_false(weft_tokenize(*model, "a", 1, 4, &tokens, &count, &err));
    assert_int_equal(err.code, WEFT_ERR_UNSUPPORTED);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_chat_is_its_template_and_text_stays_text),
        cmocka_unit_test(threads_share_a_model_and_one_cancels_another),
        cmocka_unit_test(fields_never_move),
        cmocka_unit_test(structs_may_be_older),
        cmocka_unit_test(structs_may_be_newer),
    };
    return cmocka_run_group_tests(tests, load, unload);
}
