/* The matmul for more than a tile of tokens, which is bound by arithmetic and by the second-level cache.
 *
 * A block stays on its multiprocessor and takes one task after another. Weights and inputs come through shared memory a
 * slab at a time, and four warps do nothing but fetch them. Each of the others multiplies one panel by a few tiles.
 * With an up, the first half of a task's panels are the gate's and the second half are up's. */
#include "backend/cuda/wide.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "backend/cuda/hopper.cuh"
#endif

template <int TILES, typename F>
static DEVICE void add_records(tile_sums (&sums)[TILES], const weight_group<F> &w, unsigned records, unsigned, int) {
    unsigned facts = records + FACTS_AT + lane_number() % 4 * 2 * sizeof(group_facts);
    EACH (j, TILES) {
        tile_inputs in;
        *(uint4 *)in.codes = load_matrices<false>(records + j * RECORD_BYTES + 16 * lane_number());
        EACH (i, 2) in.facts[i] = load_facts<F>(facts + j * RECORD_BYTES + i * sizeof(group_facts));
        add_tile(sums[j], w, in);
    }
}

/* A task's records begin at a whole tile, which for a band is `lead` tokens before its first. */
struct wide_task : matmul_task {
    int first_row, lead, first_segment, end_segment;

    DEVICE wide_task(const wide_matmul &w, unsigned number) : first_segment(0) {
        const matmul_job &job = w.job;
        unsigned inner = number % w.n_inner, outer = number / w.n_inner;
        if (w.partials) {
            first_segment = outer % w.shape.pieces;
            outer /= w.shape.pieces;
        }
        *(matmul_task *)this = job.experts.table ? expert_task(job, sorted_tile(job.experts.sorted, outer), inner)
                                                 : dense_task(job, outer, inner, w.span_tokens);
        end_segment = w.partials ? first_segment + 1 : segmentation(weights->cols, false).count();
        first_row = part * (w.shape.panels >> job.paired) * PANEL_ROWS;
        move_to_band(job, this, first_row);
        lead = first_token % TILE_TOKENS;
    }

    DEVICE bool is_up(const wide_matmul &w, int panel) const { return w.job.paired && 2 * panel >= w.shape.panels; }
    DEVICE int row_of(const wide_matmul &w, int panel) const {
        return first_row + (panel - is_up(w, panel) * w.shape.panels / 2) * PANEL_ROWS;
    }
};

/* Calls run(task, its number) for each of the block's. An expert that is narrower than the widest has fewer. */
template <typename Run> static DEVICE void for_each_task(const wide_matmul &w, Run run) {
    int n_tasks = w.job.experts.table ? __ldcg(w.job.experts.sorted.n_tiles) * w.n_inner : w.n_tasks;
#pragma unroll 1
    for (int number = blockIdx.x; number < n_tasks; number += gridDim.x) {
        wide_task t(w, number);
        if (t.first_row < t.weights->rows) run(t, number);
    }
}

struct stage_ring {
    const wide_matmul &w;
    unsigned memory = shared_address(&shared_block<uint8_t>());
    turn at;

    DEVICE unsigned filled() const { return memory + offsetof(wide_head, filled) + 8 * at.slot; }
    DEVICE unsigned emptied() const { return memory + offsetof(wide_head, emptied) + 8 * at.slot; }
    DEVICE unsigned panel(int number) const {
        return memory + w.stages_at + at.slot * w.stage_bytes + number * w.job.needs.slab_bytes;
    }
    DEVICE unsigned records(int group) const {
        return panel(w.shape.panels) + group * w.shape.tokens() / TILE_TOKENS * RECORD_BYTES;
    }
    DEVICE void advance() { at.advance(w.shape.n_stages); }
};

/* The last fetcher has the inputs. The others have the weights, and so need not wait for the kernel before. */
static DEVICE void fetch_tasks(const wide_matmul &w, int fetcher) {
    enum { WEIGHT_FETCHERS = FETCHERS - 1 };
    stage_ring stages = {w};
    uint64_t policy = w.job.experts.table || w.n_inner > 1 ? usual_policy() : read_once_policy();
    if (fetcher == WEIGHT_FETCHERS) await_matmul(w.job);
    for_each_task(w, [&](const wide_task &t, int) INLINED {
        segmentation segments(t.weights->cols, false);
        int bytes[] = {group_bytes(t.weights->type), w.job.paired ? group_bytes(t.up->type) : 0};
#pragma unroll 1
        for (int first = segments.start(t.first_segment), end = segments.start(t.end_segment); first < end;
             first += SLAB_GROUPS) {
            int n_groups = min(end - first, SLAB_GROUPS), size = 0;
            await_phase(stages.emptied(), stages.at.parity ^ 1);
            if (fetcher == WEIGHT_FETCHERS) {
                int each = CEIL_DIV(t.lead + t.n_tokens, TILE_TOKENS) * RECORD_BYTES;
#pragma unroll 1
                for (int group = 0; group < n_groups; group++, size += each)
                    send(stages.records(group), quantized_inputs(w.job.in).at(t.first_token - t.lead, first + group),
                         each, stages.filled(), usual_policy());
            } else {
#pragma unroll 1
                for (int panel = fetcher; panel < w.shape.panels; panel += WEIGHT_FETCHERS) {
                    bool up = t.is_up(w, panel);
                    int row = t.row_of(w, panel), each = up ? bytes[1] : bytes[0];
                    if (row >= t.weights->rows) continue;
                    send(stages.panel(panel), panel_at(up ? *t.up : *t.weights, each, row / PANEL_ROWS, first),
                         n_groups * each, stages.filled(), policy);
                    size += n_groups * each;
                }
            }
            announce(stages.filled(), size);
            stages.advance();
        }
    });
}

