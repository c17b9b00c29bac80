/* A mixture of experts. A use is one row's choice of one expert, and uses are sorted by expert into tiles of tokens.
 * Grids are as large as any routing could need, and the blocks that find no tile leave at once. */
#include "backend/cuda/direct.cuh"
#include "backend/cuda/single.cuh"

enum {
    MAX_USES = MAX_PASS_ROWS * MAX_CHOICES,
    MAX_TILES = MAX_USES / TILE_TOKENS + MAX_EXPERTS + 1,
    ROUTE_THREADS = 1024,
    MOST_SINGLE_ROWS = 8 /* which seldom share an expert */
};

struct expert_tile {
    int expert, count, uses[TILE_TOKENS];
};

struct routing {
    int n_tiles;
    int experts[MAX_USES];
    float weights[MAX_USES];
    expert_tile tiles[MAX_TILES];
};

struct mixture {
    op_experts op;
    routing *routes;
    activations hidden; /* by use */
    float *results;     /* [use][in.cols] */
    int n_choices, singly /* each use is a tile */, down;
};

static DEVICE float root_score(float logit) { return sqrtf(logit > 20 ? logit : log1pf(expf(logit))); }

/* For a warp, whose lane i gets the ith best expert. */
template <int PER_LANE> static DEVICE int choose_experts(const op_experts &op, const float *logits) {
    uint32_t ranks[PER_LANE];
    int own = 0;
    EACH (k, PER_LANE) {
        int e = min(k * WARP + lane_number(), op.n_experts - 1);
        float score = op.choice_bias ? root_score(logits[e]) + floats_in(op.choice_bias)[e] : logits[e];
        ranks[k] = k * WARP + lane_number() < op.n_experts ? max(rank_of(score), 1u) : 0;
    }
    for (int choice = 0; choice < op.n_chosen; choice++) {
        uint32_t best = 0;
        int place = MAX_EXPERTS;
        EACH (k, PER_LANE) best = max(best, ranks[k]);
        best = __reduce_max_sync(ALL_LANES, best);
        EACH (k, PER_LANE) place = min(place, ranks[k] == best ? k * WARP + lane_number() : MAX_EXPERTS);
        place = __reduce_min_sync(ALL_LANES, place);
        EACH (k, PER_LANE)
            if (k * WARP + lane_number() == place) ranks[k] = 0;
        if (lane_number() == choice) own = place;
    }
    return own;
}

static DEVICE float weight_of(const op_experts &op, const float *logits, int own) {
    float logit = lane_number() < op.n_chosen ? logits[own] : -INFINITY;
    if (op.total_weight > 0) return root_score(logit) * (op.total_weight / (warp_sum(root_score(logit)) + 1e-20f));
    float largest = __shfl_sync(ALL_LANES, logit, 0), weight = expf(logit - largest),
          total = op.renormalize ? weight : 0;
    for (int e = lane_number(); !op.renormalize && e < op.n_experts; e += WARP) total += expf(logits[e] - largest);
    return weight / warp_sum(total);
}

static __device__ void route_row(const mixture &m, int row) {
    const op_experts &op = m.op;
    const float *logits = row_in(op.router_logits, row, op.n_experts);
    int lane = lane_number(), own = 0;
    if (!op.token_choices)
        own = op.n_experts <= 8 * WARP ? choose_experts<8>(op, logits) : choose_experts<MAX_EXPERTS / WARP>(op, logits);
    else if (lane < op.n_chosen)
        own = ((const int32_t *)op.token_choices)[((const batch_row *)op.rows)[row].token * op.n_chosen + lane];
    float weight = weight_of(op, logits, own);
    if (lane == op.n_chosen)
        own = op.n_experts, weight = op.shared_logits ? sigmoid(floats_in(op.shared_logits)[row]) : 1;
    int use = row * m.n_choices + lane;
    if (lane >= m.n_choices) return;
    m.routes->experts[use] = own, m.routes->weights[use] = weight;
    if (m.singly) m.routes->tiles[use] = {own, 1, {use}}, m.routes->n_tiles = op.in.n_rows * m.n_choices;
}

/* Which tile a use lands in is left to chance, since it changes no bit. */
static __global__ void __launch_bounds__(ROUTE_THREADS) route(ARGUMENT mixture m) {
    __shared__ int counts[MAX_EXPERTS + 1], first_tile[MAX_EXPERTS + 1], n_tiles;
    for (int e = threadIdx.x; e <= m.op.n_experts; e += ROUTE_THREADS) counts[e] = 0;
    if (!threadIdx.x) n_tiles = 0;
    begin_kernel();
    routing *r = m.routes;
    for (int row = warp_number(); row < m.op.in.n_rows; row += ROUTE_THREADS / WARP) route_row(m, row);
    if (m.singly) return;
    __syncthreads();
    int n_uses = m.op.in.n_rows * m.n_choices, places[MAX_USES / ROUTE_THREADS];
    EACH (i, MAX_USES / ROUTE_THREADS)
        if (i * ROUTE_THREADS + threadIdx.x < n_uses)
            places[i] = atomicAdd(&counts[r->experts[i * ROUTE_THREADS + threadIdx.x]], 1);
    __syncthreads();
    for (int e = threadIdx.x; e <= m.op.n_experts; e += ROUTE_THREADS)
        if (counts[e]) first_tile[e] = atomicAdd(&n_tiles, CEIL_DIV(counts[e], TILE_TOKENS));
    __syncthreads();
    EACH (i, MAX_USES / ROUTE_THREADS) {
        int use = i * ROUTE_THREADS + threadIdx.x;
        if (use >= n_uses) break;
        int e = r->experts[use];
        expert_tile *tile = &r->tiles[first_tile[e] + places[i] / TILE_TOKENS];
        tile->uses[places[i] % TILE_TOKENS] = use;
        if (places[i] % TILE_TOKENS == 0) tile->expert = e, tile->count = min(TILE_TOKENS, counts[e] - places[i]);
    }
    if (!threadIdx.x) r->n_tiles = n_tiles;
}

