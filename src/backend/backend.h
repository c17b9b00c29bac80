/* What a backend implements: memory, and the running of a list of operations. Models use one through device.h.
 * One thread at a time may use a backend. */
#pragma once

#include "backend/ops.h"
#include "base/error.h"

typedef struct backend backend;

/* How the work is cut up. No value changes a bit of any result. */
typedef struct {
    int prefill_rows; /* enough to hide reading the weights, few enough to keep others' replies flowing */
    int matrix_rows;  /* the fewest for which Vulkan and Metal use matrix instructions; 0 for never */
    int tile_tokens;  /* the most that one sweep of the CPU's integer matmul takes */
    int prefetch_kib; /* how far ahead the CPU fetches its weights */
} tuning;

struct backend {
    char name[64];
    char driver[64]; /* the version of one that compiles the kernels, and so decides their bits; else empty */
    int threads;
    tuning tuning;
    int max_rows;            /* the most rows of a pass that pay; from MAX_TREE_ROWS to MAX_PASS_ROWS */
    float free_rows;         /* roughly, the rows that a matmul can take in the time of reading its weights */
    bool slow_reads;         /* a read is a round trip, so a pass should need only one */
    bool separate_memory;    /* its buffers are VRAM, apart from the CPU's memory */
    bool lazy_memory;        /* a buffer costs memory only where it has been used */
    uint64_t granule;        /* if set, it hands out memory in steps of this size, so small buffers should share one */
    uint64_t largest_buffer; /* if set, no allocation can be larger */
    bool emulated;           /* a CPU plays the GPU */
    bool has_expert_cache;   /* it can run op_experts with a `cache` */

    /* Every buffer must have been released. */
    void (*destroy)(backend *b);
    /* Whether it can run this operation on weights of this type. For an operation without weights, `type` is F32. */
    bool (*supports)(const backend *b, op_kind op, weight_type type);

    /* The memory is zeroed. Returns NULL when there is none. */
    buffer *(*allocate)(backend *b, uint64_t size);
    /* Waits for any work that uses the buffer. `size` is what it was allocated with. */
    void (*release)(backend *b, buffer *memory, uint64_t size);
    uint64_t (*available_memory)(backend *b);

    /* The memory that `upload` needs for this matrix, or 0 if the backend will read the weights where they lie. A pass
     * reads all of a `dense` matrix, which is then worth a copy in a better order. */
    uint64_t (*upload_bytes)(const backend *b, const matrix *m, bool dense);
    /* Makes `data` the matrix's weights: sets m->data, and may change m->by_rows. `to` has upload_bytes(); if it is
     * NULL, `data` must outlive the matrix. FP4 that lies by rows comes with its block_scales in the host's memory. If
     * m->data then differs from both, the caller releases it, with a size of 0. */
    void (*upload)(backend *b, matrix *m, const void *data, buffer *to);

    /* These take effect in the order of the calls, and need not have done so on return. Their arguments may then
     * change. A failure sticks, and every `read` from then on reports it. */
    void (*write)(backend *b, buffer *to, const void *data, uint64_t size);
    void (*submit)(backend *b, const operation *ops, size_t count);

    /* Waits for all work, and copies from the buffer. With a size of 0 it only waits. */
    bool (*read)(backend *b, void *data, buffer *from, uint64_t size, weft_error *err);

    /* Reads the buffer once as fast as the device can, for the roofline. Returns the seconds taken. */
    double (*time_reading)(backend *b, buffer *from, uint64_t size);
};

/* For messages. */
static inline const char *memory_name(const backend *b) { return b->separate_memory ? "VRAM" : "memory"; }

/* For `supports`, in a backend that has every operation for every type. */
bool supports_everything(const backend *b, op_kind op, weight_type type);

/* Says why `allocate` failed. Returns false. */
bool backend_fail_memory(backend *b, weft_error *err);

/* ---- The registry: every backend by its name ---- */

typedef struct {
    const char *name;
    backend *(*open)(int index, int threads, weft_error *err);
    /* Its kernels are compiled by a driver that weft may never have met, so `auto` wants a self-check first. */
    bool needs_check;
    /* Whether this build and machine could have such a device. It runs none of a driver's code. */
    bool (*may_exist)(void);
} backend_entry;

/* In the order in which `auto` tries them. The list ends with the CPU. */
extern const backend_entry backend_entries[];
static inline bool is_cpu_entry(const backend_entry *entry) { return !entry->may_exist; }

/* A device's name is its backend's, and may go on with a colon and an index. NULL if it is no such name. */
const backend_entry *backend_named(const char *name, int *index, weft_error *err);

/* 0 threads means one for each usable core. Fails with WEFT_ERR_NOT_FOUND if this machine or this build has no such
 * device. The caller destroys the result. */
backend *backend_open(const char *name, int threads, weft_error *err);
