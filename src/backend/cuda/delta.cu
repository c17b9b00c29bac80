/* Gated DeltaNet over token trees, in three kernels: all nodes' convolutions, the walk, and all nodes' outputs.
 *
 * In the walk, eight lanes keep one column of a head's state in registers. A step is S = decay * S + k * u, and only
 * finding u needs sums across lanes. So a guess keeps its k, u and decay, and the walk gets to another branch by
 * replaying that branch's steps from the committed state. A commit replays them too. The bits are always the same. */
#include "backend/cuda/device.cuh"

enum {
    DIM = MAX_DELTA_DIM,
    HISTORY = CONV_TAPS - 1,
    LANES = 8,
    QUADS = DIM / LANES / 4,
    THREADS = 256,
    COLUMNS = THREADS / LANES
};
enum { CHUNK = 8, NEAR_GUESSES = 64 /* whose k the walk has at hand */, MASK_WORDS = CEIL_DIV(MAX_GUESSES, 32) };

/* One row's inputs to one head, padded with zeros. The walk puts its output in place of v. */
struct node {
    float q[DIM], k[DIM], v[DIM];
    float decay, beta, overlap /* of k and q */, unused;
};

struct delta_pass {
    op_delta op;
    node *nodes; /* [row][head] */
};

/* Where one head's data lies. The state is [value dim][key dim], and then the last tokens' raw q, k and v. */
struct head_view {
    const delta_layer &d;
    int head;

    DEVICE int raw_floats() const { return 2 * d.key_dim + d.value_dim; }
    DEVICE int n_channels() const { return 2 * d.n_key_heads * d.key_dim + d.n_value_heads * d.value_dim; }
    DEVICE int channel(int raw) const {
        int key_head = d.tiled_heads ? head % d.n_key_heads : head / (d.n_value_heads / d.n_key_heads),
            keys = d.n_key_heads * d.key_dim;
        if (raw >= 2 * d.key_dim) return 2 * keys + head * d.value_dim + raw - 2 * d.key_dim;
        return key_head * d.key_dim + (raw < d.key_dim ? raw : keys + raw - d.key_dim);
    }
    DEVICE float *state(int page) const {
        return (float *)((char *)d.first_state + page * d.state_stride) +
               (size_t)head * (d.key_dim * d.value_dim + HISTORY * raw_floats());
    }
    DEVICE float *history(int page, int i) const { return state(page) + d.key_dim * d.value_dim + i * raw_floats(); }

    /* A guess keeps its raw inputs, then k, u and the decay. */
    DEVICE float *kept(int guess) const {
        return floats_in(d.guesses) +
               (size_t)(guess * d.n_value_heads + head) * (raw_floats() + d.key_dim + d.value_dim + 4);
    }
    DEVICE float *kept_k(int guess) const { return kept(guess) + raw_floats(); }
    DEVICE float *kept_u(int guess) const { return kept_k(guess) + d.key_dim; }
    DEVICE float &kept_decay(int guess) const { return kept_u(guess)[d.value_dim]; }
};

DEVICE int earlier_guesses(const batch_tree &tree) { return tree.n_guesses - (tree.n_rows - tree.n_sure); }

/* Inputs are numbered: guesses from 0 up, and from -1 down the sure nodes and then the history. */
DEVICE float4 raw_input(const op_delta &op, const head_view &h, const batch_tree &tree, int number, int raw,
                        int channel) {
    int earlier = earlier_guesses(tree), place = tree.n_sure + (number < 0 ? number : number - earlier);
    const float *at = number >= 0 && number < earlier ? h.kept(tree.first_guess + number) + raw
                      : place >= 0 ? row_in(op.channels, tree.first_row + place, h.n_channels()) + channel
                                   : h.history(tree.state, HISTORY + place) + raw;
    float4 x = *(const float4 *)at;
    return number < 0 && place < 0 && tree.n_committed == tree.n_sure ? float4{} : x;
}

