/* Where the disk tier keeps its records: runs of bytes under keys. Any thread may call these. */
#pragma once

#include "base/common.h"

typedef struct {
    uint64_t low, high;
} record_key;

typedef enum { TARGET_RECORDS, DRAFTER_RECORDS, N_RECORD_OWNERS } record_owner;

typedef struct record_store record_store;
struct record_store {
    record_key roots[N_RECORD_OWNERS]; /* stand for all that the bits of a model's state depend on, but the tokens */
    record_key (*derive)(record_key parent, const void *data, size_t size);
    bool (*has)(record_store *self, record_key key);
    /* False unless the record is there, sound, and of this size. */
    bool (*get)(record_store *self, record_key key, void *data, size_t size);
    /* `used` is in nanoseconds since 1970. Only records that were used earlier make room for this one. */
    bool (*put)(record_store *self, record_key key, const void *data, size_t size, int64_t used);
    void (*renew)(record_store *self, record_key key, int64_t used);
};
