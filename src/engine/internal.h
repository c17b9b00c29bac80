/* What the engine's files share. */
#pragma once

#include "engine/engine.h"
#include "engine/prefix_cache.h"
#include "os/threads.h"
#include "sample/choose.h"

#include <stdatomic.h>

enum { MAX_ACTIVE_JOBS = 32 }; /* others wait their turn */

struct job {
    engine *engine;
    job *younger;
    job_options options;
    atomic_bool cancelled;
    sequence sequence;
    draft_state draft;
    speculation speculation;
    token_list tokens; /* the prompt, then the reply */
    int32_t *keys;     /* with images, the first n_keys of those as the caches know them; else NULL */
    size_t n_keys;
    bytes logprobs; /* of the tokens that are not yet in the outbox */
    size_t n_prompt, n_published;
    struct {
        token_list tokens;
        bytes logprobs;
    } outbox;             /* what the next poll takes */
    double resting_until; /* a job whose sampling is slow sits out others' passes until this time */
    bool admitted;        /* it has what the cache could give, and pages for the rest */
    int kept;             /* so much of it is in the cache */
    int branch;           /* where it left an earlier prompt, as a later one may */
    int passed_over;      /* times that a shorter prompt went first */
    int rows;             /* its committed nodes in the pass that is being planned */
    int in_flight;        /* passes with it that have started and not finished */
    bool awaited;         /* the last of those must finish before it gets another */
    weft_update totals;
    double timed_until; /* the totals have its time up to here */
    double submitted;
    weft_error error;
};

/* One job's part in a pass. */
typedef struct {
    job *job;
    bool has_logits, speculating, puts_off_drafter;
    int length; /* of its sequence before the pass */
    int mark, first_row, first_output;
    int n_scored;       /* rows of the prompt whose outputs come before first_output */
    double own_seconds; /* spent in the job's hooks, constraint and sampler */
    int n_sampled;
    weft_finish finish;
} share;

/* A pass, from its planning to its finish. */
typedef struct {
    share shares[MAX_ACTIVE_JOBS];
    token_tree trees[MAX_ACTIVE_JOBS];
    tree_image images[MAX_ACTIVE_JOBS];
    int32_t outputs[MAX_TREE_ROWS];
    planned_draw draws[MAX_TREE_ROWS];
    int n_jobs, n_rows, n_drafts, n_outputs, n_prompt_rows, n_scored;
    double planned_at, seconds; /* the second is what the stepping thread has spent on the target's work */
    weft_error failure;
} plan;

/* The lock guards the queue, the prefix cache, the failure, and each job's outbox and totals. The backend and the rest
 * of a running job belong to the one thread that is stepping, which never holds the lock while it computes or samples.
 */
struct engine {
    executor *executor;
    const model *model;
    engine_options options;
    chooser chooser;
    planner *planner; /* NULL without speculative decoding */
    drafter *drafter;
    taps watched;       /* for a job that wants activations */
    buffer_set buffers; /* holds what those taps give */
    prefix_cache cache;
    job *oldest;
    plan *pipeline; /* a ring of `depth`, of which those from `first_in_flight` on have started */
    int depth, first_in_flight, n_in_flight;
    weft_error failure;  /* one that no later pass can recover from */
    double row_seconds;  /* of late, in prefill */
    double owed_seconds; /* to the jobs that decode, for waiting through a chunk of a long prompt */
    job *looking;        /* of the step at hand: a job that waits for the tower, */
    job *alone;          /* and one whose image needs the pass to itself */
    double look_after;   /* until this time the other jobs go before the tower */

    pthread_mutex_t lock;
    pthread_cond_t stepped, work; /* the second: a job came or went, or the cache has a new entry */
    bool stepping, visitor_waits, closing;
    uint64_t steps;
    pthread_t threads[2];
    int n_threads;
};

/* All below are called with the lock held. */

/* engine.c: for a thread that needs the backend between two passes. */
void engine_visit(engine *e);
void engine_leave(engine *e);

/* engine.c: checks the model's files, and returns whether the engine still has no failure. */
bool engine_check(engine *e, weft_error *err);

/* schedule.c: job_keep drops the lock while the drafter computes. */
void job_keep(engine *e, job *j);
void job_forget(engine *e, job *j);
/* The length at which the job should next be kept. */
int job_next_mark(const job *j);
bool engine_is_idle(const engine *e);
/* Sets each job's rows, and finds it the pages. May drop the lock to read the disk. */
void schedule_pass(engine *e);

/* images.c: the job's tokens as the caches know them. */
const int32_t *job_keys(job *j);
/* Cuts back a length that a cache offers if it rests on too few of an image's keys. */
int job_trusted_length(const job *j, int length);
/* Corrects the rows that the job was given, perhaps to none. */
void job_fit_rows_to_images(engine *e, job *j);
tree_image job_tree_image(const engine *e, job *j);
/* Lets the tower work for the job that waits, if it is that one's turn. Drops the lock. */
void engine_look(engine *e, bool others_wait);

/* step.c: drops the lock while the models compute. */
void engine_step(engine *e);

/* disk_tier.c: extends the job's sequences, whose pages are reserved, to at most so many tokens. Drops the lock. */
void disk_tier_load(engine *e, job *j, int most);
/* A thread, which takes the lock itself. Ends once the engine is closing and all is written. */
void *disk_tier_save(void *owner);
