/* Attention over pages, for token trees.
 *
 * A block takes eight queries of one cache head through spans of absolute positions. Scores come from the tensor cores,
 * for which a page keeps its keys in order. Values are added with plain arithmetic, by one warp for each 32 positions,
 * in position order: there a weight of zero changes no bit, so a guess gets what it would get as a committed token.
 * Spans merge in order, in the block or, if several blocks share the spans, in a kernel of their own. */
#include "backend/cuda/device.cuh"

#include <float.h>

enum {
    QUERIES = 8,
    WARPS = 8,
    THREADS = WARPS * WARP,
    SPAN = THREADS,
    KEY_TILE = 16,
    GUESS_SLOTS = SPAN + 2 * KEY_TILE
};
enum {
    NO_WEIGHT = SPAN + GUESS_SLOTS /* an entry of zeros */,
    NEAR_PAGES = 16 /* hold a span and all guesses */,
    PER_LANE = MAX_HEAD_DIM / WARP,
    STORED_FLOATS = 16 << 20
};

DEVICE __half *keys_in(const kv_layer &cache, int page, int head) {
    return (__half *)((char *)cache.first_page + page * cache.page_stride) + head * cache.head_dim * 2 * PAGE_TOKENS;
}

DEVICE __half *values_in(const kv_layer &cache, int page, int head) {
    return keys_in(cache, page, head) + cache.head_dim * PAGE_TOKENS;
}

/* Tiles of 16 slots by 16 dims, in which each lane finds its eight numbers together. */
DEVICE int key_place(int slot, int i, int dim) {
    return (slot / KEY_TILE * dim + i / 16 * 16) * KEY_TILE + (slot % 8 * 4 + i % 8 / 2) * 8 + i % 16 / 8 * 4 +
           slot % 16 / 8 * 2 + i % 2;
}

DEVICE __half to_half(float x) { return __float2half_rn(fmaxf(fminf(x, 65504), -65504)); }

/* For a warp, with `own` as its shared memory. Lanes get elements lane, lane + 32, ... */
DEVICE void norm_and_turn(float (&x)[PER_LANE], float *own, const op_attend &op, const float *from, buffer *norm,
                          int row) {
    int dim = op.cache.head_dim, n = op.n_pairs, lane = lane_number();
    float sum = 0, weights[PER_LANE], cosines[PER_LANE], sines[PER_LANE];
    EACH (k, PER_LANE) {
        int i = k * WARP + lane, pair = op.adjacent_pairs ? i / 2 : i < n ? i : i - n;
        x[k] = i < dim ? from[i] : 0;
        weights[k] = i < dim && norm ? floats_in(norm)[i] : 1;
        if (i < 2 * n)
            cosines[k] = row_in(op.angles, row, 2 * n)[pair], sines[k] = row_in(op.angles, row, 2 * n)[n + pair];
    }
    EACH (k, PER_LANE) sum = fmaf(x[k], x[k], sum);
    float factor = norm ? 1 / sqrtf(warp_sum(sum) / (float)dim + op.epsilon) : 1;
    EACH (k, PER_LANE) own[k * WARP + lane] = x[k] = x[k] * factor * weights[k];
    __syncwarp();
    EACH (k, PER_LANE) {
        int i = k * WARP + lane;
        bool first = op.adjacent_pairs ? i % 2 == 0 : i < n;
        if (i < 2 * n)
            x[k] = x[k] * cosines[k] + own[op.adjacent_pairs ? i ^ 1
                                           : first           ? i + n
                                                             : i - n] *
                                           (first ? -sines[k] : sines[k]);
    }
    __syncwarp();
}

