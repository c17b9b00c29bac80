/* What the wide matmul's kernel (wide.cu) and the choosing of its shape (wide_shape.cu) share. */
#pragma once

#include "backend/cuda/matmul.cuh"

enum { FETCHERS = 4, HOPPER_TILES = 8, HOPPER_WARPS = 8, MOST_KEPT_TILES = 4 };

/* With more, the sums would not stay in registers. */
__host__ DEVICE constexpr int most_warps(int tiles) { return tiles == 2 ? 12 : 8; }

struct wide_shape {
    int tiles;          /* of one warp: 2, 4 or HOPPER_TILES */
    int panels, shares; /* a task has so many warps along its rows, and along its tokens */
    int pieces;         /* 1, or the number of segments if each is a task of its own */
    int n_stages;

    __host__ DEVICE int warps() const { return panels * shares; }
    __host__ DEVICE int tokens() const { return shares * tiles * TILE_TOKENS; }
};

/* A block's shared memory begins with this. A desk for each warp follows, and then the stages, each with a slab of
 * every panel and its records. */
struct __align__(128) wide_head {
    uint64_t filled[MOST_SLOTS], emptied[MOST_SLOTS];
    uint32_t full_bytes[2 * WARP];
};

struct wide_matmul {
    matmul_job job;
    wide_shape shape;
    /* Neighbouring tasks are the spans of tokens for the same rows, or the parts of one tile of an expert. */
    int n_tasks, n_inner, span_tokens;
    int desk_bytes, stages_at, stage_bytes;
    float *partials; /* [segment][token][row], if there are pieces */
};

/* The most at a time. A few multiprocessors are left for a LATER kernel. */
inline int wide_blocks(const gpu *g, const matmul_job *job) {
    return g->n_multiprocessors - (job->order == FIRST && g->overlaps) * g->n_multiprocessors / 32;
}

/* Sums the partials into the job's output. */
void add_pieces(gpu *g, const matmul_job *job, const float *partials, int n_pieces);

/* Fills all but the partials, and returns the bytes of shared memory for a block. */
int plan_wide_matmul(gpu *g, const matmul_job *job, wide_matmul *w);