/* A warp for each of q, k and v. */
static __global__ void convolve(ARGUMENT delta_pass p) {
    const op_delta &op = p.op;
    const delta_layer &d = op.layer;
    head_view h = {d, (int)blockIdx.x};
    int row = blockIdx.y, part = warp_number(), i = 4 * lane_number(), raw = part * d.key_dim + i;
    bool inside = i < (part < 2 ? d.key_dim : d.value_dim);
    __shared__ float4 q[WARP];
    let_next_start();
    if (!inside) raw = 0;
    int channel = h.channel(raw);
    float4 weights[CONV_TAPS]; /* no kernel writes these */
    EACH (tap, CONV_TAPS) weights[tap] = *(const float4 *)(floats_in(d.conv) + tap * h.n_channels() + channel);
    await_inputs();
    batch_row r = ((const batch_row *)op.batch.rows)[row];
    batch_tree tree = ((const batch_tree *)op.batch.trees)[r.tree];
    int numbers[CONV_TAPS] = {0, 0, 0, r.slot - tree.n_committed}, guess = numbers[HISTORY];
    float step = row_in(op.step, row, d.n_value_heads)[h.head] + floats_in(d.step_bias)[h.head];
    float rate = floats_in(d.decay)[h.head], beta = row_in(op.beta, row, d.n_value_heads)[h.head];
    if (row == tree.first_row && !part) prefetch(h.state(tree.state), 4 * d.key_dim * d.value_dim);
    UNROLL for (int tap = HISTORY; tap > 0; tap--) numbers[tap - 1] =
        numbers[tap] < 0 ? numbers[tap] - 1 : ((const int32_t *)op.batch.parents)[tree.first_guess + numbers[tap]];
    float x[4] = {}, squares = 0;
    float4 taps[CONV_TAPS];
    EACH (tap, CONV_TAPS) taps[tap] = raw_input(op, h, tree, numbers[tap], raw, channel);
    if (inside)
        EACH (tap, CONV_TAPS) {
            x[0] = fmaf(weights[tap].x, taps[tap].x, x[0]), x[1] = fmaf(weights[tap].y, taps[tap].y, x[1]);
            x[2] = fmaf(weights[tap].z, taps[tap].z, x[2]), x[3] = fmaf(weights[tap].w, taps[tap].w, x[3]);
        }
    EACH (k, 4) x[k] = silu(x[k]), squares = fmaf(x[k], x[k], squares);
    float factor = 1 / sqrtf((warp_sum(squares) + 1e-6f) * (part ? 1 : (float)d.key_dim));
    if (part < 2)
        EACH (k, 4) x[k] *= factor;
    node &n = p.nodes[row * d.n_value_heads + h.head];
    *(float4 *)((part == 0 ? n.q : part == 1 ? n.k : n.v) + i) = {x[0], x[1], x[2], x[3]};
    if (guess >= 0 && inside) {
        *(float4 *)(h.kept(tree.first_guess + guess) + raw) = taps[HISTORY];
        if (part == 1) *(float4 *)(h.kept_k(tree.first_guess + guess) + i) = {x[0], x[1], x[2], x[3]};
    }
    if (!part) q[lane_number()] = {x[0], x[1], x[2], x[3]};
    __syncthreads();
    float4 other = q[lane_number()];
    float overlap = warp_sum(x[0] * other.x + x[1] * other.y + x[2] * other.z + x[3] * other.w);
    if (threadIdx.x != WARP) return;
    n.decay = expf(rate * (step > 20 ? step : log1pf(expf(step)))), n.beta = sigmoid(beta), n.overlap = overlap;
    if (guess >= 0) h.kept_decay(tree.first_guess + guess) = n.decay;
}

/* A lane's share of a column, or of k or q. */
struct strip {
    float4 quads[QUADS];

    static DEVICE int place(int j) { return 4 * (j * LANES + threadIdx.x % LANES); }
    DEVICE void load(const float *from, int dim) {
        EACH (j, QUADS) quads[j] = place(j) < dim ? *(const float4 *)(from + place(j)) : float4{};
    }
    DEVICE void store(float *to, int dim) const {
        EACH (j, QUADS)
            if (place(j) < dim) *(float4 *)(to + place(j)) = quads[j];
    }
    DEVICE float dot(const strip &o) const {
        float4 s = {};
        EACH (j, QUADS)
            s = {fmaf(quads[j].x, o.quads[j].x, s.x), fmaf(quads[j].y, o.quads[j].y, s.y),
                 fmaf(quads[j].z, o.quads[j].z, s.z), fmaf(quads[j].w, o.quads[j].w, s.w)};
        return warp_sum<LANES>((s.x + s.y) + (s.z + s.w));
    }
    DEVICE void advance(float decay, const strip &k, float u) {
        EACH (j, QUADS) {
            float4 &s = quads[j];
            s = {fmaf(k.quads[j].x, u, s.x * decay), fmaf(k.quads[j].y, u, s.y * decay),
                 fmaf(k.quads[j].z, u, s.z * decay), fmaf(k.quads[j].w, u, s.w * decay)};
        }
    }
};

struct walk_memory {
    node staged[2][CHUNK];
    float near_k[NEAR_GUESSES][DIM];
    float u[MAX_GUESSES][COLUMNS], decays[MAX_GUESSES];
    uint32_t forebears[MAX_GUESSES][MASK_WORDS];
    int16_t parents[MAX_GUESSES];
};