static __global__ void store(ARGUMENT op_attend op) {
    __shared__ float own[MAX_HEAD_DIM];
    begin_kernel();
    int head = blockIdx.x, row = blockIdx.y, dim = op.cache.head_dim, index = row * op.cache.n_heads + head;
    batch_row r = ((const batch_row *)op.batch.rows)[row];
    int page = ((const int32_t *)
                    op.batch.pages)[((const batch_tree *)op.batch.trees)[r.tree].first_page + r.slot / PAGE_TOKENS];
    float x[PER_LANE];
    if (warp_number())
        EACH (k, PER_LANE) x[k] = row_in(op.v, index, dim)[min(k * WARP + lane_number(), dim - 1)];
    else norm_and_turn(x, own, op, row_in(op.k, index, dim), op.k_norm, row);
    EACH (k, PER_LANE) {
        int i = k * WARP + lane_number(), slot = r.slot % PAGE_TOKENS;
        if (i < dim)
            keys_in(op.cache, page, head)[warp_number() ? (PAGE_TOKENS + slot) * dim + i : key_place(slot, i, dim)] =
                to_half(x[k]);
    }
}

static __global__ void move_slots(ARGUMENT op_move_slots op) {
    begin_kernel();
    const int32_t *moves = (const int32_t *)op.moves;
    int dim = op.cache.head_dim, i = threadIdx.x % dim;
    auto at = [&](int slot) {
        return keys_in(op.cache, slot / PAGE_TOKENS, blockIdx.x) + (threadIdx.x < dim
                                                                        ? key_place(slot % PAGE_TOKENS, i, dim)
                                                                        : (PAGE_TOKENS + slot % PAGE_TOKENS) * dim + i);
    };
    for (int m = 0; m < moves[0]; m++) *at(moves[2 + 2 * m]) = *at(moves[1 + 2 * m]);
}

void cuda_move_slots(backend *b, const op_move_slots *op) {
    launch(b, move_slots, op->cache.n_heads, 2 * op->cache.head_dim, *op);
}

/* ---- Sharing out the work. Depths are known only on the card, so every block works this out. ---- */

struct attention {
    op_attend op;
    float *stored; /* [tile][span][query][head_dim + 2], if spans are shared */
    int n_blocks;
};

struct work_plan {
    int n_tiles, n_spans, parts;

    static DEVICE int tiles_in(const op_attend &op, const batch_tree &tree) {
        return CEIL_DIV(tree.n_rows * (op.n_query_heads / op.cache.n_heads), QUERIES) * op.cache.n_heads;
    }

    DEVICE work_plan(const attention &a) : n_tiles(0), n_spans(0) {
        for (int i = 0; i < a.op.batch.n_trees; i++) {
            const batch_tree &tree = ((const batch_tree *)a.op.batch.trees)[i];
            n_tiles += tiles_in(a.op, tree);
            n_spans = max(n_spans, CEIL_DIV(tree.n_committed + tree.n_guesses, SPAN));
        }
        bool fits = (size_t)n_tiles * n_spans * QUERIES * (a.op.cache.head_dim + 2) <= STORED_FLOATS;
        parts = fits ? max(1, min(n_spans, a.n_blocks / n_tiles)) : 1;
    }

    DEVICE float *stored(const attention &a, int tile, int span, int query) const {
        return a.stored + (size_t)((tile * n_spans + span) * QUERIES + query) * (a.op.cache.head_dim + 2);
    }
};

/* Queries are numbered row by row, then head by head. Those past the last repeat it. */
struct query_tile {
    batch_tree tree;
    int head, first, count, group, first_span, end_span;

