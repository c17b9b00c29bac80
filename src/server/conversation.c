#include "server/conversation.h"

enum { MOST_SORTED_CALLS = 256 };

static turn *turn_at(const conversation *c, size_t index) { return (turn *)c->turns.data + index; }
static size_t count_calls(const turn *t) { return t->calls.length / sizeof(past_call); }
static const past_call *call_at(const turn *t, size_t index) { return (const past_call *)t->calls.data + index; }

static void turn_free(turn *t) { bytes_free(&t->text), bytes_free(&t->reasoning), bytes_free(&t->calls); }

void conversation_drop_last(conversation *c) {
    turn_free(turn_at(c, conversation_length(c) - 1));
    bytes_truncate(&c->turns, c->turns.length - sizeof(turn));
}

void conversation_free(conversation *c) {
    while (conversation_length(c)) conversation_drop_last(c);
    turn_free(&c->spare);
    bytes_free(&c->turns), bytes_free(&c->tools);
    arena_free(&c->memory);
    *c = (conversation){0};
}

turn *conversation_last(conversation *c, role role) {
    turn *last = conversation_length(c) ? turn_at(c, conversation_length(c) - 1) : NULL;
    return last && last->role == role ? last : NULL;
}

turn *conversation_open(conversation *c, role role) {
    if (role == SYSTEM && conversation_length(c)) {
        if (!conversation_last(c, ASSISTANT)) return turn_at(c, conversation_length(c) - 1);
        role = USER;
    }
    turn *t = bytes_extend(&c->turns, sizeof *t);
    if (!t) return c->failed = true, &c->spare;
    *t = (turn){.role = role, .call_id = ""};
    return t;
}

/* A proxy may have joined it to the next block, so it ends after its last "key=value;". */
static size_t billing_line_length(const char *text) {
    static const char name[] = "x-anthropic-billing-header:";
    if (!starts_with(text, name)) return 0;
    const char *at = text + strlen(name);
    for (size_t pair; at += strspn(at, " "), at[pair = strcspn(at, "; \n")] == ';' && memchr(at, '=', pair);)
        at += pair + 1;
    return (size_t)(at - text) + strspn(at, "\r\n");
}

void turn_add_text(turn *t, const char *text, size_t length) {
    size_t skipped = t->role == SYSTEM ? billing_line_length(text) : 0;
    if (skipped == length) return;
    if (t->text.length) bytes_append_text(&t->text, "\n\n");
    bytes_append(&t->text, text + skipped, length - skipped);
}

void turn_split_reasoning(turn *t) {
    const char *text = bytes_text(&t->text), *close = strstr(text, "</think>");
    if (!starts_with(text, "<think>") || !close) return;
    text += strlen("<think>");
    bytes_append(&t->reasoning, text, (size_t)(close - text));
    close += strlen("</think>");
    close += strspn(close, "\n");
    size_t left = t->text.length - (size_t)(close - t->text.data);
    memmove(t->text.data, close, left);
    bytes_truncate(&t->text, left);
}

/* Clients send the whole history again, so broken arguments are shown to the model and never refused. */
static const json *arguments_object(conversation *c, const json *given) {
    static const json empty = {.type = JSON_OBJECT};
    if (!json_present(given) || json_equals(given, "")) return &empty;
    const json *parsed = given->type == JSON_STRING ? json_parse(&c->memory, given->text, given->length, NULL) : given;
    if (json_is(parsed, JSON_OBJECT)) return parsed;
    return json_wrap(&c->memory, "arguments", given);
}

void conversation_add_call(conversation *c, turn *t, const char *id, const char *name, const json *arguments) {
    past_call call = {id, name, arguments_object(c, arguments)};
    c->failed |= !call.arguments;
    bytes_append(&t->calls, &call, sizeof call);
}

void conversation_add_tool(conversation *c, const char *name, const char *description, const json *parameters) {
    if (c->tools.length) bytes_truncate(&c->tools, c->tools.length - 1);
    json_printf(&c->tools, "%r{'type': 'function', 'function': {'name': %s", c->tools.length ? ", " : "[", name);
    if (description) json_printf(&c->tools, ", 'description': %s", description);
    json_printf(&c->tools, parameters ? ", 'parameters': %j}}]" : ", 'parameters': {'type': 'object'}}}]", parameters);
}

/* ---- Rendering ---- */

/* Templates show results without their ids, so they must come in the order of the calls. */
static void sort_results(conversation *c, size_t caller) {
    const turn *t = turn_at(c, caller);
    size_t next = caller + 1, end = next;
    while (end < conversation_length(c) && turn_at(c, end)->role == TOOL) end++;
    for (size_t call = 0; call < MIN(count_calls(t), MOST_SORTED_CALLS); call++) {
        size_t found = next;
        while (found < end && strcmp(turn_at(c, found)->call_id, call_at(t, call)->id) != 0) found++;
        if (found == end) continue;
        turn result = *turn_at(c, found);
        memmove(turn_at(c, next + 1), turn_at(c, next), (found - next) * sizeof result);
        *turn_at(c, next++) = result;
    }
}

