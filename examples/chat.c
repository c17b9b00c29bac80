/* A chat that streams: each line of standard input is a turn.
 *
 *     cc chat.c $(pkg-config --cflags --libs weft) -o chat && ./chat HuggingFaceTB/SmolLM2-135M-Instruct */
#include <stdio.h>
#include <string.h>
#include <weft.h>

static bool take_turn(weft_model *model, weft_chat *chat, const char *line, weft_error *err) {
    static char reply[1 << 16];
    size_t length = 0, count;
    int32_t *prompt;
    if (!weft_chat_add(chat, "user", line, strcspn(line, "\r\n"), err) ||
        !weft_chat_prompt(model, chat, &prompt, &count, err))
        return false;
    weft_generate_options options = {.size = sizeof options};
    weft_generate_defaults(model, &options);
    options.max_tokens = 500;
    options.separate_reasoning = true;
    weft_request *request = weft_submit(model, prompt, count, &options, err);
    weft_free(prompt);

    weft_update update = {.size = sizeof update};
    bool ok = request != NULL;
    while (ok && update.finish == WEFT_RUNNING && (ok = weft_poll(request, &update, err))) {
        fputs(update.text, stdout), fflush(stdout);
        if (update.text_length > sizeof reply - length) continue;
        memcpy(reply + length, update.text, update.text_length);
        length += update.text_length;
    }
    weft_request_free(request);
    putchar('\n');
    return ok && weft_chat_add(chat, "assistant", reply, length, err);
}

int main(int argc, char **argv) {
    if (argc != 2) return fputs("usage: chat MODEL\n", stderr), 2;
    weft_error err;
    weft_model *model = weft_model_load(argv[1], NULL, &err);
    weft_chat *chat = model ? weft_chat_new(&err) : NULL;
    bool ok = chat != NULL;
    for (char line[1 << 14]; ok && fgets(line, sizeof line, stdin);) ok = take_turn(model, chat, line, &err);
    if (!ok) fprintf(stderr, "%s\n", err.message);
    weft_chat_free(chat);
    weft_model_free(model);
    return !ok;
}
