#include "format/speculator.h"

#include <string.h>

bool is_dflash_config(const json *config) {
    const char *architecture = json_string(json_at(json_get(config, "architectures"), 0), "");
    return json_get(config, "dflash_config") || json_get(config, "markov_rank") ||
           json_get(config, "aux_hidden_state_layer_ids") || strstr(architecture, "DFlash") ||
           strstr(architecture, "DSpark");
}

bool is_weaver_config(const json *config) { return json_get(config, "d_rank"); }

checkpoint *speculator_open(const char *name, speculator_part part, weft_error *err) {
    checkpoint *c = checkpoint_open(name, err);
    if (!c || is_weaver_config(c->config) == (part == PART_WEAVER)) return c;
    checkpoint_close(c);
    error_set(err, WEFT_ERR_ARGUMENT, "%s is %s Weaver; name a DFlash drafter, a comma, and then its Weaver", name,
              part == PART_WEAVER ? "not a" : "a");
    return NULL;
}

bool speculator_has_weaver(const checkpoint *drafter) {
    return json_is(json_get(drafter->config, "with_weaver"), JSON_TRUE);
}
