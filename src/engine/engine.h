/* The scheduler: turns requests for tokens into passes that they share.
 * It has no thread of its own. Whoever polls while no pass is running computes the next one for everybody. */
#pragma once

#include "draft/planner.h"

typedef struct engine engine;
typedef struct job job;

/* A rule over the reply that the engine applies without knowing about text. Implementations begin with this struct. */
typedef struct constraint {
    /* Takes the reply's next token; returns true if the reply ends with it. */
    bool (*advance)(struct constraint *self, int32_t token);
} constraint;

typedef struct {
    sampling sampling;
    int max_tokens;         /* 0: no limit */
    size_t snapshot_at;     /* so much of the prompt is likely to begin the next one; 0 if unknown */
    constraint *constraint; /* borrowed until the job is freed; may be NULL */
} job_options;

/* Only ids below `n_tokens` are ever chosen. The model and `end_tokens` are borrowed. `guesses` may be NULL. */
engine *engine_new(model *m, int n_tokens, const token_list *end_tokens, const planner_options *guesses,
                   weft_error *err);
/* Free its jobs first. */
void engine_free(engine *e);

job *engine_submit(engine *e, const int32_t *prompt, size_t count, const job_options *options, weft_error *err);

/* Waits for one pass unless there is news already. Appends the new tokens, and fills the finish and the totals. */
bool job_poll(job *j, token_list *tokens, weft_update *update, weft_error *err);

/* Safe in a signal handler. */
void job_cancel(job *j);
void job_free(job *j);
