/* A decoding strategy of one's own: continues a text without the letter e. */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <weft.h>

static void ban_e(void *model, float *logits, size_t n_logits, const int32_t *tokens, size_t count, size_t n_prompt) {
    (void)tokens, (void)count, (void)n_prompt;
    for (size_t token = 0, length; token < n_logits; token++) {
        const char *text = weft_token_text(model, (int32_t)token, &length);
        if (memchr(text, 'e', length) || memchr(text, 'E', length)) logits[token] = -INFINITY;
    }
}

int main(int argc, char **argv) {
    if (argc != 3) return fputs("usage: lipogram MODEL TEXT\n", stderr), 2;
    weft_error err;
    int32_t *prompt = NULL;
    size_t count;
    weft_request *request = NULL;
    weft_model *model = weft_model_load(argv[1], NULL, &err);
    weft_generate_options options = {
        .size = sizeof options, .max_tokens = 60, .adjust_logits = ban_e, .adjust_user = model};
    if (model && weft_tokenize(model, argv[2], strlen(argv[2]), WEFT_TOKENIZE_START, &prompt, &count, &err))
        request = weft_submit(model, prompt, count, &options, &err);
    weft_update update = {.size = sizeof update};
    bool ok = request != NULL;
    while (ok && update.finish == WEFT_RUNNING && (ok = weft_poll(request, &update, &err))) fputs(update.text, stdout);
    putchar('\n');
    if (!ok) fprintf(stderr, "%s\n", err.message);
    weft_request_free(request);
    weft_free(prompt);
    weft_model_free(model);
    return !ok;
}
