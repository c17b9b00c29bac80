/* Models on the Hugging Face hub, and the cache of them that weft shares with other tools (docs/downloads.md). */
#pragma once

#include "base/file.h"
#include "base/json.h"
#include "base/progress.h"

/* Whether `name` has the form "owner/name". Needs no library. */
bool hub_name_valid(const char *name);

/* ---- The cache. Nothing here uses the network. ---- */

/* Whether the cache holds every file that weft needs of this model; if so, sets the folder that has them. The last
 * part of that path is the commit. */
bool hub_find(const char *name, path *snapshot);

typedef struct {
    const char *name;
    uint64_t bytes; /* on disk, of every revision */
    bool complete;  /* as hub_find says; false after an interrupted download */
} hub_model;

/* The cached models that have safetensors weights or an unfinished download, by name. They live in `memory`. */
bool hub_list(arena *memory, hub_model **models, size_t *count, weft_error *err);

/* Deletes every cached file of the model. Fails with WEFT_ERR_NOT_FOUND if there is none. */
bool hub_remove(const char *name, weft_error *err);

/* ---- Downloads. One thread at a time may use a plan; any number of processes may fetch one model. ---- */

typedef struct hub_download hub_download;

/* Asks the hub which files the model's newest commit needs, and reads its config. Writes nothing to disk. */
bool hub_plan(const char *name, hub_download **plan, weft_error *err);

/* config.json, so that a model can be refused before its weights are fetched. It belongs to the plan. */
const json *hub_plan_config(const hub_download *plan);
const char *hub_plan_commit(const hub_download *plan);
uint64_t hub_plan_total_bytes(const hub_download *plan);
uint64_t hub_plan_missing_bytes(const hub_download *plan); /* not yet in the cache */
uint64_t hub_plan_weight_bytes(const hub_download *plan);

/* Checks the free space, then fetches and verifies what is missing, and sets `snapshot` as hub_find does. Reports one
 * step over the total bytes, and in a long download one notice of the time it expects. After a failure the next call
 * resumes. */
bool hub_fetch(hub_download *plan, progress p, path *snapshot, weft_error *err);

/* Accepts NULL. */
void hub_plan_free(hub_download *plan);
