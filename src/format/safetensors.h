/* The safetensors format: a length, a JSON header, then the tensors' bytes. */
#pragma once

#include "format/checkpoint.h"

/* Adds the tensors of one file, which point into `file`. */
bool safetensors_parse(checkpoint *c, mapping file, weft_error *err);

/* Adds those of model.safetensors, or of every shard that model.safetensors.index.json names. */
bool safetensors_read_folder(checkpoint *c, weft_error *err);

/* Writes a file one tensor at a time. The header goes last into room kept for it. */
typedef struct {
    path name;
    int descriptor;
    size_t header_room;
    uint64_t written;
    bytes header, unwritten; /* the second is the tensors' last bytes */
} safetensors_writer;

/* `metadata` is a JSON object of strings. Call safetensors_close whatever the result. */
bool safetensors_create(safetensors_writer *w, const char *name, const char *metadata, size_t max_tensors,
                        weft_error *err);
/* The first tensor starts on a 4096-byte boundary, and the others follow without gaps. */
bool safetensors_append(safetensors_writer *w, const tensor *t, weft_error *err);
/* Writes the header and syncs the file. */
bool safetensors_finish(safetensors_writer *w, weft_error *err);
void safetensors_close(safetensors_writer *w);
