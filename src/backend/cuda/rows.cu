/* The operations that take each row on its own: lookup, angles, preparing inputs, and copies. */
#include "backend/cuda/inputs.cuh"
#include "backend/cuda/weights.cuh"

enum { THREADS = 256 };

static __global__ void embed(ARGUMENT op_embed op) {
    begin_kernel();
    int row = blockIdx.y, token = ((const batch_row *)op.batch.rows)[row].token, cols = op.table.cols;
    int col = 2 * (blockIdx.x * THREADS + threadIdx.x);
    if (col >= groups_in(cols) * GROUP_COLS) return;
    float x[2];
    EACH (i, 2)
        x[i] = weight_at(op.table, token, col + i) + (op.remainder.data ? weight_at(op.remainder, token, col + i) : 0);
    if (op.channel_scales) {
        float2 rotated = hadamard({x[0], x[1]});
        x[0] = rotated.x * floats_in(op.channel_scales)[col];
        x[1] = rotated.y * floats_in(op.channel_scales)[col + 1];
    }
    EACH (i, 2)
        if (col + i < cols) row_in(op.out, row, cols)[col + i] = op.scale != 0 ? x[i] * op.scale : x[i];
}

void cuda_embed(backend *b, const op_embed *op) {
    launch(b, embed, dim3(CEIL_DIV(op->table.cols, 2 * THREADS), op->batch.n_rows), THREADS, *op);
}

static __global__ void angles(ARGUMENT op_angles op) {
    begin_kernel();
    int i = threadIdx.x, position = ((const batch_row *)op.batch.rows)[blockIdx.x].position + op.shift;
    if (i >= op.n_pairs) return;
    float sine, cosine, *out = row_in(op.out, blockIdx.x, 2 * op.n_pairs);
    sincosf((float)position * floats_in(op.frequencies)[i], &sine, &cosine);
    out[i] = cosine * op.magnitude;
    out[i + op.n_pairs] = sine * op.magnitude;
}

void cuda_angles(backend *b, const op_angles *op) { launch(b, angles, op->batch.n_rows, MAX_HEAD_DIM / 2, *op); }

enum { SWEEP_COLS = 4 * NORMING_THREADS };

/* For a block of NORMING_THREADS: the mean of term(x) over a row. */
template <typename Term> static DEVICE float row_mean(const float *row, int cols, Term term) {
    enum { WARPS = NORMING_THREADS / WARP };
    __shared__ float parts[WARPS];
    float sum = 0;
    for (int col = threadIdx.x; col < cols; col += NORMING_THREADS) sum += term(row[col]);
    parts[warp_number()] = warp_sum(sum);
    __syncthreads();
    return warp_sum<WARPS>(parts[lane_number() % WARPS]) / (float)cols;
}

/* Blocks share a row's columns, and each finds the whole row's norm for itself. */
static __global__ void __launch_bounds__(NORMING_THREADS) prepare(ARGUMENT op_prepare op) {
    int row = blockIdx.y, cols = op.out.cols, padded = groups_in(cols) * GROUP_COLS,
        col = blockIdx.x * SWEEP_COLS + 4 * threadIdx.x;
    let_next_start();
    quad_factors own(op, col);
    warm_argument(op);
    await_inputs();
    const float *in = input_of(op, row);
    float4 x = load_quad(in, col, cols);
    float mean = 0, factor = 1;
    if (op.centered) {
        mean = row_mean(in, cols, [](float value) { return value; });
        factor = rsqrtf(row_mean(in, cols, [&](float value) { return (value - mean) * (value - mean); }) + op.epsilon);
    } else if (op.norm) {
        factor = norm_factor(in, cols, op.epsilon);
    }
#pragma unroll 1
    while (col - 4 * lane_number() < padded) {
        int next_col = col + gridDim.x * SWEEP_COLS;
        float4 next = load_quad(in, next_col, cols);
        own.store(op, row, col, x + float4{-mean, -mean, -mean, -mean}, factor);
        col = next_col;
        x = next;
        if (col - 4 * lane_number() < padded) own = quad_factors(op, col);
    }
}

void cuda_prepare(backend *b, const op_prepare *op) {
    int block_cols = op->out.n_rows > 64 ? 4 * SWEEP_COLS : SWEEP_COLS;
    if ((op->norm || op->out.quantized) && !prepare_within_matmul((gpu *)b, op))
        launch(b, prepare, dim3(CEIL_DIV(op->out.cols, block_cols), op->out.n_rows), NORMING_THREADS, *op);
}

