/* Reading a request's fields. Unknown ones are ignored, and null means absent. */
#include "server/exchange.h"

#include <stdio.h>
#include <stdlib.h>

const json *optional(exchange *x, const json *object, const char *key, json_type type) {
    static const char *const names[] = {[JSON_TRUE] = "true or false", "a number", "a string", "an array", "an object"};
    const json *value = json_get(object, key);
    if (!json_present(value)) return NULL;
    if (value->type == type || (type == JSON_TRUE && value->type == JSON_FALSE)) return value;
    refuse(x, key, "must be %s", names[type]);
    return NULL;
}

const json *required(exchange *x, const json *object, const char *key, json_type type) {
    const json *value = optional(x, object, key, type);
    if (!value) refuse(x, key, "is required");
    return value;
}

const char *required_text(exchange *x, const json *object, const char *key) {
    const char *text = json_string(required(x, object, key, JSON_STRING), "");
    if (!*text) refuse(x, key, "must not be empty");
    return text;
}

bool read_flag(exchange *x, const json *object, const char *key, bool fallback) {
    const json *value = optional(x, object, key, JSON_TRUE);
    return value ? value->type == JSON_TRUE : fallback;
}

/* Limits on tokens are often far beyond any context, so INT32_MAX stands for all greater numbers. */
int32_t read_whole(exchange *x, const json *object, const char *key, int32_t low, int32_t high, int32_t fallback) {
    const json *value = optional(x, object, key, JSON_NUMBER);
    double number = MIN(json_number(value, 0), INT32_MAX);
    if (value && number >= low && number <= high && number == (int32_t)number) return (int32_t)number;
    if (value && high == INT32_MAX) refuse(x, key, "must be a whole number, at least %d", low);
    else if (value) refuse(x, key, "must be a whole number from %d to %d", low, high);
    return fallback;
}

static void read_real(exchange *x, const char *key, double low, double high, float *out) {
    const json *value = optional(x, x->body, key, JSON_NUMBER);
    double number = json_number(value, 0);
    if (value && number >= low && number <= high) *out = (float)number;
    else if (value) refuse(x, key, "must be from %g to %g", low, high);
}

const json *enter_item(exchange *x, const char *list, size_t index) {
    *x->where = 0;
    if (!list) return x->body;
    snprintf(x->where, sizeof x->where, "%s[%zu]", list, index);
    const json *item = json_at(json_get(x->body, list), index);
    if (json_is(item, JSON_OBJECT)) return item;
    refuse(x, NULL, "must be an object");
    return NULL;
}

/* ---- Messages ---- */

role read_role(exchange *x, const json *message) {
    const char *name = required_text(x, message, "role");
    if (!strcmp(name, "system") || !strcmp(name, "developer")) return SYSTEM;
    if (!strcmp(name, "assistant")) return ASSISTANT;
    if (!strcmp(name, "tool") || !strcmp(name, "function")) return TOOL;
    if (strcmp(name, "user") != 0) refuse(x, "role", "must be system, developer, user, assistant or tool");
    return USER;
}

static void add_placeholder(turn *t, const char *what) {
    char text[80];
    turn_add_text(t, text, (size_t)snprintf(text, sizeof text, "[%s omitted: this model reads only text]", what));
}

void read_part(exchange *x, turn *t, const json *part, const char *key) {
    const char *type = json_string(json_get(part, "type"), "");
    const json *source = json_get(part, "source"), *text = json_get(part, strcmp(type, "refusal") ? "text" : "refusal");
    if (json_equals(json_get(source, "type"), "text")) text = json_get(source, "data");
    if (json_is(part, JSON_STRING)) text = part;
    if (json_is(text, JSON_STRING)) turn_add_text(t, text->text, text->length);
    else if (!*type || strstr(type, "text"))
        refuse(x, key, "each part must be an object with a type, and a text part needs its text");
    else if (strstr(type, "image")) add_placeholder(t, "image");
    else if (strstr(type, "audio")) add_placeholder(t, "audio");
    else if (strstr(type, "file") || strstr(type, "document")) add_placeholder(t, "file");
}

void read_content(exchange *x, turn *t, const json *object, const char *key) {
    const json *content = json_get(object, key);
    if (json_is(content, JSON_STRING)) read_part(x, t, content, key);
    else if (json_present(content) && content->type != JSON_ARRAY)
        refuse(x, key, "must be a string or an array of parts");
    for (size_t i = 0; i < json_count(content); i++) read_part(x, t, json_at(content, i), key);
}

#define SEALED_REASONING "weft:"

void write_sealed_reasoning(const exchange *x, bytes *out) {
    bytes sealed = {0};
    bytes_printf(&sealed, SEALED_REASONING "%s", bytes_text(&x->reasoning));
    json_printf(out, "%b", &sealed);
    bytes_free(&sealed);
}

void read_sealed_reasoning(turn *t, const json *sealed) {
    size_t skipped = strlen(SEALED_REASONING);
    if (!t->reasoning.length && starts_with(json_string(sealed, ""), SEALED_REASONING))
        bytes_append(&t->reasoning, sealed->text + skipped, sealed->length - skipped);
}

/* ---- Sampling ---- */

static void apply_biases(void *user, float *logits, size_t n_logits, const int32_t *tokens, size_t count,
                         size_t n_prompt) {
    const bytes *list = user;
    const weft_logprob *biases = (const weft_logprob *)list->data;
    (void)tokens, (void)count, (void)n_prompt;
    for (size_t i = 0; i < list->length / sizeof *biases; i++)
        if ((size_t)biases[i].token < n_logits) logits[biases[i].token] += biases[i].logprob;
}