static const char *const role_names[] = {"system", "user", "assistant", "tool"};

static void write_turn(bytes *out, const turn *t) {
    json_printf(out, "{'role':%s,'content':%b", role_names[t->role], &t->text);
    if (t->role == ASSISTANT) json_printf(out, ",'reasoning_content':%b", &t->reasoning);
    if (t->role == TOOL) json_printf(out, ",'tool_call_id':%s", t->call_id);
    for (size_t i = 0; i < count_calls(t); i++)
        json_printf(out, "%r{'id':%s,'type':'function','function':{'name':%s,'arguments':%j}}",
                    i ? "," : ",\"tool_calls\":[", call_at(t, i)->id, call_at(t, i)->name, call_at(t, i)->arguments);
    json_printf(out, count_calls(t) ? "]}" : "}");
}

/* For a template that knows nothing of tools, they and their calls are written into the text. */
static void write_turn_as_text(bytes *out, const turn *t, const bytes *tools) {
    bytes text = {0};
    if (t->role == TOOL) bytes_append_text(&text, "<tool_response>\n");
    bytes_append(&text, bytes_text(&t->text), t->text.length);
    if (t->role == TOOL) bytes_append_text(&text, "\n</tool_response>");
    if (t->role == SYSTEM && tools->length)
        json_printf(&text,
                    "%rYou can call these tools:\n%r\n\nTo call one, write:\n"
                    "<tool_call>\n{'name': NAME, 'arguments': {...}}\n</tool_call>",
                    text.length ? "\n\n" : "", tools->data);
    for (size_t i = 0; i < count_calls(t); i++)
        json_printf(&text, "%r<tool_call>\n{'name': %s, 'arguments': %j}\n</tool_call>", text.length ? "\n" : "",
                    call_at(t, i)->name, call_at(t, i)->arguments);
    write_turn(out, &(turn){t->role == TOOL ? USER : t->role, text, t->reasoning});
    bytes_free(&text);
}

static bool add_turn(weft_chat *chat, const conversation *c, const turn *t, bool knows_tools, weft_error *err) {
    bytes message = {0};
    if (knows_tools) write_turn(&message, t);
    else write_turn_as_text(&message, t, &c->tools);
    bool ok = message.failed || t->text.failed || t->calls.failed
                  ? FAIL_MEMORY(err)
                  : weft_chat_add_json(chat, message.data, message.length, err);
    bytes_free(&message);
    return ok;
}

static bool set_variable(weft_chat *chat, const char *name, const json *value, weft_error *err) {
    bytes text = {0};
    json_write(&text, value);
    bool ok = text.failed ? FAIL_MEMORY(err) : weft_chat_set(chat, name, text.data, text.length, err);
    bytes_free(&text);
    return ok;
}

static bool fill_chat(weft_chat *chat, conversation *c, bool knows_tools, weft_error *err) {
    bool ok = !(c->failed || c->tools.failed) || FAIL_MEMORY(err);
    if (ok && c->effort) ok = set_variable(chat, "reasoning_effort", &JSON_TEXT(c->effort), err);
    for (size_t i = 0; ok && c->variables && i < c->variables->length; i++)
        ok = set_variable(chat, c->variables->members[i].key.text, &c->variables->members[i].value, err);
    if (c->thinking) weft_chat_set_thinking(chat, c->thinking == THINK_ON);
    if (ok && c->tools.length && knows_tools) ok = weft_chat_set(chat, "tools", c->tools.data, c->tools.length, err);
    bool needs_system = c->tools.length && !knows_tools;
    if (ok && needs_system && conversation_length(c) && turn_at(c, 0)->role != SYSTEM)
        ok = add_turn(chat, c, &(turn){SYSTEM}, false, err);
    for (size_t i = 0; ok && i < conversation_length(c); i++) {
        const turn *t = turn_at(c, i);
        if (count_calls(t)) sort_results(c, i);
        if (t->role != SYSTEM || t->text.length || needs_system) ok = add_turn(chat, c, t, knows_tools, err);
    }
    return ok;
}

bool conversation_prompt(conversation *c, const weft_model *model, token_list *out, weft_error *err) {
    weft_model_info info = {.size = sizeof info};
    weft_model_describe(model, &info);
    weft_chat *chat = weft_chat_new(err);
    *out = (token_list){0};
    bool ok = chat && fill_chat(chat, c, info.template_has_tools, err) &&
              weft_chat_prompt(model, chat, &out->ids, &out->count, err);
    out->capacity = out->count;
    weft_chat_free(chat);
    return ok;
}
