/* Whole files mapped read-only, and a watch on them.
 *
 * Another program may cut or overwrite a file while it is mapped. Reading past its new end would raise SIGBUS, so the
 * first mapping installs a handler that gives such a read zeros, and passes any other SIGBUS to the handler before it.
 * Whoever computes from a mapping must therefore call mapping_check before using the result. */
#pragma once

#include "base/error.h"

/* It is also a view of part of a file, or of plain memory, which has no `file` and owns nothing. */
typedef struct {
    const uint8_t *data;
    size_t size;
    struct mapped_file *file;
} mapping;

bool mapping_open(mapping *map, const char *name, weft_error *err);
/* Writable memory that keeps its contents through system_forget_mapped, as a file does. */
bool mapping_reserve(mapping *map, size_t size);
/* Releases what either of those two made. */
void mapping_close(mapping *map);

/* Fails, from then on, once the file has changed or a read of it has failed. Renaming, deleting or replacing the file
 * is no change, because the mapping keeps the old contents. It costs one system call, and any thread may call it. */
bool mapping_check(mapping map, const char *name, weft_error *err);

/* The whole of the mapped file in which this address lies, or all zeros. */
mapping mapping_around(const void *address);

/* The file_stamp of the file when it was mapped, or 0 for memory. */
uint64_t mapping_stamp(mapping map);

/* For a part of a mapped file that will be read whole, again and again. It gets them as it is read from its disk. Other
 * memory is left alone. */
void mapping_prefer_large_pages(const void *data, size_t size);
