/* From text and conversations to tokens. */
#include "api/api.h"
#include "base/utf8.h"

#include <stdlib.h>
#include <string.h>

bool weft_tokenize(const weft_model *m, const char *text, size_t length, unsigned flags, int32_t **tokens,
                   size_t *count, weft_error *err) {
    token_list list = {0};
    bool ok = flags & ~(unsigned)(WEFT_TOKENIZE_MARKERS | WEFT_TOKENIZE_START)
                  ? FAIL(err, WEFT_ERR_UNSUPPORTED, "a flag is newer than weft " WEFT_VERSION "; upgrade the library")
                  : tokenizer_encode(m->tokenizer, text, length, flags, &list, err);
    return tokens_export(ok, &list, tokens, count, err);
}

const char *weft_token_text(const weft_model *m, int32_t token, size_t *length) {
    return tokenizer_piece(m->tokenizer, token, length);
}

struct weft_chat {
    char **messages; /* each a JSON object */
    size_t count, capacity;
    bytes variables;      /* members of an object, each after a comma; of equal names the last wins */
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
    bytes_free(&chat->variables);
    free(chat);
}

/* Takes over the message. */
static bool append(weft_chat *chat, bytes *message, weft_error *err) {
    if (chat->count == chat->capacity) {
        char **messages = realloc(chat->messages, (2 * chat->count + 8) * sizeof *messages);
        if (messages) chat->messages = messages, chat->capacity = 2 * chat->count + 8;
    }
    if (message->failed || chat->count == chat->capacity) return bytes_free(message), FAIL_MEMORY(err);
    chat->messages[chat->count++] = message->data;
    return true;
}

bool weft_chat_add(weft_chat *chat, const char *role, const char *text, size_t length, weft_error *err) {
    size_t valid = utf8_valid_length(text, length);
    if (valid < length)
        return FAIL(err, WEFT_ERR_ARGUMENT, "the message is not UTF-8 at byte %zu; save it as UTF-8", valid);
    bytes message = {0};
    json_printf(&message, "{'role':%s,'content':", role);
    json_write_string(&message, text, length);
    bytes_append_text(&message, "}");
    return append(chat, &message, err);
}

static bool check_json(const char *text, size_t length, const char *what, bool is_message, weft_error *err) {
    arena memory = {0};
    weft_error why = {.code = WEFT_ERR_FORMAT, .message = "it must be an object with a role"};
    const json *value = json_parse(&memory, text, length, &why);
    bool ok = is_message ? json_is(json_get(value, "role"), JSON_STRING) : value != NULL;
    arena_free(&memory);
    return ok || FAIL(err, why.code == WEFT_ERR_MEMORY ? why.code : WEFT_ERR_ARGUMENT, "%s: %s", what, why.message);
}

bool weft_chat_add_json(weft_chat *chat, const char *message, size_t length, weft_error *err) {
    if (!check_json(message, length, "the message", true, err)) return false;
    bytes copy = {0};
    bytes_append(&copy, message, length);
    return append(chat, &copy, err);
}

bool weft_chat_set(weft_chat *chat, const char *name, const char *value, size_t length, weft_error *err) {
    if (!check_json(value, length, name, false, err)) return false;
    json_printf(&chat->variables, ",%s:", name);
    bytes_append(&chat->variables, value, length);
    return !chat->variables.failed || FAIL_MEMORY(err);
}

bool weft_chat_prompt(const weft_model *m, const weft_chat *chat, int32_t **tokens, size_t *count, weft_error *err) {
    bytes text = {0};
    json_printf(&text, "{'add_generation_prompt':true%r,'messages':[", bytes_text(&chat->variables));
    for (size_t i = 0; i < chat->count; i++) bytes_printf(&text, "%s%s", i ? "," : "", chat->messages[i]);
    bytes_printf(&text, "]%s%s}", chat->thinking ? ",\"enable_thinking\":" : "", chat->thinking ? chat->thinking : "");
    arena memory = {0};
    token_list list = {0};
    const json *variables =
        text.failed || chat->variables.failed ? NULL_MEMORY(err) : json_parse(&memory, text.data, text.length, err);
    bool ok = variables && chat_encode(m->chat_format, m->tokenizer, variables, &list, err);
    arena_free(&memory);
    bytes_free(&text);
    return tokens_export(ok, &list, tokens, count, err);
}
