#include "model/family.h"
#include "store/hub.h"
#include "store/store.h"

#include <string.h>

bool download_model(const char *name, const convert_options *options, path *snapshot, weft_error *err) {
    hub_download *plan = NULL;
    const family *known;
    model_shape shape;
    bool ok = hub_plan(name, &plan, err) &&
              family_read(&(checkpoint){.name = name, .config = hub_plan_config(plan)}, &known, &shape, err);
    if (ok) {
        double seconds = convert_expected_seconds(hub_plan_weight_bytes(plan) / 2, options);
        path then = path_format(", then converting it to %s in about %s", options->quant, human_seconds(seconds).text);
        ok = progress_notice(options->progress, err, "downloading %s (%s)%s; this happens once", name,
                             human_bytes(hub_plan_missing_bytes(plan)).text,
                             !strcmp(options->quant, "none") ? "" : then.text) &&
             hub_fetch(plan, options->progress, snapshot, err);
    }
    hub_plan_free(plan);
    return ok;
}
