/* A conversation as every dialect's history becomes one, in the form that chat templates accept. */
#pragma once

#include "base/json.h"

typedef enum { SYSTEM, USER, ASSISTANT, TOOL } role;
typedef enum { THINK_UNSAID, THINK_OFF, THINK_ON } thinking;

typedef struct {
    const char *id, *name;
    const json *arguments; /* an object */
} past_call;

typedef struct {
    role role;
    bytes text, reasoning;
    bytes calls;         /* past_call */
    const char *call_id; /* that a tool's turn answers */
} turn;

/* Start from {0}. A failed allocation sticks, and fails conversation_prompt. */
typedef struct {
    arena memory; /* the request's JSON lives here too */
    bytes turns;
    bytes tools;           /* a JSON array as templates take it, or empty */
    const json *variables; /* more for the template; may be NULL */
    const char *effort;    /* may be NULL */
    thinking thinking;
    turn spare; /* written to once memory has run out */
    bool failed;
} conversation;

void conversation_free(conversation *c);

static inline size_t conversation_length(const conversation *c) { return c->turns.length / sizeof(turn); }
/* The last turn if it has this role, else NULL. Turns move when one is added. */
turn *conversation_last(conversation *c, role role);
void conversation_drop_last(conversation *c);

/* The turn to write a message into. System text joins the first turn until the conversation has begun, and after that
 * the turn before it: templates refuse it elsewhere, and moving it to the top would spoil the cache. */
turn *conversation_open(conversation *c, role role);

/* Appends a paragraph to the turn's text, without the billing line that Claude Code changes in each request. */
void turn_add_text(turn *t, const char *text, size_t length);
/* Moves a leading <think> block of the text to the reasoning. */
void turn_split_reasoning(turn *t);

/* `arguments` is an object, or a string that should hold one. The pointers are borrowed. */
void conversation_add_call(conversation *c, turn *t, const char *id, const char *name, const json *arguments);
/* `description` and `parameters` may be NULL. */
void conversation_add_tool(conversation *c, const char *name, const char *description, const json *parameters);

/* On success the caller releases out->ids. */
bool conversation_prompt(conversation *c, const weft_model *model, token_list *out, weft_error *err);
