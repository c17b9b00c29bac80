/* What a pass of each size costs on this machine, learned from the passes themselves.
 * The unit is a pass of one row at the same depth, so a machine that slows down as a whole changes nothing. */
#pragma once

#include "draft/belief.h"
#include "model/model.h"

typedef struct {
    const model *model;
    belief errors, prior; /* of an estimate from bytes and arithmetic, as logarithms */
    bool timed;
} pass_costs;

void costs_init(pass_costs *c, const model *m);
double costs_of(const pass_costs *c, int n_rows, int depth);
/* 0 until a pass has been timed. */
double costs_unit_seconds(const pass_costs *c, int depth);
void costs_learn(pass_costs *c, int n_rows, int depth, double seconds);
