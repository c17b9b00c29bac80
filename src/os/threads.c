#include "os/threads.h"

#include "os/system.h"

#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { CACHE_LINE = 128, SPINS_BEFORE_YIELD = 512, STACK_BYTES = 8 << 20 };
static const double SECONDS_BEFORE_SLEEP = 0.005; /* longer than the gap between two passes */

typedef struct {
    _Alignas(CACHE_LINE) atomic_int next; /* this thread's stretch of items is next..end */
    int end;
    pthread_t handle;
    thread_pool *pool;
} worker;

struct thread_pool {
    _Alignas(CACHE_LINE) atomic_uint epoch; /* odd while a job is open */
    thread_task *task;
    const void *job;
    int count;
    atomic_bool closing;
    atomic_int sleepers;
    _Alignas(CACHE_LINE) atomic_int inside; /* workers that may be reading the job */
    pthread_mutex_t lock;
    pthread_cond_t wake;
    worker workers[];
};

/* Returns true now and then, after giving way to other threads. */
static bool spin(unsigned *spins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
    if (++*spins % SPINS_BEFORE_YIELD) return false;
    sched_yield();
    return true;
}

static void take_items(thread_pool *pool, int thread) {
    for (int i = 0; i < pool->count; i++) {
        worker *owner = &pool->workers[(thread + i) % pool->count];
        while (atomic_load_explicit(&owner->next, memory_order_relaxed) < owner->end) {
            int item = atomic_fetch_add_explicit(&owner->next, 1, memory_order_relaxed);
            if (item < owner->end) pool->task(pool->job, item, thread);
        }
    }
}

static unsigned await_change(thread_pool *pool, unsigned seen) {
    double deadline = 0;
    for (unsigned spins = 0; pool->epoch == seen;) {
        if (!spin(&spins)) continue;
        if (deadline == 0) deadline = clock_seconds() + SECONDS_BEFORE_SLEEP;
        if (clock_seconds() < deadline) continue;
        pthread_mutex_lock(&pool->lock);
        pool->sleepers++;
        while (pool->epoch == seen) pthread_cond_wait(&pool->wake, &pool->lock);
        pool->sleepers--;
        pthread_mutex_unlock(&pool->lock);
    }
    return pool->epoch;
}

static void *work(void *argument) {
    worker *self = argument;
    thread_pool *pool = self->pool;
    for (unsigned seen = 0; !pool->closing;) {
        seen = await_change(pool, seen);
        if (seen % 2 == 0) continue;
        /* The caller waits only for workers that got in, so one that is asleep or preempted delays nobody. */
        pool->inside++;
        if (pool->epoch == seen) take_items(pool, (int)(self - pool->workers));
        pool->inside--;
    }
    return NULL;
}

static void wake_sleepers(thread_pool *pool) {
    if (!pool->sleepers) return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

void thread_pool_run(thread_pool *pool, thread_task *task, const void *job, int n_items) {
    if (n_items <= 1 || pool->count == 1) {
        for (int item = 0; item < n_items; item++) task(job, item, 0);
        return;
    }
    pool->task = task;
    pool->job = job;
    for (int i = 0; i < pool->count; i++) {
        worker *w = &pool->workers[i];
        atomic_store_explicit(&w->next, (int)((int64_t)n_items * i / pool->count), memory_order_relaxed);
        w->end = (int)((int64_t)n_items * (i + 1) / pool->count);
    }
    pool->epoch++;
    wake_sleepers(pool);
    take_items(pool, 0);
    pool->epoch++;
    for (unsigned spins = 0; pool->inside;) spin(&spins);
}

thread_pool *thread_pool_new(int count, weft_error *err) {
    if (count < 0 || count > MAX_THREADS) {
        error_set(err, WEFT_ERR_ARGUMENT, "the number of threads must be from 1 to %d", MAX_THREADS);
        return NULL;
    }
    if (count == 0) count = MIN(system_cores(), MAX_THREADS);
    size_t size = sizeof(thread_pool) + (size_t)count * sizeof(worker);
    thread_pool *pool = aligned_alloc(CACHE_LINE, size);
    if (!pool) return NULL_MEMORY(err);
    memset(pool, 0, size);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);

    for (pool->count = 1; pool->count < count; pool->count++) {
        worker *w = &pool->workers[pool->count];
        w->pool = pool;
        if (!thread_start(&w->handle, work, w)) break;
    }

    if (pool->count == count) return pool;
    thread_pool_free(pool);
    error_set(err, WEFT_ERR_MEMORY, "cannot start %d threads; ask for fewer", count);
    return NULL;
}

void thread_pool_free(thread_pool *pool) {
    if (!pool) return;
    pool->closing = true;
    pool->epoch += 2;
    wake_sleepers(pool);
    for (int i = 1; i < pool->count; i++) pthread_join(pool->workers[i].handle, NULL);
    pthread_mutex_destroy(&pool->lock);
    pthread_cond_destroy(&pool->wake);
    free(pool);
}

int thread_pool_count(const thread_pool *pool) { return pool->count; }

bool thread_start(pthread_t *handle, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGBUS); /* blocked, a read of a mapped file that was cut would end the process */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES); /* macOS would give 512 KiB, and musl less */
    bool started = pthread_create(handle, &attributes, run, argument) == 0;
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

void condition_wait_for(pthread_cond_t *condition, pthread_mutex_t *lock, double seconds) {
    int64_t until = calendar_nanoseconds() + (int64_t)(seconds * 1e9);
    pthread_cond_timedwait(condition, lock,
                           &(struct timespec){.tv_sec = until / 1000000000, .tv_nsec = until % 1000000000});
}
