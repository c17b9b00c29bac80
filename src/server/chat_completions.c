/* POST /v1/chat/completions */
#include "server/exchange.h"

#define CHUNK "chat.completion.chunk"

static void read_assistant(exchange *x, turn *t, const json *message) {
    const json *reasoning = json_get(message, "reasoning_content"),
               *calls = optional(x, message, "tool_calls", JSON_ARRAY);
    if (!json_is(reasoning, JSON_STRING)) reasoning = json_get(message, "reasoning");
    if (json_is(reasoning, JSON_STRING)) bytes_append(&t->reasoning, reasoning->text, reasoning->length);
    else turn_split_reasoning(t);
    for (size_t i = 0; i < json_count(calls); i++) {
        const json *function = json_get(json_at(calls, i), "function");
        if (!json_is(function, JSON_OBJECT)) refuse(x, "tool_calls", "each needs a function");
        conversation_add_call(&x->talk, t, json_string(json_get(json_at(calls, i), "id"), ""),
                              json_string(json_get(function, "name"), ""), json_get(function, "arguments"));
    }
}

static void read_messages(exchange *x) {
    size_t count = json_count(required(x, x->body, "messages", JSON_ARRAY));
    for (size_t i = 0; i < count && !x->fault.status; i++) {
        const json *message = enter_item(x, "messages", i);
        role who = read_role(x, message);
        turn *t = conversation_open(&x->talk, who);
        read_content(x, t, message, "content");
        if (who == ASSISTANT) read_assistant(x, t, message);
        if (who == TOOL) t->call_id = json_string(json_get(message, "tool_call_id"), "");
    }
    enter_item(x, NULL, 0);
}

static void read_tools(exchange *x) {
    size_t count = json_count(optional(x, x->body, "tools", JSON_ARRAY));
    for (size_t i = 0; i < count && !x->fault.status; i++) {
        const json *function = required(x, enter_item(x, "tools", i), "function", JSON_OBJECT);
        conversation_add_tool(&x->talk, required_text(x, function, "name"),
                              json_string(json_get(function, "description"), NULL),
                              optional(x, function, "parameters", JSON_OBJECT));
    }
    enter_item(x, NULL, 0);
    const json *choice = json_get(x->body, "tool_choice");
    if (json_present(choice))
        choose_tool(x, json_string(choice, ""), json_string(json_get(json_get(choice, "function"), "name"), NULL));
    x->options.single_call = !read_flag(x, x->body, "parallel_tool_calls", true);
}

static void read_template_variables(exchange *x) {
    const json *variables = x->talk.variables = optional(x, x->body, "chat_template_kwargs", JSON_OBJECT);
    /* DeepSeek's clients use the shorter name. */
    const json *think = optional(x, variables, "enable_thinking", JSON_TRUE);
    if (!think) think = json_get(variables, "thinking");
    if (json_is(think, JSON_TRUE)) x->talk.thinking = THINK_ON;
    if (json_is(think, JSON_FALSE)) x->talk.thinking = THINK_OFF;
}

static void read_request(exchange *x) {
    const json *body = x->body, *format = json_get(body, "response_format"), *holder = json_get(format, "json_schema");
    read_messages(x);
    read_tools(x);
    openai_read_choices(x);
    read_limit(x, "max_completion_tokens");
    read_effort(x, body, "reasoning_effort");
    read_thinking(x);
    read_template_variables(x);
    read_format(x, "response_format", format, holder ? holder : format);
    x->options.logprobs = read_flag(x, body, "logprobs", false);
    x->options.alternatives = read_whole(x, body, "top_logprobs", 0, WEFT_MAX_ALTERNATIVES, 0);
    if (json_count(json_get(body, "functions"))) refuse(x, "functions", "is not supported; send them as tools");
    if (json_present(json_get(body, "audio"))) refuse(x, "audio", "is not supported; this model writes only text");
}

/* Those of the tokens from `first` on. The caller frees them. */
static bytes logprobs_from(exchange *x, size_t first) {
    bytes text = {0};
    json_printf(&text, x->options.logprobs ? "{'content':" : "null");
    if (x->options.logprobs) openai_write_logprobs(x, &text, first), json_printf(&text, "}");
    x->logprobs_sent = x->n_tokens;
    x->out.failed |= text.failed;
    return text;
}

static void begin(exchange *x) {
    openai_send_choice(x, CHUNK, "'delta':{'role':'assistant','content':''},'finish_reason':null");
}

static void keep_alive(exchange *x) { openai_send_choice(x, CHUNK, "'delta':{},'finish_reason':null"); }

static void add(exchange *x, const bytes *text) {
    if (!x->stream) return;
    bytes logprobs = logprobs_from(x, x->logprobs_sent);
    openai_send_choice(x, CHUNK, "'delta':{%s:%b},'logprobs':%r,'finish_reason':null",
                       x->part == TEXT_PART ? "content" : "reasoning_content", text, logprobs.data);
    bytes_free(&logprobs);
}

static void add_call(exchange *x, size_t index, const char *id, const weft_tool_call *call) {
    json_separate(&x->calls);
    size_t start = x->calls.length;
    json_printf(&x->calls, "{'id':%s,'type':'function','function':{'name':%s,'arguments':%s}}", id, call->name,
                call->arguments);
    if (!x->calls.failed)
        openai_send_choice(x, CHUNK, "'delta':{'tool_calls':[{'index':%z,%r]},'finish_reason':null", index,
                           x->calls.data + start + 1);
}

static void end_choice(exchange *x) {
    bytes logprobs = logprobs_from(x, x->logprobs_sent), *out = &x->items;
    openai_send_choice(x, CHUNK, "'delta':{},'logprobs':%r,'finish_reason':%s", logprobs.data, openai_finish_reason(x));
    json_separate(out);
    json_printf(out, "{'index':%z,'finish_reason':%s,'logprobs':%r,'message':{'role':'assistant'", x->choice,
                openai_finish_reason(x), logprobs.data);
    json_printf(out, x->text.length || !x->calls.length ? ",'content':%b" : ",'content':null", &x->text);
    if (x->reasoning.length) json_printf(out, ",'reasoning_content':%b", &x->reasoning);
    if (x->calls.length) json_printf(out, ",'tool_calls':[%r]", x->calls.data);
    json_printf(out, "}}");
    bytes_free(&logprobs);
}

static void end(exchange *x) { openai_end(x, CHUNK, "chat.completion"); }

const dialect chat_dialect = {"/v1/chat/completions",
                              "chatcmpl-",
                              "call_",
                              read_request,
                              begin,
                              keep_alive,
                              .add = add,
                              .add_call = add_call,
                              .end_choice = end_choice,
                              .end = end,
                              .word_fault = openai_word_fault};