/* A warp past the last row or token multiplies what happens to lie there, and stores nothing. */
template <int TILES> struct wide_warp {
    static constexpr int KEPT_TILES = MIN(TILES, MOST_KEPT_TILES);
    typedef float4 tile_quads[2]; /* for the lane's two tokens */

    const wide_matmul &w;
    int warp, panel = warp % w.shape.panels, share = warp / w.shape.panels;
    stage_ring stages = {w};

    DEVICE uint8_t *desk(int of_warp) const {
        return &shared_block<uint8_t>() + sizeof(wide_head) + of_warp * w.desk_bytes;
    }
    static DEVICE float4 quad_of(const tile_sums &s, int i) { return {s[0][i], s[1][i], s[2][i], s[3][i]}; }

    template <typename F> DEVICE void add_segment(tile_sums (&sums)[TILES], int n_groups, int n_tiles) {
        constexpr int UNROLLED = TILES == HOPPER_TILES || F::SPAN == 16 ? 1 : SLAB_GROUPS * 2 / TILES;
#pragma unroll 1
        for (; n_groups > 0; n_groups -= SLAB_GROUPS) {
            await_phase(stages.filled(), stages.at.parity);
            unsigned slab = from_now_on(stages.panel(panel)),
                     records = from_now_on(stages.records(0) + share * TILES * RECORD_BYTES);
            unsigned group_step = stages.records(1) - stages.records(0);
            add_slab<F, UNROLLED>(sums, slab, shared_address(desk(warp)), n_groups,
                                  records + FACTS_AT + lane_number() / 4 * sizeof(group_facts), group_step,
                                  [&](const weight_group<F> &weights, int group) INLINED {
                                      add_records(sums, weights, records + group * group_step,
                                                  stages.memory + offsetof(wide_head, full_bytes), n_tiles);
                                  });
            arrive(stages.emptied());
            stages.advance();
        }
    }

    /* The totals that registers have no room for lie on the desk, after the table. */
    DEVICE void run(const wide_task &t, int number) {
        weight_type type = t.is_up(w, panel) ? t.up->type : t.weights->type;
        segmentation segments(t.weights->cols, false);
        int n_tiles = CEIL_DIV(t.lead + t.n_tokens, TILE_TOKENS);
        float4 *spilled = (float4 *)(desk(warp) + w.job.needs.table_bytes) + lane_number();
        tile_quads totals[TILES] = {};
        EACH (i, 2 * (TILES - KEPT_TILES)) spilled[i * WARP] = {};
        with_format(type, [&](auto f) INLINED {
#pragma unroll 1
            for (int segment = t.first_segment, end = t.end_segment; segment < end; segment++) {
                tile_sums sums[TILES] = {};
                add_segment<decltype(f)>(sums, segments.start(segment + 1) - segments.start(segment), n_tiles);
                float4 earlier[2 * TILES]; /* all are read before any is written */
                EACH (i, 2 * TILES)
                    earlier[i] = i < 2 * KEPT_TILES ? totals[i / 2][i % 2] : spilled[(i - 2 * KEPT_TILES) * WARP];
                EACH (i, 2 * TILES)
                    (i < 2 * KEPT_TILES ? totals[i / 2][i % 2] : spilled[(i - 2 * KEPT_TILES) * WARP]) =
                        earlier[i] + quad_of(sums[i / 2], i % 2);
            }
        });
        EACH (i, 2 * (TILES - KEPT_TILES)) totals[KEPT_TILES + i / 2][i % 2] = spilled[i * WARP];
        finish(wide_task(w, from_now_on(number)), totals); /* making it again spares registers in the meantime */
    }

    /* The gate's warp and up's swap halves through their desks, so that each finishes one of the lane's two tokens. */
    DEVICE void join_with_up(tile_quads (&totals)[TILES], bool up) const {
        int other = warp + (up ? -w.shape.panels : w.shape.panels) / 2;
        auto meet = [&] { asm volatile("bar.sync %0, %1;" ::"r"(1 + min(warp, other)), "n"(2 * WARP) : "memory"); };
        glu_terms terms = glu_terms_of(w.job.activation);
        float limit = w.job.activation.limit;
        __syncwarp();
        EACH (j, TILES) ((float4 *)desk(warp))[j * WARP + lane_number()] = up ? totals[j][0] : totals[j][1];
        meet();
        EACH (j, TILES) {
            float4 theirs = ((const float4 *)desk(other))[j * WARP + lane_number()], g = up ? theirs : totals[j][0],
                   u = up ? totals[j][1] : theirs;
            totals[j][0] = {glu(limit, terms, g.x, u.x), glu(limit, terms, g.y, u.y), glu(limit, terms, g.z, u.z),
                            glu(limit, terms, g.w, u.w)};
        }
        meet();
    }

    DEVICE void finish(const wide_task &t, tile_quads (&totals)[TILES]) const {
        const matmul_job &job = w.job;
        bool up = t.is_up(w, panel);
        buffer *biases = up ? t.up->bias : t.weights->bias;
        int rows = t.weights->rows, row = t.row_of(w, panel) + lane_number() / 4 * 4;
        if (biases && !w.partials) {
            float4 bias = load_quad(floats_in(biases), row, rows);
            EACH (i, 2 * TILES) totals[i / 2][i % 2] = totals[i / 2][i % 2] + bias;
        }
        if (job.paired) join_with_up(totals, up);
        else if (job.gated)
            EACH (i, 8 * TILES) ((float *)totals)[i] = activate_alone(job.activation, ((float *)totals)[i]);
        int first = share * TILES * TILE_TOKENS + lane_number() % 4 * 2 + up - t.lead;
        float *out = w.partials ? w.partials + (size_t)t.first_segment * job.n_rows * rows : t.out;
        out += (ptrdiff_t)(t.first_token + first) * t.out_stride;
        auto store_all = [&](auto store) INLINED {
            EACH (i, 2 * TILES) {
                int token = i / 2 * TILE_TOKENS + i % 2;
                if ((unsigned)(first + token) < t.n_tokens && !(i % 2 && job.paired) && row < rows)
                    store(out + token * t.out_stride, totals[i / 2][i % 2]);
            }
        };
        /* The usual cases are apart, since code that runs once is fetched as slowly as it runs. */
        bool adds = job.add && !w.partials,
             whole = (rows | t.out_stride) % 4 == 0 && (uintptr_t)t.out % sizeof(float4) == 0;
        if (!whole) store_all([&](float *to, float4 x) { store_quad(to, row, rows, x, adds); });
        else if (adds) store_all([&](float *to, float4 x) { add_quad(to + row, x); });
        else store_all([&](float *to, float4 x) { *(float4 *)(to + row) = x; });
    }
};

