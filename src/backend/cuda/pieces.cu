/* The sum of a matmul that was cut along its columns. A norm usually follows, and then the same kernel does that too.
 */
#include "backend/cuda/wide.cuh"

enum { THREADS = 256, ROW_THREADS = 1024, MOST_ROW_COLS = 8192, MOST_FUSED_ROWS = 128 };

struct pieces {
    const float *partials; /* [piece][row][col] */
    buffer *bias, *out;
    int count, n_rows, cols;
    bool add;
    op_prepare prepare;

    /* Four columns of the matmul. */
    DEVICE float4 sum(int row, int col) const {
        float4 parts[MOST_SEGMENTS], all = {};
        EACH (i, MOST_SEGMENTS)
            parts[i] = i < count ? load_quad(partials + ((size_t)i * n_rows + row) * cols, col, cols) : float4{};
        EACH (i, MOST_SEGMENTS) all = all + parts[i];
        return bias ? all + load_quad(floats_in(bias), col, cols) : all;
    }
};

static __global__ void sum_pieces(ARGUMENT pieces p) {
    let_next_start();
    warm_argument(p);
    await_inputs();
    int col = 4 * (blockIdx.x * THREADS + threadIdx.x);
    if (col < p.cols) store_quad(row_in(p.out, blockIdx.y, p.cols), col, p.cols, p.sum(blockIdx.y, col), p.add);
}

/* As atomicAdd does it. */
static DEVICE float add_flushing(float a, float b) {
    asm("add.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

/* A block for each row, whose width is a whole number of WARP_COLS. */
static __global__ void __launch_bounds__(ROW_THREADS) sum_and_prepare(ARGUMENT pieces p) {
    float *whole = &shared_block<float>(), *out = row_in(p.out, blockIdx.x, p.cols);
    let_next_start();
    quad_factors own(p.prepare, 4 * threadIdx.x);
    warm_argument(p);
    await_inputs();
#pragma unroll 1
    for (int col = 4 * threadIdx.x; col < p.cols; col += 4 * ROW_THREADS) {
        float4 old = *(const float4 *)(out + col), x = p.sum(blockIdx.x, col);
        if (p.add)
            x = {add_flushing(old.x, x.x), add_flushing(old.y, x.y), add_flushing(old.z, x.z),
                 add_flushing(old.w, x.w)};
        *(float4 *)(out + col) = *(float4 *)(whole + col) = x;
    }
    __syncthreads();
    float factor = norm_factor(whole, p.cols, p.prepare.epsilon);
#pragma unroll 1
    for (int col = 4 * threadIdx.x; col < p.cols; col += 4 * ROW_THREADS) {
        if (col >= 4 * ROW_THREADS) own = quad_factors(p.prepare, col);
        own.store(p.prepare, blockIdx.x, col, *(const float4 *)(whole + col), factor);
    }
}

static bool can_prepare(const pieces &p, const operation *next) {
    if (!next || next->kind != OP_PREPARE) return false;
    const op_prepare &op = next->prepare;
    return op.in == p.out && op.norm && !op.centered && !op.chosen_rows && op.out.n_rows == p.n_rows &&
           op.out.cols == p.cols && p.n_rows <= MOST_FUSED_ROWS && p.cols <= MOST_ROW_COLS && p.cols % WARP_COLS == 0 &&
           (uintptr_t)p.out % sizeof(float4) == 0;
}

void add_pieces(gpu *g, const matmul_job *job, const float *partials, int n_pieces) {
    pieces p;
    memset((void *)&p, 0, sizeof p); /* a graph compares its padding too */
    p.partials = partials;
    p.bias = job->matrices[0].bias;
    p.out = job->out[0];
    p.count = n_pieces;
    p.n_rows = job->n_rows;
    p.cols = job->matrices[0].rows;
    p.add = job->add;
    if (!can_prepare(p, peek_operation(g)))
        return launch(&g->base, sum_pieces, dim3(CEIL_DIV(p.cols, 4 * THREADS), p.n_rows), THREADS, p);
    memcpy(&p.prepare, &take_operation(g)->prepare, sizeof p.prepare);
    launch(&g->base, sum_and_prepare, p.n_rows, ROW_THREADS, p, (int)float_bytes(1, p.cols));
}