static void read_biases(exchange *x) {
    const json *biases = optional(x, x->body, "logit_bias", JSON_OBJECT);
    for (size_t i = 0; biases && i < biases->length; i++) {
        char *end;
        const char *key = biases->members[i].key.text;
        long token = strtol(key, &end, 10);
        double bias = json_number(&biases->members[i].value, 1000);
        if (end == key || *end || token < 0 || token >= x->service->info.vocabulary || bias < -100 || bias > 100) {
            refuse(x, "logit_bias", "must map token ids to numbers from -100 to 100");
            return;
        }
        bytes_append(&x->biases, &(weft_logprob){(int32_t)token, (float)bias}, sizeof(weft_logprob));
        x->options.adjust_logits = apply_biases, x->options.adjust_user = &x->biases;
    }
}

void read_sampling(exchange *x) {
    weft_generate_options *o = &x->options;
    read_real(x, "temperature", 0, 100, &o->temperature);
    read_real(x, "top_p", 0, 1, &o->top_p);
    if (json_number(json_get(x->body, "top_p"), 1) == 0) o->top_p = 1e-9f; /* the library's 0 means off */
    read_real(x, "min_p", 0, 1, &o->min_p);
    read_real(x, "repetition_penalty", 0, 100, &o->repetition_penalty);
    read_real(x, "presence_penalty", -100, 100, &o->presence_penalty);
    read_real(x, "frequency_penalty", -100, 100, &o->frequency_penalty);
    int32_t top_k = read_whole(x, x->body, "top_k", -1, INT32_MAX, o->top_k);
    o->top_k = MAX(0, top_k);
    const json *seed = optional(x, x->body, "seed", JSON_NUMBER);
    if (seed && strpbrk(seed->text, ".eE")) refuse(x, "seed", "must be a whole number");
    else if (seed) o->seed = strtoull(seed->text, NULL, 10);
    read_biases(x);
}

void read_limit(exchange *x, const char *key) {
    if (json_number(json_get(x->body, key), 0) == -1) return; /* some clients' word for no limit */
    x->options.max_tokens = read_whole(x, x->body, key, 1, INT32_MAX, x->options.max_tokens);
}

void read_stops(exchange *x, const char *key) {
    enum { MAX_STOP_BYTES = 32 << 10 };
    const json *stops = json_get(x->body, key);
    if (!json_present(stops)) return;
    size_t count = stops->type == JSON_ARRAY ? stops->length : 1, total = 0;
    for (size_t i = 0; i < count && !x->fault.status; i++) {
        const json *stop = stops->type == JSON_ARRAY ? json_at(stops, i) : stops;
        if (stop->type != JSON_STRING || strlen(stop->text) != stop->length)
            refuse(x, key, "must be strings, with no NUL");
        else if ((total += stop->length) > MAX_STOP_BYTES) refuse(x, key, "exceeds %d KiB", MAX_STOP_BYTES >> 10);
        else bytes_append(&x->stops, &stop->text, sizeof stop->text);
    }
    x->options.stop = (const char *const *)x->stops.data;
    x->options.n_stop = x->stops.length / sizeof(char *);
}

/* ---- Reasoning, formats and tools ---- */

void read_effort(exchange *x, const json *object, const char *key) {
    static const struct {
        const char *name;
        int32_t budget;
    } efforts[] = {{"none", 0}, {"minimal", 256}, {"low", 1024}, {"medium", 8192},
                   {"high", 0}, {"xhigh", 0},     {"max", 0}};
    const json *effort = optional(x, object, key, JSON_STRING);
    size_t i = 0;
    while (i < COUNT_OF(efforts) && !json_equals(effort, efforts[i].name)) i++;
    if (i == COUNT_OF(efforts)) {
        if (effort) refuse(x, key, "must be none, minimal, low, medium, high, xhigh or max");
        return;
    }
    x->talk.thinking = i ? THINK_ON : THINK_OFF;
    x->talk.effort = efforts[i].name;
    x->options.reasoning_budget = efforts[i].budget;
}

void read_thinking(exchange *x) {
    const json *thinking = optional(x, x->body, "thinking", JSON_OBJECT);
    if (!thinking) return;
    strcpy(x->where, "thinking"); /* NOLINT(*insecureAPI.strcpy) */
    int32_t budget = read_whole(x, thinking, "budget_tokens", 0, INT32_MAX, -1);
    x->talk.thinking = !strcmp(required_text(x, thinking, "type"), "disabled") || !budget ? THINK_OFF : THINK_ON;
    if (budget > 0) x->options.reasoning_budget = budget;
    enter_item(x, NULL, 0);
}

void read_format(exchange *x, const char *field, const json *format, const json *holder) {
    const json *type = json_get(format, "type"), *schema = json_get(holder, "schema");
    if (!json_present(format) || json_equals(type, "text")) return;
    x->schema_field = field;
    if (!json_equals(type, "json_schema") && !json_equals(type, "json_object"))
        refuse(x, field, "its type must be text, json_object or json_schema");
    else if (json_present(schema)) json_write(&x->schema, schema);
    else if (json_equals(type, "json_object")) json_printf(&x->schema, "{'type':'object'}");
    else refuse(x, field, "needs a schema");
}

void choose_tool(exchange *x, const char *mode, const char *name) {
    x->options.tool_name = name;
    if (name || !strcmp(mode, "required") || !strcmp(mode, "any")) x->options.tool_choice = WEFT_TOOLS_REQUIRED;
    else if (!strcmp(mode, "none")) x->options.tool_choice = WEFT_TOOLS_NONE;
    else if (strcmp(mode, "auto") != 0)
        refuse(x, "tool_choice", "must be auto, none, required, or one tool by its name");
}
