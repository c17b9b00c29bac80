/* The speculator/ folder of Uzu's models, as lalamo exports it: a DFlash drafter, and perhaps its Weaver. */
#pragma once

#include "format/speculator.h"

#define UZU_FOLDER "speculator"

/* Whether a model folder is Uzu's and has a speculator, which is then all that weft can use of it. */
bool uzu_has_speculator(const char *folder);
/* Of such a model's own config, which may be NULL. */
static inline bool is_uzu_model_config(const json *config) { return !json_get(config, "architectures"); }
/* Of the speculator's. */
static inline bool is_uzu_config(const json *config) { return json_get(config, "speculator_config"); }

/* Turns the opened folder into one of its parts, as speculator_open describes it. */
bool uzu_translate(checkpoint *c, speculator_part part, weft_error *err);

/* Its first step: keeps only the tensors under `prefix`, as plain NAME.weight and NAME.bias without it. */
bool uzu_read_weights(checkpoint *c, const char *prefix, weft_error *err);