static DEVICE void stage(node *to, const node *first, int stride, int count) {
    constexpr int PIECES = sizeof(node) / sizeof(float4);
    for (int i = threadIdx.x; i < min(count, CHUNK) * PIECES; i += THREADS)
        fetch_small<16>(shared_address((float4 *)to + i), (const float4 *)(first + i / PIECES * stride) + i % PIECES);
    end_fetches();
}

static DEVICE void load_guesses(walk_memory &s, const op_delta &op, const head_view &h, const batch_tree &tree,
                                int col) {
    int own = threadIdx.x;
    for (int guess = warp_number(); guess < min(tree.n_guesses, NEAR_GUESSES); guess += THREADS / WARP) {
        float *to = s.near_k[guess] + 4 * lane_number();
        if (4 * lane_number() < h.d.key_dim)
            fetch_small<16>(shared_address(to), h.kept_k(tree.first_guess + guess) + 4 * lane_number());
        else *(float4 *)to = {};
    }
    end_fetches();
    if (own < tree.n_guesses) {
        s.parents[own] = (int16_t)((const int32_t *)op.batch.parents)[tree.first_guess + own];
        s.decays[own] = h.kept_decay(tree.first_guess + own);
    }
    for (int guess = threadIdx.x % LANES; guess < earlier_guesses(tree); guess += LANES)
        s.u[guess][threadIdx.x / LANES] = h.kept_u(tree.first_guess + guess)[col];
    __syncthreads();
    if (own >= tree.n_guesses) return;
    EACH (word, MASK_WORDS) s.forebears[own][word] = 0;
    for (int at = s.parents[own]; at >= 0; at = s.parents[at]) s.forebears[own][at / 32] |= 1u << at % 32;
}

/* Returns u, and sets the node's output for this column. */
DEVICE float step(strip &state, const node &n, int col, float *out) {
    strip k, q;
    k.load(n.k, DIM), q.load(n.q, DIM);
    float decay = n.decay, u = n.beta * (n.v[col] - decay * state.dot(k)),
          result = fmaf(u, n.overlap, decay * state.dot(q));
    state.advance(decay, k, u);
    if (out) *out = result;
    return u;
}

DEVICE void replay_forebears(strip &state, const walk_memory &s, const head_view &h, int first_guess, int guess) {
    __syncwarp();
#pragma unroll 1
    for (int word = 0; word * 32 < guess; word++) {
        for (uint32_t left = s.forebears[guess][word]; left; left &= left - 1) {
            int at = word * 32 + __ffs((int)left) - 1;
            strip k;
            if (word < NEAR_GUESSES / 32) k.load(s.near_k[at], DIM);
            else k.load(h.kept_k(first_guess + at), h.d.key_dim);
            state.advance(s.decays[at], k, s.u[at][threadIdx.x / LANES]);
        }
    }
}

static __global__ void __launch_bounds__(THREADS) walk(ARGUMENT delta_pass p) {
    walk_memory &s = shared_block<walk_memory>();
    begin_kernel();
    const delta_layer &d = p.op.layer;
    head_view h = {d, (int)blockIdx.y};
    batch_tree tree = ((const batch_tree *)p.op.batch.trees)[blockIdx.z];
    int local = threadIdx.x / LANES, col = min((int)blockIdx.x * COLUMNS + local, d.value_dim - 1),
        heads = d.n_value_heads;
    bool owner = blockIdx.x * COLUMNS + local < d.value_dim, writes = owner && threadIdx.x % LANES == 0;
    node *nodes = p.nodes + tree.first_row * heads + h.head;
    float *column = h.state(tree.state) + col * d.key_dim;
    stage(s.staged[0], nodes, heads, tree.n_rows);
    strip state;
    state.load(column, tree.n_committed == tree.n_sure ? 0 : d.key_dim);
    if (tree.n_guesses) load_guesses(s, p.op, h, tree, col);
    auto next_chunk = [&](int i) {
        await_fetches<0>();
        __syncthreads();
        stage(s.staged[(i / CHUNK + 1) % 2], nodes + (i + CHUNK) * heads, heads, tree.n_rows - i - CHUNK);
    };
    unsigned i = 0;
    for (; i + CHUNK <= tree.n_sure; i += CHUNK) {
        next_chunk(i);
        float outs[CHUNK];
        EACH (j, CHUNK) step(state, s.staged[i / CHUNK % 2][j], col, &outs[j]);
        EACH (j, CHUNK)
            if (writes) nodes[(i + j) * heads].v[col] = outs[j];
    }
    /* Siblings tend to come together, so the state that they branch from is kept. */
    strip committed = state, fork = state;
    int last = -1, forked = -1, earlier = earlier_guesses(tree);
#pragma unroll 1
    for (float *out = nodes[i * heads].v + col; i < tree.n_rows; i++, out += heads * (sizeof(node) / sizeof(float))) {
        if (i % CHUNK == 0) next_chunk(i);
        int guess = (int)i < tree.n_sure ? -1 : (int)i - tree.n_sure + earlier,
            parent = guess < 0 ? -1 : s.parents[guess];
        if (parent != last) {
            state = parent == forked ? fork : committed;
            if (parent != forked) replay_forebears(state, s, h, tree.first_guess, guess);
        }
        fork = state, forked = guess < 0 ? MAX_GUESSES : parent, last = guess;
        float u = step(state, s.staged[i / CHUNK % 2][i % CHUNK], col, writes ? out : NULL);
        if (guess < 0) committed = state;
        else s.u[guess][local] = u;
    }
    if (owner && tree.n_sure) committed.store(column, d.key_dim);
    __syncwarp();
    for (int guess = earlier + threadIdx.x % LANES; owner && guess < tree.n_guesses; guess += LANES)
        h.kept_u(tree.first_guess + guess)[col] = s.u[guess][local];
}

