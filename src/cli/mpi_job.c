#include "cli/mpi_job.h"

#include <stdlib.h>

/* Open MPI sets the first, and MPICH the second. */
static bool has_company(void) {
    const char *size = getenv("OMPI_COMM_WORLD_SIZE") ? getenv("OMPI_COMM_WORLD_SIZE") : getenv("PMI_SIZE");
    return size && strtol(size, NULL, 10) > 1;
}

#ifndef WEFT_MPI

bool mpi_job_join(weft_error *err) {
    return !has_company() ||
           FAIL(err, WEFT_ERR_UNSUPPORTED, "this build has no MPI; install libopenmpi-dev and build weft again");
}

void mpi_job_leave(void) {}

#else

#include "cli/terminal.h"
#include "os/system.h"
#include "os/threads.h"
#include "runtime/instance.h"
#include "runtime/ranks.h"

#include <limits.h>
#include <mpi.h>
#include <stdatomic.h>

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it knows only MPI_Wait, and not MPI_Test. */

enum { MESSAGE_TAG, BEAT_TAG, MOST_UNDER_WAY = 4, NAME_BYTES = 96 };
static const double BEAT_SECONDS = 1, GRACE_SECONDS = 2, USUAL_PATIENCE_SECONDS = 20;

typedef struct {
    MPI_Request request;
    bytes message;
} delivery;

static struct {
    int rank, size;
    char names[MAX_STAGES][NAME_BYTES];
    bytes under_way[MAX_STAGES]; /* deliveries, the oldest first */
    double patience;
    pthread_t watchdog;
    atomic_bool leaving, lost;
    _Atomic double last_used;
    weft_error loss; /* set before `lost` */
} job;

static const char *name_of(int rank) { return job.names[rank < 0 ? job.rank : rank]; }

/* MPI's own waiting would keep a core busy all day. This is quick while messages flow, and cheap once they stop. */
static bool pause_briefly(weft_error *err) {
    system_sleep(fmin(20e-6 + (clock_seconds() - job.last_used) / 500, 0.01));
    return !job.lost || FAIL(err, job.loss.code, "%s", job.loss.message);
}

/* Forgets the deliveries that are done, and waits until no more than `most` are left. */
static bool finish_deliveries(int rank, size_t most, weft_error *err) {
    bytes *list = &job.under_way[rank];
    while (list->length) {
        delivery *oldest = (delivery *)list->data;
        int done = 0;
        MPI_Test(&oldest->request, &done, MPI_STATUS_IGNORE);
        if (done) {
            bytes_free(&oldest->message);
            bytes_drop_front(list, sizeof *oldest);
        } else if (list->length / sizeof *oldest <= most) break;
        else if (!pause_briefly(err)) return false;
    }
    return true;
}

/* Rank 0 must not run far ahead. The others only answer its orders, and must never wait for it, which may be waiting
 * for them. */
static bool send_message(int rank, bytes *message, weft_error *err) {
    job.last_used = clock_seconds();
    bytes_append_text(message, ""); /* so that even an empty one has memory */
    bool ok = (!message->failed && message->length <= INT_MAX) || FAIL_MEMORY(err);
    ok = ok && (!job.lost || pause_briefly(err)) &&
         finish_deliveries(rank, job.rank ? SIZE_MAX : MOST_UNDER_WAY - 1, err);
    delivery *own = ok ? bytes_extend(&job.under_way[rank], sizeof *own) : NULL;
    if (!own) {
        bytes_free(message);
        return ok && FAIL_MEMORY(err);
    }
    own->message = *message;
    *message = (bytes){0};
    MPI_Isend(own->message.data, (int)own->message.length, MPI_BYTE, rank, MESSAGE_TAG, MPI_COMM_WORLD, &own->request);
    return true;
}

static bool receive_message(int rank, bytes *message, weft_error *err) {
    MPI_Status status;
    MPI_Request request;
    int done = 0, size;
    job.last_used = clock_seconds();
    while (MPI_Iprobe(rank, MESSAGE_TAG, MPI_COMM_WORLD, &done, &status) == MPI_SUCCESS && !done)
        if (!pause_briefly(err)) return false;
    MPI_Get_count(&status, MPI_BYTE, &size);
    bytes_truncate(message, 0);
    if (!bytes_extend(message, (size_t)size)) return FAIL_MEMORY(err);
    job.last_used = clock_seconds();
    MPI_Irecv(message->data, size, MPI_BYTE, rank, MESSAGE_TAG, MPI_COMM_WORLD, &request);
    while (MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && !done)
        if (!pause_briefly(err)) return false;
    return true;
}

