/* One request and its reply, whatever the dialect. A dialect reads the body into it, and words what happens. */
#pragma once

#include "server/conversation.h"
#include "server/service.h"

enum { MAX_REPLIES = 16 };

typedef struct exchange exchange;

/* A reply is a row of parts: reasoning, then text, then calls. */
typedef enum { NO_PART, REASONING_PART, TEXT_PART } part_kind;

/* Each of these runs whether or not the reply is streamed. Those after `begin` may be NULL, but for the last two. */
typedef struct {
    const char *route;
    const char *id_prefix, *call_prefix;
    void (*read)(exchange *x);
    void (*begin)(exchange *x);
    void (*keep_alive)(exchange *x);
    void (*open_part)(exchange *x);
    void (*add)(exchange *x, const bytes *text); /* to the open part */
    void (*close_part)(exchange *x);
    void (*add_call)(exchange *x, size_t index, const char *id, const weft_tool_call *call);
    void (*end_choice)(exchange *x);
    void (*end)(exchange *x);
    void (*word_fault)(exchange *x);
} dialect;

extern const dialect chat_dialect, completions_dialect, responses_dialect, messages_dialect, counting_dialect;

typedef struct {
    int status;       /* 0 while all is well */
    const char *code; /* OpenAI's, or NULL */
    char field[160];
    char message[1200];
    size_t prompt_tokens; /* if the context cannot hold them */
} fault;

typedef struct {
    char text[40];
} identifier;

struct exchange {
    service *service;
    const dialect *dialect;
    char route[64]; /* as the client wrote it */
    fault fault;

    /* The request. */
    const json *body;
    char where[128]; /* the path of the object that is being read, for messages */
    conversation talk;
    token_list prompts[MAX_REPLIES]; /* a dialect without a conversation sets them itself */
    size_t n_prompts, n_repeats;
    bytes reply_start; /* text that the model is to continue */
    weft_generate_options options;
    bytes schema, stops, biases;
    const char *schema_field;
    bool stream, only_counts;

    /* The reply. */
    identifier id;
    size_t created;
    bytes out;   /* ready to send */
    bytes items; /* the dialect's own: what it has finished, for the whole reply */
    bytes calls; /* likewise, in this choice */
    size_t n_events;
    bool begun, done, counted;
    double arrived, last_sent, first_token_seconds;
    usage usage;
    weft_model_info before; /* for its totals of experts */

    /* The choice that is being generated. */
    size_t choice;
    weft_request *request;
    weft_update update;
    bytes text, reasoning, logprobs;
    size_t n_tokens, logprobs_sent; /* the second counts tokens too */
    part_kind part;
    size_t n_parts; /* that are closed, calls included */
};

/* ---- exchange.c ---- */

/* NULL if memory runs out. */
exchange *exchange_new(service *s, const dialect *d);
/* Reads the body and submits the request, unless there is a fault already. Then `out` is the whole reply if `done`. */
void exchange_begin(exchange *x, const char *body, size_t length);
/* Waits a moment for the model, and adds any news to `out`. */
void exchange_advance(exchange *x);
/* Cancels it if it runs, and logs it. */
void exchange_free(exchange *x);

/* Keeps only the first fault. `field` may be NULL; it is taken to be inside x->where. */
void refuse(exchange *x, const char *field, const char *format, ...) __attribute__((format(printf, 3, 4)));
void fail(exchange *x, int status, const char *code, const char *message);
void fail_with(exchange *x, const char *field, const weft_error *err);

/* If the reply is streamed, sends an event whose data is the json_printf pattern. `name` may be NULL. */
void send_event(exchange *x, const char *name, const char *pattern, ...);
/* Opens a part of this kind, unless it is open. */
void enter_part(exchange *x, part_kind kind);
identifier new_identifier(const char *prefix);

/* ---- fields.c: after a fault, these go on as if the field were absent ---- */

/* NULL if it is absent or null. JSON_TRUE stands for either truth value. */
const json *optional(exchange *x, const json *object, const char *key, json_type type);
const json *required(exchange *x, const json *object, const char *key, json_type type);
const char *required_text(exchange *x, const json *object, const char *key);
bool read_flag(exchange *x, const json *object, const char *key, bool fallback);
int32_t read_whole(exchange *x, const json *object, const char *key, int32_t low, int32_t high, int32_t fallback);
/* Makes list[index] the object that is being read; with NULL, the body. Returns it, or NULL if it is no object. */
const json *enter_item(exchange *x, const char *list, size_t index);
role read_role(exchange *x, const json *message);
/* A string or a list of parts. */
void read_content(exchange *x, turn *t, const json *object, const char *key);
void read_part(exchange *x, turn *t, const json *part, const char *key);

/* The fields that several dialects share. */
void read_sampling(exchange *x);
void read_limit(exchange *x, const char *key);
void read_stops(exchange *x, const char *key);
void read_effort(exchange *x, const json *object, const char *key);
void read_thinking(exchange *x);
/* `holder` is the object that has the schema, if the format's type asks for one. */
void read_format(exchange *x, const char *field, const json *format, const json *holder);
/* `mode` is auto, none, or required by any of its names. `name` may be NULL. */
void choose_tool(exchange *x, const char *mode, const char *name);

/* Reasoning that a client is not to show travels in a field that it sends back unread. */
void write_sealed_reasoning(const exchange *x, bytes *out);
void read_sealed_reasoning(turn *t, const json *sealed);

/* ---- openai.c: what its three dialects share ---- */

void openai_word_fault(exchange *x);
const char *openai_finish_reason(const exchange *x);
void openai_read_choices(exchange *x);
/* For chat and completions: a chunk with one choice, whose members the pattern gives; and the end of the reply. */
void openai_send_choice(exchange *x, const char *object, const char *pattern, ...);
void openai_end(exchange *x, const char *chunk_object, const char *whole_object);
/* Tokens from `first` on, as an array. */
void openai_write_logprobs(const exchange *x, bytes *out, size_t first);
/* The token's own, then its alternatives. */
const weft_logprob *logprobs_at(const exchange *x, size_t token);
/* A view of the token's text. */
bytes piece_of(const exchange *x, const weft_logprob *entry);