/* A warp for each row and head. That of a tree's first row also moves the history on. */
static __global__ void finish(ARGUMENT delta_pass p) {
    begin_kernel();
    const op_delta &op = p.op;
    head_view h = {op.layer, (int)blockIdx.x};
    int row = blockIdx.y, index = row * op.layer.n_value_heads + h.head, dim = op.layer.value_dim;
    if (warp_number() == 0) {
        int i = min(4 * lane_number(), dim - 4);
        float4 x = *(const float4 *)&p.nodes[index].v[4 * lane_number()],
               z = *(const float4 *)(row_in(op.z, index, dim) + i);
        float4 w = *(const float4 *)(floats_in(op.norm) + i);
        float factor = 1 / sqrtf(warp_sum(x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w) / (float)dim + op.epsilon);
        if (4 * lane_number() < dim)
            *(float4 *)(row_in(op.out, index, dim) +
                        i) = {x.x * factor * w.x * silu(z.x), x.y * factor * w.y * silu(z.y),
                              x.z * factor * w.z * silu(z.z), x.w * factor * w.w * silu(z.w)};
        return;
    }
    batch_tree tree = ((const batch_tree *)op.batch.trees)[((const batch_row *)op.batch.rows)[row].tree];
    int raw = 4 * (threadIdx.x - WARP);
    if (row != tree.first_row || !tree.n_sure || raw >= h.raw_floats()) return;
    float4 x[HISTORY];
    EACH (i, HISTORY) x[i] = raw_input(op, h, tree, i - HISTORY, raw, h.channel(raw));
    EACH (i, HISTORY) *(float4 *)(h.history(tree.state, i) + raw) = x[i];
}

void cuda_delta(backend *b, const op_delta *op) {
    gpu *g = (gpu *)b;
    int heads = op->layer.n_value_heads;
    delta_pass p = {*op, (node *)gpu_scratch(g, sizeof(node) * MAX_PASS_ROWS * heads)};
    launch(b, convolve, dim3(heads, op->batch.n_rows), 3 * WARP, p);
    launch(b, walk, dim3(CEIL_DIV(op->layer.value_dim, COLUMNS), heads, op->batch.n_trees), THREADS, p,
           sizeof(walk_memory));
    launch(b, finish, dim3(heads, op->batch.n_rows), 4 * WARP, p);
}

static __global__ void __launch_bounds__(THREADS) commit(ARGUMENT op_delta_commit op) {
    begin_kernel();
    const delta_layer &d = op.layer;
    const int32_t *header = (const int32_t *)op.path, *path = header + 2;
    head_view h = {d, (int)blockIdx.y};
    int page = header[0], count = header[1], col = blockIdx.x * COLUMNS + threadIdx.x / LANES;
    if (!count) return;
    for (int raw = threadIdx.x; !blockIdx.x && raw < h.raw_floats(); raw += THREADS) {
        float x[HISTORY];
        EACH (i, HISTORY)
            x[i] = count + i < HISTORY ? h.history(page, count + i)[raw] : h.kept(path[count + i - HISTORY])[raw];
        EACH (i, HISTORY) h.history(page, i)[raw] = x[i];
    }
    if (col >= d.value_dim) return;
    strip state, k;
    state.load(h.state(page) + col * d.key_dim, d.key_dim);
#pragma unroll 4
    for (int i = 0; i < count; i++) {
        k.load(h.kept_k(path[i]), d.key_dim);
        state.advance(h.kept_decay(path[i]), k, h.kept_u(path[i])[col]);
    }
    state.store(h.state(page) + col * d.key_dim, d.key_dim);
}

void cuda_delta_commit(backend *b, const op_delta_commit *op) {
    launch(b, commit, dim3(CEIL_DIV(op->layer.value_dim, COLUMNS), op->layer.n_value_heads), THREADS, *op);
}
