/* From text and conversations to tokens. */
#include "api/api.h"
#include "base/utf8.h"

#include <stdlib.h>
#include <string.h>

bool weft_tokenize(const weft_model *m, const char *text, size_t length, unsigned flags, int32_t **tokens,
                   size_t *count, weft_error *err) {
    token_list list = {0};
    return tokens_export(tokenizer_encode(m->tokenizer, text, length, flags, &list, err), &list, tokens, count, err);
}

struct weft_chat {
    char **messages; /* each a JSON object */
    size_t count;
    const char *thinking; /* "true", "false" or NULL */
};

weft_chat *weft_chat_new(weft_error *err) {
    weft_chat *chat = calloc(1, sizeof *chat);
    return chat ? chat : NULL_MEMORY(err);
}

void weft_chat_truncate(weft_chat *chat, size_t count) {
    while (chat->count > count) free(chat->messages[--chat->count]);
}

void weft_chat_set_thinking(weft_chat *chat, bool think) { chat->thinking = think ? "true" : "false"; }

void weft_chat_free(weft_chat *chat) {
    if (!chat) return;
    weft_chat_truncate(chat, 0);
    free(chat->messages);
    free(chat);
}

bool weft_chat_add(weft_chat *chat, const char *role, const char *text, size_t length, weft_error *err) {
    size_t valid = utf8_valid_length(text, length);
    if (valid < length)
        return FAIL(err, WEFT_ERR_ARGUMENT, "the message is not UTF-8 at byte %zu; save it as UTF-8", valid);
    char **messages = realloc(chat->messages, (chat->count + 1) * sizeof *messages);
    if (!messages) return FAIL_MEMORY(err);
    chat->messages = messages;
    bytes message = {0};
    bytes_append_text(&message, "{\"role\":");
    json_write_string(&message, role, strlen(role));
    bytes_append_text(&message, ",\"content\":");
    json_write_string(&message, text, length);
    bytes_append_text(&message, "}");
    if (message.failed) return bytes_free(&message), FAIL_MEMORY(err);
    messages[chat->count++] = message.data;
    return true;
}

bool weft_chat_prompt(const weft_model *m, const weft_chat *chat, int32_t **tokens, size_t *count, weft_error *err) {
    bytes text = {0};
    bytes_append_text(&text, "{\"add_generation_prompt\":true,\"messages\":[");
    for (size_t i = 0; i < chat->count; i++) bytes_printf(&text, "%s%s", i ? "," : "", chat->messages[i]);
    bytes_printf(&text, "]%s%s}", chat->thinking ? ",\"enable_thinking\":" : "", chat->thinking ? chat->thinking : "");
    arena memory = {0};
    token_list list = {0};
    const json *variables = text.failed ? NULL_MEMORY(err) : json_parse(&memory, text.data, text.length, err);
    bool ok = variables && chat_encode(m->chat_format, m->tokenizer, variables, &list, err);
    arena_free(&memory);
    bytes_free(&text);
    return tokens_export(ok, &list, tokens, count, err);
}
