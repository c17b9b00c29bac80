/* A pool of threads that share out numbered items. It spins briefly between jobs and sleeps when idle. */
#pragma once

#include "base/error.h"

#include <pthread.h>

enum { MAX_THREADS = 512 };

typedef struct thread_pool thread_pool;

/* `thread` is below the pool's count and is not shared by two tasks at a time. */
typedef void thread_task(const void *job, int item, int thread);

/* `count` includes the caller; 0 means one for each usable core. */
thread_pool *thread_pool_new(int count, weft_error *err);
void thread_pool_free(thread_pool *pool);
int thread_pool_count(const thread_pool *pool);

/* Runs the task on items 0..n_items and returns when all are done. Each thread starts on a stretch of neighbouring
 * items, which keeps its reads sequential, and then helps with the others'. One caller at a time. */
void thread_pool_run(thread_pool *pool, thread_task *task, const void *job, int n_items);

/* Starts a thread that takes no signals, since those belong to the program's own threads. */
bool thread_start(pthread_t *handle, void *(*run)(void *), void *argument);

/* As pthread_cond_wait, for at most so long. */
void condition_wait_for(pthread_cond_t *condition, pthread_mutex_t *lock, double seconds);
