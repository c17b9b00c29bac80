#include "model/family.h"

#include <string.h>

static const family *const families[] = {&llama_family, &qwen3_family};

static bool find_family(const json *config, const family **found, weft_error *err) {
    const char *type = json_string(json_get(config, "model_type"), NULL);
    if (!type) return FAIL(err, WEFT_ERR_FORMAT, "the config names no model_type");
    bytes known = {0};
    *found = NULL;
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        bytes_printf(&known, "%s%s", i ? ", " : "", families[i]->name);
        for (const char *const *name = families[i]->model_types; *name; name++)
            if (!strcmp(type, *name)) *found = families[i];
    }
    if (!*found)
        error_set(err, WEFT_ERR_UNSUPPORTED, "the architecture '%s' is not supported; weft runs %s", type,
                  bytes_text(&known));
    bytes_free(&known);
    return *found;
}

bool family_read(const json *config, const char *name, const family **found, model_shape *shape, weft_error *err) {
    if (!find_family(config, found, err)) return FAIL_IN(err, "%s", name);
    const json *quantization = json_get(config, "quantization_config");
    if (json_present(quantization))
        return FAIL(err, WEFT_ERR_UNSUPPORTED, "%s is quantised with %s, which weft cannot read; use the 16-bit model",
                    name, json_string(json_get(quantization, "quant_method"), "another tool"));
    config_reader reader = {.object = config, .err = err};
    *shape = (model_shape){0};
    (*found)->read_shape(&reader, shape);
    return !reader.failed || FAIL_IN(err, "%s: in the config", name);
}