    DEVICE query_tile(const op_attend &op, int number) : group(op.n_query_heads / op.cache.n_heads) {
        const batch_tree *t = (const batch_tree *)op.batch.trees;
        while (number >= work_plan::tiles_in(op, *t)) number -= work_plan::tiles_in(op, *t++);
        tree = *t;
        int per_head = work_plan::tiles_in(op, tree) / op.cache.n_heads;
        head = number / per_head, first = number % per_head * QUERIES;
        count = min(QUERIES, tree.n_rows * group - first);
        int query = lane_number() % QUERIES;
        first_span = __reduce_min_sync(ALL_LANES, first_seen(op, query) / SPAN);
        end_span = __reduce_max_sync(ALL_LANES, horizon(op, query).position / SPAN + 1);
    }
    DEVICE int row(int query) const { return tree.first_row + (first + min(query, count - 1)) / group; }
    DEVICE int index(const op_attend &op, int query) const {
        return row(query) * op.n_query_heads + head * group + (first + min(query, count - 1)) % group;
    }
    /* The last node that the query sees. */
    DEVICE batch_row horizon(const op_attend &op, int query) const {
        return ((const batch_row *)op.batch.rows)[op.see_ahead ? tree.first_row + tree.n_rows - 1 : row(query)];
    }
    DEVICE int first_seen(const op_attend &op, int query) const {
        return op.window ? max(0, ((const batch_row *)op.batch.rows)[row(query)].position + 1 - op.window) : 0;
    }
};

/* One element of a softmax in progress. */
struct softmax {
    float largest = -INFINITY, weight = 0, value = 0;

    DEVICE void merge(float span_largest, float span_weight, float span_value) {
        float both = fmaxf(fmaxf(largest, span_largest), -FLT_MAX),
              /* a span out of sight changes nothing */ old = __expf(largest - both),
              news = __expf(span_largest - both);
        largest = both, weight = fmaf(weight, old, span_weight * news), value = fmaf(value, old, span_value * news);
    }
    DEVICE float result(float gate) const { return __fdividef(value, weight * (1 + __expf(-gate))); }
};

DEVICE float gate_of(const op_attend &op, int index, int i) {
    return op.gated ? row_in(op.q, index, 2 * op.cache.head_dim)[op.cache.head_dim + i] : INFINITY;
}

/* ---- One span ---- */

struct attention_memory {
    __half queries[2][QUERIES][MAX_HEAD_DIM + 8]; /* each number's head and tail */
    float weights[NO_WEIGHT + 1][QUERIES]; /* scores at first: by position, then by slot from the first guess's tile */
    float sums[WARPS][2][MAX_HEAD_DIM];
    float largest[QUERIES], total[QUERIES];
    const __half *values[NEAR_PAGES];    /* by the page's number, wrapped around */
    int16_t parents[SPAN], places[SPAN]; /* of guesses: within the span if a query sees them there, else -1 */
    int16_t entries[WARPS][SPAN + WARP]; /* the rows of `weights` that each warp adds */
};

DEVICE void mma_halves(float (&d)[4], uint4 a, const __half *b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(*(const uint32_t *)b), "r"(*(const uint32_t *)(b + 8)));
}

