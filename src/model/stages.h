/* A model whose layers lie on several devices. Each stage is a model and an executor of its own, with a run of layers.
 * The first also has the embedding and the head, and its executor stands for all: it holds the sequences, and every
 * page of its KV cache has a part on each device. */
#pragma once

#include "model/executor.h"

/* Appends a stage whose executor is of the same size. It must outlive the first. */
bool executor_add_stage(model *first_model, executor *first, executor *stage, weft_error *err);

/* The parts of executor_start and executor_finish. The first finds the memory that the pass needs. The second takes
 * the residual through all stages, and waits for none that can pass it on by itself. The third brings back what the
 * pass needs of it, which may be nothing. */
bool stages_prepare(executor *x, const pass *p, weft_error *err);
bool stages_start(executor *x, const batch *b, const pass *p, weft_error *err);
bool stages_finish(executor *x, int n_rows, const pass *p, weft_error *err);
