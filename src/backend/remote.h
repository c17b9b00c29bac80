/* A backend in another process, perhaps on another machine. Both must be the same build: operations travel as they lie
 * in memory, with the far side's addresses in them, and nothing is checked. Weights do not travel, since each side has
 * the same files. Rank 0 uses the backends, and each other rank serves one. */
#pragma once

#include "backend/device.h"
#include "os/mapping.h"

/* Carries whole messages between ranks, in order. One thread at a time may use it. */
typedef struct courier {
    int n_ranks;
    /* Takes over the message, and need not wait for it to arrive. */
    bool (*send)(int rank, bytes *message, weft_error *err);
    /* Replaces `message`. */
    bool (*receive)(int rank, bytes *message, weft_error *err);
    /* For messages, such as "rank 1 (host)". -1 means this one. */
    const char *(*name)(int rank);
} courier;

typedef struct {
    const mapping *list;
    size_t count;
} shared_files;

/* `far` is a copy of the backend that `rank` is serving. The files must outlive the result. */
backend *remote_open(const courier *c, int rank, const backend *far, shared_files files, weft_error *err);
/* Returns once rank 0 has destroyed its side, or cannot be reached. */
bool remote_serve(const courier *c, backend *b, shared_files files, weft_error *err);

/* ---- Between devices, of which any may be remote ---- */

/* Work for a remote device waits until something is read from it, or until this call. */
void device_dispatch(device *d);

/* Copies between two devices. If both are remote it goes straight from one to the other, and nobody here waits. */
bool device_carry(device *to_device, buffer *to, device *from_device, buffer *from, uint64_t size, weft_error *err);

/* A copy in two steps, between which the device works on its own. The first asks for the buffer as the work so far
 * will leave it. The second takes the oldest such read, which has this size, and waits for no later work. */
void device_read_later(device *d, buffer *from, uint64_t size);
bool device_deliver(device *to_device, buffer *to, device *from_device, uint64_t size, weft_error *err);
/* Must come before any work that changes a buffer which is yet to be delivered. */
bool device_secure_reads(device *d, weft_error *err);