/* WIDTH is the head's width over 32, rounded up to a power of two. */
template <int WIDTH> struct span_work {
    const op_attend &op;
    const query_tile &t;
    attention_memory &s;
    const int32_t *pages;
    int start;

    DEVICE int guess_base() const { return t.tree.n_committed / KEY_TILE * KEY_TILE; }
    DEVICE int guess_entry(int guess) const { return SPAN + t.tree.n_committed % KEY_TILE + guess; }

    DEVICE void score_tile(int slot, int entry) const {
        int dim = op.cache.head_dim, g = lane_number() / 4, k = lane_number() % 4 * 2;
        const uint4 *keys =
            (const uint4 *)(keys_in(op.cache, pages[slot / PAGE_TOKENS], t.head) + slot % PAGE_TOKENS * dim);
        uint4 a[2 * WIDTH];
        float heads[4] = {}, tails[4] = {};
        EACH (i, 2 * WIDTH) a[i] = 16 * i < dim ? keys[i * WARP + lane_number()] : uint4{};
        EACH (i, 2 * WIDTH)
            mma_halves(heads, a[i], &s.queries[0][g][16 * i + k]),
                mma_halves(tails, a[i], &s.queries[1][g][16 * i + k]);
        EACH (half, 2)
            *(float2 *)&s.weights[entry + 8 * half + g][k] = {heads[2 * half] + tails[2 * half],
                                                              heads[2 * half + 1] + tails[2 * half + 1]};
    }

    /* A warp for each query. Its guesses' scores go to their positions, and their weights come back to their slots. */
    DEVICE void weigh(batch_row last, int first_seen, int n_guesses) const {
        int query = warp_number(), lane = lane_number(), committed = t.tree.n_committed, path[SPAN / WARP];
        float x[SPAN / WARP], largest = -INFINITY, total = 0;
        EACH (i, SPAN / WARP) path[i] = -1;
        for (int guess = last.slot - committed, at = last.position - start; guess >= 0 && at >= 0;
             guess = s.parents[guess], at--)
            EACH (i, SPAN / WARP)
                if (at == i * WARP + lane) path[i] = guess;
        EACH (i, SPAN / WARP) {
            int at = i * WARP + lane;
            bool seen = start + at >= first_seen && start + at <= last.position;
            x[i] = seen ? s.weights[path[i] >= 0 ? guess_entry(path[i]) : at][query] : -INFINITY;
            largest = fmaxf(largest, x[i]);
        }
        largest = warp_largest(largest);
        for (int guess = lane; guess < n_guesses; guess += WARP) s.weights[guess_entry(guess)][query] = 0;
        __syncwarp();
        EACH (i, SPAN / WARP) {
            float weight = x[i] == -INFINITY ? 0 : __expf(x[i] - largest);
            total += s.weights[path[i] >= 0 ? guess_entry(path[i]) : i * WARP + lane][query] = weight;
            if (path[i] >= 0) s.places[path[i]] = (int16_t)(i * WARP + lane);
        }
        total = warp_sum(total);
        if (!lane) s.largest[query] = largest, s.total[query] = total;
    }

    /* Parents come before their children, so along any path slot order is position order. */
    DEVICE int list_entries(int end, int n_guesses) const {
        int16_t *entries = s.entries[warp_number()];
        int count = max(0, min(WARP, end - start - WARP * warp_number())), lane = lane_number();
        entries[lane] = (int16_t)threadIdx.x;
        __syncwarp();
        for (int guess = lane; guess - lane < n_guesses; guess += WARP) {
            bool here = guess < n_guesses && s.places[guess] >> 5 == warp_number();
            unsigned lanes = __ballot_sync(ALL_LANES, here);
            if (here) entries[count + __popc(lanes & ((1u << lane) - 1))] = (int16_t)guess_entry(guess);
            count += __popc(lanes);
        }
        __syncwarp();
        return count;
    }

    template <int COUNT> DEVICE void add_values(float (&sums)[QUERIES][WIDTH], int n_entries) const {
        constexpr int BATCH = WIDTH > 4 ? 16 : 8;
        struct __align__(2 * WIDTH) piece {
            uint32_t pairs[WIDTH / 2];
        };
        const int16_t *entries = s.entries[warp_number()];
        int dim = op.cache.head_dim, col = min(lane_number() * WIDTH, dim - WIDTH);
        for (int first = 0; first < n_entries; first += BATCH) {
            piece values[BATCH];
            EACH (i, BATCH) {
                unsigned entry = entries[min(first + i, n_entries - 1)],
                         slot = entry + (entry < SPAN ? start : guess_base() - SPAN);
                const __half *at = s.values[slot / PAGE_TOKENS % NEAR_PAGES] + slot % PAGE_TOKENS * dim + col;
                __builtin_assume(__isGlobal(at));
                values[i] = *(const piece *)at;
            }
            EACH (i, BATCH) {
                const float4 *row = (const float4 *)s.weights[first + i < n_entries ? entries[first + i] : NO_WEIGHT];
                float4 low = row[0], high = COUNT > 4 ? row[1] : low;
                float weights[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
                EACH (k, WIDTH) {
                    float value = __half2float(__ushort_as_half(values[i].pairs[k / 2] >> k % 2 * 16));
                    EACH (q, COUNT) sums[q][k] = fmaf(weights[q], value, sums[q][k]);
                }
            }
        }
    }

    /* A place for each element at which neither lanes that write nor lanes that read share a bank. */
    static DEVICE unsigned spread(unsigned i) { return i ^ i / WARP; }

    /* Thread i gets element i of each query's weighted values. */
    DEVICE void run(float (&out)[QUERIES], batch_row last, int first_seen) const {
        int committed = t.tree.n_committed, slots_end = t.horizon(op, QUERIES - 1).slot + 1;
        int end = min(min(committed, slots_end), start + SPAN),
            n_guesses = start + SPAN > committed ? max(0, slots_end - committed) : 0;
        int dim = op.cache.head_dim;
        int page = min(start, committed) / PAGE_TOKENS + threadIdx.x;
        if (threadIdx.x < NEAR_PAGES && page * PAGE_TOKENS < slots_end)
            s.values[page % NEAR_PAGES] = values_in(op.cache, pages[page], t.head);
        s.places[threadIdx.x] = -1;
        for (int slot = start + KEY_TILE * warp_number(); slot < end; slot += KEY_TILE * WARPS)
            score_tile(slot, slot - start);
        for (int slot = guess_base() + KEY_TILE * (WARPS - 1 - warp_number()); n_guesses && slot < slots_end;
             slot += KEY_TILE * WARPS)
            score_tile(slot, SPAN + slot - guess_base());
        __syncthreads();
        weigh(last, first_seen, n_guesses);
        __syncthreads();
        float sums[QUERIES][WIDTH] = {};
        int n_entries = list_entries(end, n_guesses);
        t.count > 4 ? add_values<QUERIES>(sums, n_entries) : add_values<4>(sums, n_entries);
        UNROLL for (int q = 0; q < QUERIES; q += 2) {
            if (q >= t.count) break;
            EACH (k, 2 * WIDTH)
                s.sums[warp_number()][k / WIDTH][spread(lane_number() * WIDTH + k % WIDTH)] =
                    sums[q + k / WIDTH][k % WIDTH];
            __syncthreads();
            EACH (k, 2) {
                out[q + k] = 0;
                if (threadIdx.x < dim)
                    EACH (w, WARPS) out[q + k] += s.sums[w][k][spread(threadIdx.x)];
            }
            __syncthreads();
        }
    }
};

static DEVICE void prefetch_span(const op_attend &op, const query_tile &t, int span) {
    int slot = span * SPAN + warp_number() / 2 * PAGE_TOKENS, size = op.cache.head_dim * PAGE_TOKENS;
    if (slot >= t.tree.n_committed + t.tree.n_guesses) return;
    int page = ((const int32_t *)op.batch.pages)[t.tree.first_page + slot / PAGE_TOKENS];
    prefetch(keys_in(op.cache, page, t.head) + warp_number() % 2 * size, 2 * size);
}

static DEVICE void load_tile(const op_attend &op, const query_tile &t, attention_memory &s) {
    int query = warp_number(), dim = op.cache.head_dim;
    float x[PER_LANE], scale = 1 / sqrtf((float)dim);
    if (threadIdx.x < QUERIES) s.weights[NO_WEIGHT][threadIdx.x] = 0;
    if (threadIdx.x < t.tree.n_guesses)
        s.parents[threadIdx.x] = (int16_t)((const int32_t *)op.batch.parents)[t.tree.first_guess + threadIdx.x];
    norm_and_turn(x, s.sums[query][0], op, row_in(op.q, t.index(op, query), op.gated ? 2 * dim : dim), op.q_norm,
                  t.row(query));
    EACH (k, PER_LANE) {
        float value = x[k] * scale;
        __half head = s.queries[0][query][k * WARP + lane_number()] = to_half(value);
        s.queries[1][query][k * WARP + lane_number()] = to_half(value - __half2float(head));
    }
    __syncthreads();
}

template <int WIDTH> static __global__ void __launch_bounds__(THREADS, WIDTH > 4 ? 1 : 2) attend(ARGUMENT attention a) {
    __shared__ __align__(16) attention_memory s;
    begin_kernel();
    const op_attend &op = a.op;
    work_plan plan(a);
    int dim = op.cache.head_dim;
    for (int item = blockIdx.x; item < plan.n_tiles * plan.parts; item += gridDim.x) {
        int tile = item / plan.parts, part = item % plan.parts;
        query_tile t(op, tile);
        int n = t.end_span - t.first_span, begin = t.first_span + n * part / plan.parts,
            end = t.first_span + n * (part + 1) / plan.parts;
        if (!t.first) prefetch_span(op, t, begin);
        batch_row last = t.horizon(op, warp_number());
        int first_seen = t.first_seen(op, warp_number());
        load_tile(op, t, s);
        softmax totals[QUERIES];
        for (int span = begin; span < end; span++) {
            if (!t.first && span + 1 < end) prefetch_span(op, t, span + 1);
            float values[QUERIES];
            span_work<WIDTH>{op, t, s, (const int32_t *)op.batch.pages + t.tree.first_page, span * SPAN}.run(
                values, last, first_seen);
            EACH (q, QUERIES) {
                if (q >= t.count || threadIdx.x >= dim) break;
                float *stored = plan.stored(a, tile, span, q);
                if (plan.parts == 1) totals[q].merge(s.largest[q], s.total[q], values[q]);
                else stored[threadIdx.x] = values[q];
                if (plan.parts > 1 && !threadIdx.x) stored[dim] = s.largest[q], stored[dim + 1] = s.total[q];
            }
        }
        if (plan.parts == 1 && threadIdx.x < dim) {
            int indices[QUERIES];
            float gates[QUERIES];
            EACH (q, QUERIES) gates[q] = gate_of(op, indices[q] = t.index(op, q), threadIdx.x);
            EACH (q, QUERIES)
                if (q < t.count) row_in(op.out, indices[q], dim)[threadIdx.x] = totals[q].result(gates[q]);
        }
        __syncthreads();
    }
}

static __global__ void __launch_bounds__(THREADS) merge_spans(ARGUMENT attention a) {
    enum { BATCH = 32 };
    begin_kernel();
    work_plan plan(a);
    int dim = a.op.cache.head_dim, i = min((int)threadIdx.x, dim - 1);
    for (int item = blockIdx.x; plan.parts > 1 && item < plan.n_tiles * QUERIES; item += gridDim.x) {
        int tile = item / QUERIES, query = item % QUERIES;
        query_tile t(a.op, tile);
        if (query >= t.count) continue;
        softmax total;
        for (int first = t.first_span; first < t.end_span; first += BATCH) {
            float2 extras[BATCH];
            float values[BATCH];
            EACH (k, BATCH) {
                const float *stored = plan.stored(a, tile, min(first + k, t.end_span - 1), query);
                values[k] = stored[i], extras[k] = *(const float2 *)(stored + dim);
            }
            EACH (k, BATCH)
                if (first + k < t.end_span) total.merge(extras[k].x, extras[k].y, values[k]);
        }
        if (threadIdx.x < dim)
            row_in(a.op.out, t.index(a.op, query), dim)[i] = total.result(gate_of(a.op, t.index(a.op, query), i));
    }
}

void cuda_attend(backend *b, const op_attend *op) {
    gpu *g = (gpu *)b;
    launch(b, store, dim3(op->cache.n_heads, op->batch.n_rows), 2 * WARP, *op);
    if (!op->q) return;
    int dim = op->cache.head_dim;
    attention a = {*op, (float *)gpu_scratch(g, STORED_FLOATS * sizeof(float)),
                   (dim > 128 ? 1 : 2) * g->n_multiprocessors};
    launch(b, dim > 128 ? attend<8> : dim > 64 ? attend<4> : attend<2>, a.n_blocks, THREADS, a);
    launch(b, merge_spans, MIN(a.n_blocks, op->batch.n_rows * op->n_query_heads * 2), THREADS, a);
}
