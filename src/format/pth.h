/* What torch.save writes for {"config": {...}, "state_dict": {...}}: a zip of one pickle and the tensors' storages. */
#pragma once

#include "format/checkpoint.h"

/* By the name alone. */
bool is_pth_name(const char *name);

/* Sets the config, of which only numbers are kept, and adds the tensors, which point into `file`. */
bool pth_parse(checkpoint *c, mapping file, weft_error *err);
