/* POST /v1/responses */
#include "server/exchange.h"

#include <stdio.h>

/* ---- Reading ---- */

static const char *text_of(const json *object, const char *key) { return json_string(json_get(object, key), ""); }
static bool is_a(const json *object, const char *type) { return json_equals(json_get(object, "type"), type); }

/* The model sees one flat list of functions. */
static const char *flat_name(exchange *x, const char *space, const char *name) {
    if (!*space) return name;
    bytes joined = {0};
    bytes_printf(&joined, "%s%s%s", space, space[strlen(space) - 1] == '_' ? "" : "__", name);
    const char *copy = arena_copy(&x->talk.memory, bytes_text(&joined), joined.length);
    x->talk.failed |= !copy || joined.failed;
    bytes_free(&joined);
    return copy ? copy : name;
}

/* A custom tool takes raw text, which the model passes as one string. Hosted kinds are left out. */
static void read_tool(exchange *x, const json *tool, const char *space) {
    static const char one_string[] =
        "{\"type\":\"object\",\"properties\":{\"input\":{\"type\":\"string\"}},\"required\":[\"input\"]}";
    bool custom = is_a(tool, "custom");
    if (!custom && !is_a(tool, "function")) return;
    const char *grammar = text_of(json_get(tool, "format"), "definition");
    bytes description = {0};
    bytes_printf(&description, "%s%s%s", text_of(tool, "description"),
                 *grammar ? "\n\nThe grammar of the input:\n" : "", grammar);
    conversation_add_tool(&x->talk, flat_name(x, space, required_text(x, tool, "name")),
                          description.length ? description.data : NULL,
                          custom ? json_parse(&x->talk.memory, one_string, strlen(one_string), NULL)
                                 : optional(x, tool, "parameters", JSON_OBJECT));
    bytes_free(&description);
}

static void read_tools(exchange *x) {
    size_t count = json_count(optional(x, x->body, "tools", JSON_ARRAY));
    for (size_t i = 0; i < count && !x->fault.status; i++) {
        const json *tool = enter_item(x, "tools", i), *members = json_get(tool, "tools");
        read_tool(x, tool, "");
        for (size_t j = 0; is_a(tool, "namespace") && j < json_count(members); j++)
            read_tool(x, json_at(members, j), text_of(tool, "name"));
    }
    enter_item(x, NULL, 0);
    const json *choice = json_get(x->body, "tool_choice");
    const char *name = text_of(choice, "name");
    if (json_present(choice))
        choose_tool(x, json_string(choice, ""), *name ? flat_name(x, text_of(choice, "namespace"), name) : NULL);
    x->options.single_call = !read_flag(x, x->body, "parallel_tool_calls", true);
}

static void read_reasoning_item(turn *t, const json *item) {
    static const char *const lists[] = {"content", "summary"};
    for (size_t list = 0; list < COUNT_OF(lists) && !t->reasoning.length; list++)
        for (size_t i = 0; i < json_count(json_get(item, lists[list])); i++)
            bytes_append_text(&t->reasoning, text_of(json_at(json_get(item, lists[list]), i), "text"));
    read_sealed_reasoning(t, json_get(item, "encrypted_content"));
}

/* Reasoning, text and calls that follow each other are one turn. */
static turn *assistant_turn(conversation *c) {
    turn *last = conversation_last(c, ASSISTANT);
    return last ? last : conversation_open(c, ASSISTANT);
}

static void read_item(exchange *x, const json *item) {
    conversation *c = &x->talk;
    const json *input = json_get(item, "input");
    if (is_a(item, "message") || !json_present(json_get(item, "type"))) {
        role who = read_role(x, item);
        read_content(x, who == ASSISTANT ? assistant_turn(c) : conversation_open(c, who), item, "content");
    } else if (is_a(item, "reasoning")) {
        read_reasoning_item(assistant_turn(c), item);
    } else if (is_a(item, "function_call") || is_a(item, "custom_tool_call")) {
        conversation_add_call(c, assistant_turn(c), text_of(item, "call_id"),
                              flat_name(x, text_of(item, "namespace"), text_of(item, "name")),
                              input ? json_wrap(&c->memory, "input", input) : json_get(item, "arguments"));
    } else if (is_a(item, "function_call_output") || is_a(item, "custom_tool_call_output")) {
        turn *t = conversation_open(c, TOOL);
        t->call_id = text_of(item, "call_id");
        read_content(x, t, item, "output");
    } else if (is_a(item, "item_reference")) {
        refuse(x, "type", "responses are not stored; send the item itself");
    }
}