activations take_over_quantizing(gpu *g, buffer *floats, int n_rows, int cols) {
    const operation *next = peek_operation(g);
    if (!next || next->kind != OP_PREPARE) return {};
    const op_prepare &op = next->prepare;
    if (op.norm || op.chosen_rows || op.in != floats || op.out.n_rows != n_rows || op.out.cols != cols) return {};
    return take_operation(g)->prepare.out;
}

/* A block for each row. */
static __global__ void __launch_bounds__(NORMING_THREADS) normalize(ARGUMENT op_normalize op) {
    begin_kernel();
    const float *from = row_in(op.from, blockIdx.x, op.cols);
    float *to = row_in(op.to, blockIdx.x, op.cols), factor = norm_factor(from, op.cols, op.epsilon);
#pragma unroll 4
    for (int col = 4 * threadIdx.x; col < op.cols; col += SWEEP_COLS) {
        float4 x = load_quad(from, col, op.cols) * factor;
        if (op.weights) x = x * load_quad(floats_in(op.weights), col, op.cols);
        if (op.add) x = x + load_quad(to, col, op.cols);
        store_quad(to, col, op.cols, x * op.scale);
    }
}

void cuda_normalize(backend *b, const op_normalize *op) { launch(b, normalize, op->n_rows, NORMING_THREADS, *op); }

static __global__ void activate_values(ARGUMENT op_activate op) {
    begin_kernel();
    int row = blockIdx.y, col = blockIdx.x * THREADS + threadIdx.x;
    if (col >= op.cols) return;
    float *gate = row_in(op.gate, row, op.cols) + col;
    *gate = activate(op.activation, *gate, op.up ? row_in(op.up, row, op.up_stride)[col] : 0);
}

void cuda_activate(backend *b, const op_activate *op) {
    launch(b, activate_values, dim3(CEIL_DIV(op->cols, THREADS), op->n_rows), THREADS, *op);
}

static __global__ void sum_squares(ARGUMENT op_sum_squares op) {
    begin_kernel();
    int col = blockIdx.x * THREADS + threadIdx.x;
    if (col > op.in.cols) return;
    float sum = floats_in(op.sums)[col];
    for (int row = 0; row < op.in.n_rows; row++) {
        float x = col < op.in.cols ? row_in(op.in.floats, row, op.in.cols)[col] : 1;
        sum += x * x;
    }
    floats_in(op.sums)[col] = sum;
}

void cuda_sum_squares(backend *b, const op_sum_squares *op) {
    launch(b, sum_squares, op->in.cols / THREADS + 1, THREADS, *op);
}

template <typename T> static __global__ void copy(ARGUMENT op_copy op) {
    begin_kernel();
    for (size_t i = (size_t)blockIdx.x * THREADS + threadIdx.x; i < op.size / sizeof(T);
         i += (size_t)gridDim.x * THREADS)
        ((T *)op.to)[i] = ((const T *)op.from)[i];
}

void cuda_copy(backend *b, const op_copy *op) {
    int blocks = (int)MIN(CEIL_DIV(op->size, sizeof(uint4) * THREADS), 4096);
    bool aligned = ((uintptr_t)op->to | (uintptr_t)op->from | op->size) % sizeof(uint4) == 0;
    launch(b, aligned ? copy<uint4> : copy<uint8_t>, blocks, THREADS, *op);
}

static __global__ void move_rows(ARGUMENT op_move_rows op) {
    begin_kernel();
    int row = blockIdx.y, col = blockIdx.x * THREADS + threadIdx.x;
    if (col >= op.cols) return;
    float x = row_in(op.from, op.rows ? ((const int32_t *)op.rows)[row] : row, op.from_stride)[col],
          *to = row_in(op.to, row, op.to_stride) + col;
    *to = op.add ? *to + x : x;
}

void cuda_move_rows(backend *b, const op_move_rows *op) {
    launch(b, move_rows, dim3(CEIL_DIV(op->cols, THREADS), op->n_rows), THREADS, *op);
}

static __global__ void filter_rows(ARGUMENT op_filter_rows op) {
    begin_kernel();
    int row = blockIdx.y, col = blockIdx.x * THREADS + threadIdx.x;
    if (col >= op.cols) return;
    const float *changes = row_in(op.changes, row, op.changes_stride) + col / op.group;
    float sum = 0, *to = row_in(op.to, row, op.cols) + col;
#pragma unroll 2
    for (int tap = 0; tap < min(op.n_taps, row + 1); tap++)
        sum += (row_in(op.base, tap, op.cols)[col] + changes[tap * (op.cols / op.group)]) *
               row_in(op.from, row - tap, op.cols)[col];
    *to = op.add ? *to + sum : sum;
}

void cuda_filter_rows(backend *b, const op_filter_rows *op) {
    launch(b, filter_rows, dim3(CEIL_DIV(op->cols, THREADS), op->n_rows), THREADS, *op);
}