template <int TILES> static DEVICE void run_block(const wide_matmul &w) {
    wide_head &head = shared_block<wide_head>();
    int warp = uniform_warp_number(), multipliers = w.shape.warps();
    if (w.job.experts.table && !w.job.experts.is_down) await_inputs();
    begin_matmul(w.job);
    if (!warp) {
        ((uint2 *)head.full_bytes)[lane_number()] = {~0u, ~0u};
        open_barriers(shared_address(head.filled), MOST_SLOTS, SENDERS * FETCHERS);
        open_barriers(shared_address(head.emptied), MOST_SLOTS, multipliers);
    }
    warm_argument(w);
    __syncthreads();
    if (warp >= multipliers) {
        if constexpr (TILES == HOPPER_TILES) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        fetch_tasks(w, warp - multipliers);
    } else {
        if constexpr (TILES == HOPPER_TILES) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        wide_warp<TILES> own = {w, warp};
        for_each_task(w, [&](const wide_task &t, int number) INLINED { own.run(t, number); });
    }
}

template <int TILES>
static __global__ void __launch_bounds__((most_warps(TILES) + FETCHERS) * WARP, 1) matmul_wide(ARGUMENT wide_matmul w) {
    run_block<TILES>(w);
}

/* Elsewhere it is empty, which is how the host knows. */
static __global__ void __launch_bounds__((HOPPER_WARPS + FETCHERS) * WARP, 1) matmul_hopper(ARGUMENT wide_matmul w) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    run_block<HOPPER_TILES>(w);
#endif
}

bool has_hopper_mma() {
    cudaFuncAttributes built;
    return cudaFuncGetAttributes(&built, matmul_hopper) == cudaSuccess && built.numRegs > 64;
}

void launch_wide(gpu *g, matmul_job *job) {
    wide_matmul w;
    int shared_bytes = plan_wide_matmul(g, job, &w);
    g->usual_shared_bytes = MIN(g->most_shared_bytes, 131 << 10);
    const wide_shape &s = w.shape;
    if (s.pieces > 1) w.partials = (float *)gpu_scratch(g, float_bytes(s.pieces * job->n_rows, job->matrices[0].rows));
    launch(&g->base,
           s.tiles == HOPPER_TILES ? matmul_hopper
           : s.tiles == 2          ? matmul_wide<2>
                                   : matmul_wide<4>,
           MIN(w.n_tasks, wide_blocks(g, job)), (s.warps() + FETCHERS) * WARP, w, shared_bytes);
    if (s.pieces > 1) add_pieces(g, job, w.partials, s.pieces);
}