/* ---- Noticing a rank that hangs. One that dies is noticed by mpirun. ---- */

static bool hears_beat(int rank) {
    int found = 0;
    MPI_Iprobe(rank, BEAT_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    if (found) MPI_Recv(NULL, 0, MPI_BYTE, rank, BEAT_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return found;
}

static void send_beat(int rank) {
    MPI_Request request;
    MPI_Isend(NULL, 0, MPI_BYTE, rank, BEAT_TAG, MPI_COMM_WORLD, &request);
    MPI_Request_free(&request);
}

/* Open requests get their errors in the time of grace. */
static void give_up_on(int rank) {
    error_set(&job.loss, WEFT_ERR_DEVICE, "%s has been silent for %g s", name_of(rank), job.patience);
    job.lost = true;
    print_line(stderr, "weft: ", job.loss.message);
    system_sleep(GRACE_SECONDS);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

/* Its calls also move large messages on while the other threads compute. */
static void *watch(void *unused) {
    int first = job.rank ? 0 : 1, end = job.rank ? 1 : job.size;
    double heard[MAX_STAGES], sent = 0;
    for (int rank = first; rank < end; rank++) heard[rank] = clock_seconds();
    while (!job.leaving) {
        double now = clock_seconds();
        bool beats = now - sent >= BEAT_SECONDS;
        if (beats) sent = now;
        for (int rank = first; rank < end; rank++) {
            if (beats) send_beat(rank);
            if (hears_beat(rank)) heard[rank] = now;
            if (now - heard[rank] > job.patience) give_up_on(rank);
        }
        system_sleep(now - job.last_used < 10 ? 0.005 : 0.05);
    }
    return unused;
}

/* ---- Beginning and ending ---- */

static bool start(weft_error *err) {
    int provided, length;
    char host[MPI_MAX_PROCESSOR_NAME], own[NAME_BYTES] = "";
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &job.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &length);
    if (provided < MPI_THREAD_MULTIPLE) return FAIL(err, WEFT_ERR_UNSUPPORTED, "this MPI has no support for threads");
    if (length > MAX_STAGES) return FAIL(err, WEFT_ERR_ARGUMENT, "use at most %d ranks", MAX_STAGES);
    MPI_Get_processor_name(host, &(int){0});
    snprintf(own, sizeof own, "rank %d (%.64s)", job.rank, host);
    MPI_Allgather(own, NAME_BYTES, MPI_CHAR, job.names, NAME_BYTES, MPI_CHAR, MPI_COMM_WORLD);
    const char *patience = getenv("WEFT_RANK_TIMEOUT");
    job.patience = patience ? fmax(strtod(patience, NULL), 2 * BEAT_SECONDS) : USUAL_PATIENCE_SECONDS;
    job.size = length;
    if (thread_start(&job.watchdog, watch, NULL)) return true;
    job.size = 0;
    return FAIL(err, WEFT_ERR_MEMORY, "cannot start a thread");
}

bool mpi_job_join(weft_error *err) {
    static courier own = {.send = send_message, .receive = receive_message, .name = name_of};
    if (!has_company()) return true;
    if (!start(err)) return false;
    own.n_ranks = job.size;
    if (!job.rank) {
        ranks_install(&own);
        return true;
    }
    if (ranks_serve(&own, err)) {
        mpi_job_leave();
        exit(0);
    }
    if (!job.lost) print_line(stderr, path_format("weft: %s: ", name_of(-1)).text, err->message);
    exit(1);
}

void mpi_job_leave(void) {
    if (!job.size) return;
    ranks_dismiss();
    for (int rank = 0; rank < job.size; rank++) {
        finish_deliveries(rank, 0, NULL);
        bytes_free(&job.under_way[rank]);
    }
    job.leaving = true;
    pthread_join(job.watchdog, NULL);
    MPI_Finalize();
}

/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

#endif