static bool includes(const exchange *x, const char *what) {
    const json *list = json_get(x->body, "include");
    for (size_t i = 0; i < json_count(list); i++)
        if (json_equals(json_at(list, i), what)) return true;
    return false;
}

static void read_request(exchange *x) {
    static const char *const stored[] = {"previous_response_id", "conversation", "prompt"};
    const json *body = x->body, *input = json_get(body, "input");
    for (size_t i = 0; i < COUNT_OF(stored); i++)
        if (json_present(json_get(body, stored[i])))
            refuse(x, stored[i], "nothing is stored here; send the whole history as input");
    if (read_flag(x, body, "background", false)) refuse(x, "background", "is not supported");
    if (optional(x, body, "instructions", JSON_STRING))
        read_content(x, conversation_open(&x->talk, SYSTEM), body, "instructions");
    if (json_is(input, JSON_STRING)) read_content(x, conversation_open(&x->talk, USER), body, "input");
    else required(x, body, "input", JSON_ARRAY);
    for (size_t i = 0; i < json_count(input) && !x->fault.status; i++) read_item(x, enter_item(x, "input", i));
    enter_item(x, NULL, 0);
    read_tools(x);
    read_sampling(x);
    read_limit(x, "max_output_tokens");
    read_effort(x, optional(x, body, "reasoning", JSON_OBJECT), "effort");
    const json *format = json_get(optional(x, body, "text", JSON_OBJECT), "format");
    read_format(x, "text.format", format, format);
    x->options.logprobs = includes(x, "message.output_text.logprobs");
    x->options.alternatives = read_whole(x, body, "top_logprobs", 0, WEFT_MAX_ALTERNATIVES, 0);
}

/* ---- Writing ---- */

static void tell(exchange *x, const char *type, const char *pattern, ...) {
    if (!x->stream) return;
    char name[64];
    bytes members = {0};
    va_list arguments;
    va_start(arguments, pattern);
    json_vprintf(&members, pattern, arguments);
    va_end(arguments);
    snprintf(name, sizeof name, "response.%s", type);
    send_event(x, name, "{'type':%s,'sequence_number':%z,%r}", name, x->n_events, bytes_text(&members));
    x->out.failed |= members.failed;
    bytes_free(&members);
}

static void write_response(const exchange *x, bytes *out, const char *status) {
    const usage *u = &x->usage;
    const json *choice = json_get(x->body, "tool_choice"), *tools = json_get(x->body, "tools");
    bool running = !strcmp(status, "in_progress");
    json_printf(out,
                "{'id':%s,'object':'response','created_at':%z,'status':%s,'model':%s,'output':[%r],'store':false,"
                "'parallel_tool_calls':%r,'tool_choice':%j",
                x->id.text, x->created, status, x->service->options.name, running ? "" : bytes_text(&x->items),
                x->options.single_call ? "false" : "true", json_present(choice) ? choice : &JSON_TEXT("auto"));
    json_printf(out, json_present(tools) && !running ? ",'tools':%j" : ",'tools':[]", tools);
    json_printf(out, !strcmp(status, "failed") ? ",'error':{'code':%s,'message':%s}" : ",'error':null",
                x->fault.code ? x->fault.code : "invalid_prompt", x->fault.message);
    json_printf(out, strcmp(status, "incomplete") ? ",'incomplete_details':null"
                                                  : ",'incomplete_details':{'reason':'max_output_tokens'}");
    json_printf(out,
                running
                    ? ",'usage':null}"
                    : ",'usage':{'input_tokens':%z,'input_tokens_details':{'cached_tokens':%z,'cache_write_tokens':0},"
                      "'output_tokens':%z,'output_tokens_details':{'reasoning_tokens':%z},'total_tokens':%z}}",
                u->prompt, u->cached, u->output, u->reasoning, u->prompt + u->output);
    out->failed |= x->items.failed;
}