template <typename Block, int RESIDENT>
static __global__ void __launch_bounds__(SEGMENTS *WARP, RESIDENT) multiply_experts(ARGUMENT mixture m) {
    begin_kernel();
    const expert_tile &tile = m.routes->tiles[blockIdx.y];
    if (blockIdx.y >= m.routes->n_tiles) return;
    const expert *w = (const expert *)m.op.experts + tile.expert;
    tile_task t = {
        &w->gate,      &w->up, (int)blockIdx.x, {0, tile.count, tile.uses, m.n_choices}, floats_in(m.hidden.floats),
        m.hidden.cols, false,  m.op.limit};
    if (m.down) t = {&w->down, NULL, 2 * (int)blockIdx.x, {0, tile.count, tile.uses, 1}, m.results, m.op.in.cols};
    if (t.first_panel * PANEL_ROWS < t.weights->rows) Block(t, true).run(m.down ? m.hidden : m.op.in);
}

static __global__ void round_hidden(ARGUMENT mixture m) {
    begin_kernel();
    int use = blockIdx.x;
    const expert &w = ((const expert *)m.op.experts)[m.routes->experts[use]];
    const float *x = row_in(m.hidden.floats, use, m.hidden.cols);
    int width = w.down.cols;
    for (int group = warp_number(); group < groups_in(width); group += blockDim.x / WARP) {
        int col = group * GROUP_COLS + 2 * lane_number();
        float2 pair = pair_at(x, col, width);
        round_group(m.hidden, use, group,
                    w.channel_scales ? rotate(pair, pair_at(floats_in(w.channel_scales), col, width)) : pair);
    }
    for (int col = threadIdx.x; w.squares && col <= width; col += blockDim.x)
        atomicAdd(floats_in(w.squares) + col, col < width ? x[col] * x[col] : 1);
}

static __global__ void combine(ARGUMENT mixture m) {
    begin_kernel();
    int row = blockIdx.y, col = blockIdx.x * blockDim.x + threadIdx.x, cols = m.op.in.cols;
    if (col >= cols) return;
    float sum = row_in(m.op.out, row, cols)[col];
    EACH (choice, MAX_CHOICES) {
        int use = row * m.n_choices + choice;
        if (choice < m.n_choices) sum += m.routes->weights[use] * m.results[(size_t)use * cols + col];
    }
    row_in(m.op.out, row, cols)[col] = sum;
}

void cuda_experts(backend *b, const op_experts *op) {
    int n_choices = op->n_chosen + op->shared, uses = op->in.n_rows * n_choices, cols = op->in.cols;
    bool only_q4 = op->types == 1u << WEIGHT_Q4,
         singly = !(op->types & ~SINGLE_TYPES) && op->in.n_rows <= MOST_SINGLE_ROWS;
    int tiles = singly ? uses : MIN(uses, uses / TILE_TOKENS + op->n_experts + 1), width = ROUND_UP(op->widest, 4);
    buffer *floats = buffer_at(op->work, rounded_bytes(uses, width));
    mixture m = {*op,
                 (routing *)gpu_scratch((gpu *)b, sizeof(routing)),
                 {uses, width, floats, op->work},
                 (float *)floats + (size_t)uses * width,
                 n_choices,
                 singly,
                 0};
    auto multiply = only_q4  ? multiply_experts<q4_block<2, 2>, 3>
                    : singly ? multiply_experts<single_block, 4>
                             : multiply_experts<streamed_block<1>, 2>;
    int shared_bytes = only_q4  ? (int)q4_block<2, 2>::LEAST_BYTES
                       : singly ? MAX(single_block::LEAST_BYTES, ((gpu *)b)->most_shared_bytes / 4 - 1024)
                                : MAX(streamed_block<1>::LEAST_BYTES, ((gpu *)b)->most_shared_bytes / 2 - 1024);
    launch(b, route, 1, singly ? op->in.n_rows * WARP : ROUTE_THREADS, m);
    launch(b, multiply, dim3(CEIL_DIV(op->widest, PANEL_ROWS), tiles), SEGMENTS * WARP, m, shared_bytes);
    launch(b, round_hidden, uses, 256, m);
    m.down = 1;
    launch(b, multiply, dim3(CEIL_DIV(cols, 2 * PANEL_ROWS), tiles), SEGMENTS * WARP, m, shared_bytes);
    launch(b, combine, dim3(CEIL_DIV(cols, 256), op->in.n_rows), 256, m);
}
