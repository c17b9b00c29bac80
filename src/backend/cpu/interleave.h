/* The one kernel of the CPU that other backends use, as they upload a GGUF. */
#pragma once

#include "quant/weights.h"

/* As kernels.interleave, with the best instruction set. */
void interleave_panel(uint8_t *panel, weight_type type, const uint8_t *plain, size_t row_bytes, int rows, int cols);