static void send_response(exchange *x, const char *type, const char *status) {
    bytes response = {0};
    write_response(x, &response, status);
    tell(x, type, "'response':%r", response.data);
    x->out.failed |= response.failed;
    bytes_free(&response);
}

static void keep_alive(exchange *x) { send_response(x, "in_progress", "in_progress"); }

static void begin(exchange *x) { send_response(x, "created", "in_progress"), keep_alive(x); }

typedef struct {
    char id[64];
    char place[160]; /* the members that every event about the item has */
} item;

/* Clients that ask for a summary show only that, so the reasoning itself stands in for one. */
static bool is_summary(const exchange *x) {
    const char *summary = text_of(json_get(x->body, "reasoning"), "summary");
    return x->part == REASONING_PART && *summary && strcmp(summary, "none") != 0;
}

static item current_item(const exchange *x) {
    static const char *const prefixes[] = {"fc", "rs", "msg"};
    item it;
    snprintf(it.id, sizeof it.id, "%s_%s_%zu", prefixes[x->part], x->id.text + strlen(x->dialect->id_prefix),
             x->n_parts);
    snprintf(it.place, sizeof it.place, "\"item_id\":\"%s\",\"output_index\":%zu%s", it.id, x->n_parts,
             !x->part        ? ""
             : is_summary(x) ? ",\"summary_index\":0"
                             : ",\"content_index\":0");
    return it;
}

static void open_part(exchange *x) {
    item it = current_item(x);
    bool text = x->part == TEXT_PART;
    tell(x, "output_item.added",
         text ? "'output_index':%z,'item':{'id':%s,'type':'message','role':'assistant','status':'in_progress','content'"
                ":[]}"
              : "'output_index':%z,'item':{'id':%s,'type':'reasoning','summary':[],'content':[]}",
         x->n_parts, it.id);
    if (is_summary(x)) tell(x, "reasoning_summary_part.added", "%r,'part':{'type':'summary_text','text':''}", it.place);
    else
        tell(x, "content_part.added",
             text ? "%r,'part':{'type':'output_text','text':'','annotations':[]}"
                  : "%r,'part':{'type':'reasoning_text','text':''}",
             it.place);
}

static void add(exchange *x, const bytes *text) {
    if (x->part == REASONING_PART) {
        tell(x, is_summary(x) ? "reasoning_summary_text.delta" : "reasoning_text.delta", "%r,'delta':%b",
             current_item(x).place, text);
        return;
    }
    bytes logprobs = {0};
    openai_write_logprobs(x, &logprobs, x->logprobs_sent);
    x->logprobs_sent = x->n_tokens;
    tell(x, "output_text.delta", "%r,'delta':%b,'logprobs':%r", current_item(x).place, text, logprobs.data);
    bytes_free(&logprobs);
}

/* Takes over the item. */
static void finish_item(exchange *x, bytes *whole) {
    tell(x, "output_item.done", "'output_index':%z,'item':%r", x->n_parts, whole->data);
    json_separate(&x->items);
    json_printf(&x->items, "%r", whole->data);
    x->items.failed |= whole->failed;
    bytes_free(whole);
}

static bool was_cut(const exchange *x) { return !strcmp(openai_finish_reason(x), "length"); }

static void close_text(exchange *x, const item *it, bytes *part, bytes *whole) {
    bytes logprobs = {0};
    openai_write_logprobs(x, &logprobs, 0);
    json_printf(part, "{'type':'output_text','text':%b,'annotations':[],'logprobs':%r}", &x->text, logprobs.data);
    tell(x, "output_text.done", "%r,'text':%b,'logprobs':%r", it->place, &x->text, logprobs.data);
    json_printf(whole, "{'id':%s,'type':'message','role':'assistant','status':%s,'content':[%r]}", it->id,
                was_cut(x) ? "incomplete" : "completed", part->data);
    bytes_free(&logprobs);
}

