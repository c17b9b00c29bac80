/* Reads a reply's tokens as text: the model's reasoning, and its answer up to a stop string. */
#pragma once

#include "text/stream.h"
#include "text/tokenizer.h"

typedef enum { ANSWER, REASONING, N_REPLY_PARTS } reply_part;

typedef struct {
    const tokenizer *tokenizer;
    int32_t open, close; /* the tokens around reasoning, or -1 if it is not told apart */
    reply_part part;
    bool skip_newlines; /* those after a marker belong to it */
    bool answered;
    text_stream streams[N_REPLY_PARTS];
    bytes text[N_REPLY_PARTS]; /* ready to show; the caller empties them and checks `failed` */
} reply_reader;

/* The prompt tells whether the reply begins inside its reasoning. reply_reader_free is safe after a failure. */
bool reply_reader_init(reply_reader *r, const tokenizer *t, const weft_generate_options *options, const int32_t *prompt,
                       size_t count, weft_error *err);
void reply_reader_free(reply_reader *r);

/* Returns true once the answer has reached a stop string. */
bool reply_reader_push(reply_reader *r, int32_t token);
void reply_reader_finish(reply_reader *r);
void reply_reader_empty(reply_reader *r);

/* How many tokens lie before the opening of the reply's turn, its marker included: a chat's next prompt repeats them,
 * whatever its template makes of this reply. 0 if the prompt does not end that way. */
size_t prompt_lasting_length(const tokenizer *t, const int32_t *prompt, size_t count);