static void close_reasoning(exchange *x, const item *it, bytes *part, bytes *whole) {
    bool summary = is_summary(x);
    json_printf(part, "{'type':%s,'text':%b}", summary ? "summary_text" : "reasoning_text", &x->reasoning);
    tell(x, summary ? "reasoning_summary_text.done" : "reasoning_text.done", "%r,'text':%b", it->place, &x->reasoning);
    json_printf(whole,
                summary ? "{'id':%s,'type':'reasoning','summary':[%r]"
                        : "{'id':%s,'type':'reasoning','summary':[],'content':[%r]",
                it->id, part->data);
    if (includes(x, "reasoning.encrypted_content"))
        json_printf(whole, ",'encrypted_content':"), write_sealed_reasoning(x, whole);
    json_printf(whole, "}");
}

static void close_part(exchange *x) {
    item it = current_item(x);
    bytes part = {0}, whole = {0};
    (x->part == TEXT_PART ? close_text : close_reasoning)(x, &it, &part, &whole);
    tell(x, is_summary(x) ? "reasoning_summary_part.done" : "content_part.done", "%r,'part':%r", it.place, part.data);
    whole.failed |= part.failed;
    bytes_free(&part);
    finish_item(x, &whole);
}

/* The tool that the model knows by this name, or NULL. */
static const json *find_tool(exchange *x, const char *flat, const char **space) {
    const json *tools = json_get(x->body, "tools");
    for (size_t i = 0; i < json_count(tools); i++) {
        const json *tool = json_at(tools, i), *members = json_get(tool, "tools");
        *space = is_a(tool, "namespace") ? text_of(tool, "name") : "";
        if (!**space && !strcmp(text_of(tool, "name"), flat)) return tool;
        for (size_t j = 0; **space && starts_with(flat, *space) && j < json_count(members); j++)
            if (!strcmp(flat_name(x, *space, text_of(json_at(members, j), "name")), flat)) return json_at(members, j);
    }
    return *space = "", NULL;
}

static void add_call(exchange *x, size_t index, const char *id, const weft_tool_call *call) {
    (void)index;
    const char *space, *value = call->arguments;
    const json *tool = find_tool(x, call->name, &space);
    const char *name = tool ? text_of(tool, "name") : call->name;
    bool custom = is_a(tool, "custom");
    if (custom) value = json_string(json_get(json_parse(&x->talk.memory, value, strlen(value), NULL), "input"), value);
    const char *key = custom ? "input" : "arguments";
    item it = current_item(x);
    bytes whole = {0};
    json_printf(&whole, "{'id':%s,'type':%s,'call_id':%s,'name':%s", it.id,
                custom ? "custom_tool_call" : "function_call", id, name);
    if (*space) json_printf(&whole, ",'namespace':%s", space);
    tell(x, "output_item.added", "'output_index':%z,'item':%r,'status':'in_progress',%s:''}", x->n_parts, whole.data,
         key);
    tell(x, custom ? "custom_tool_call_input.delta" : "function_call_arguments.delta", "%r,'delta':%s", it.place,
         value);
    tell(x, custom ? "custom_tool_call_input.done" : "function_call_arguments.done", "%r,'name':%s,%s:%s", it.place,
         name, key, value);
    json_printf(&whole, ",'status':'completed',%s:%s}", key, value);
    finish_item(x, &whole);
}

static void end(exchange *x) {
    const char *status = was_cut(x) ? "incomplete" : "completed";
    if (x->stream) send_response(x, status, status);
    else write_response(x, &x->out, status);
}

/* Codex takes any 400 for a bad request, and knows a full context only as an event. */
static void word_fault(exchange *x) {
    fault *f = &x->fault;
    if (f->prompt_tokens) {
        snprintf(f->field, sizeof f->field, "input");
        snprintf(f->message, sizeof f->message, "Your input of %zu tokens exceeds the context window of %d tokens.",
                 f->prompt_tokens, x->service->info.context);
        if (x->stream) send_response(x, "created", "in_progress"), x->begun = true;
    }
    if (x->stream && x->begun) send_response(x, "failed", "failed");
    else openai_word_fault(x);
}

const dialect responses_dialect = {"/v1/responses", "resp_", "call_",    read_request, begin, keep_alive,
                                   open_part,       add,     close_part, add_call,     NULL,  end,
                                   word_fault};
