/* Dense products: which block does what, and in which shape of kernel. */
#include "backend/cuda/tiles.cuh"

#include <stdlib.h>

struct product {
    activations in;
    matrix matrices[MAX_PRODUCTS];
    buffer *out[MAX_PRODUCTS];
    int end_block[MAX_PRODUCTS];
    int add, gated;
    int ahead; /* groups of each segment to fetch while the kernel before still runs */
    int early;
};

/* A small float matrix beside large ones would hold them all up if its blocks had as many tokens. */
template <int TILES> __host__ DEVICE int block_tokens(const matrix &m) {
    return (is_float(m.type) ? 1 : TILES) * TILE_TOKENS;
}

template <int TILES, int SPLIT, int PANELS, int TYPES>
static __global__ void __launch_bounds__(SPLIT *PANELS *WARP, TILES == 1 && !(TYPES & OTHER_TYPES) ? 2 / PANELS : 1)
    multiply(ARGUMENT product p) {
    typedef tile_block<SPLIT, PANELS> block;
    __shared__ __align__(16) block shared;
    int i = 0;
    while (blockIdx.x >= p.end_block[i]) i++;
    const matrix &m = p.matrices[i];
    int number = blockIdx.x - (i ? p.end_block[i - 1] : 0), each = block_tokens<TILES>(m),
        spans = CEIL_DIV(p.in.n_rows, each);
    int first = number % spans * each;
    tile_task t = {&m,
                   p.gated ? &p.matrices[1] : NULL,
                   number / spans * (p.gated ? PANELS / 2 : PANELS),
                   {first, min(each, p.in.n_rows - first)},
                   floats_in(p.out[i]),
                   m.rows,
                   p.add != 0};
    if (p.early) let_next_start();
    const matrix &own = block::matrix_of(t);
    int panel = block::panel_of(t, block::slot()), groups = groups_in(m.cols), segment = warp_number() % SPLIT;
    if (!first && own.type == WEIGHT_Q4 && panel * PANEL_ROWS < own.rows) {
        int begin = segment_start(groups, segment),
            count = min(p.ahead, segment_start(groups, segment + SEGMENTS / SPLIT) - begin);
        prefetch(block_at<format<WEIGHT_Q4>>(own, panel, begin * GROUP_COLS), count * format<WEIGHT_Q4>::BYTES);
    }
    await_inputs();
    if (!p.early) let_next_start();
    if (TILES > 1 && is_float(m.type)) shared.template run<1, FLOAT_TYPES>(t, p.in);
    else shared.template run<TILES, TYPES>(t, p.in);
}

extern "C" {
size_t KNOB;
}
template <int TILES, int SPLIT, int PANELS, int TYPES>
static void launch_product(backend *b, product *p, int n_matrices) {
    int blocks = 0, panels = 0;
    for (int i = 0; i < n_matrices; i++) {
        const matrix &m = p->matrices[i];
        panels += CEIL_DIV(m.rows, PANEL_ROWS) * (1 + p->gated);
        blocks +=
            CEIL_DIV(m.rows, PANEL_ROWS * PANELS / (1 + p->gated)) * CEIL_DIV(p->in.n_rows, block_tokens<TILES>(m));
        p->end_block[i] = blocks;
    }
    int fetched_bytes = (KNOB % 100) << 20;
    p->ahead = fetched_bytes ? MAX(2, fetched_bytes / (panels * SPLIT * (int)format<WEIGHT_Q4>::BYTES)) : 0;
    p->early = KNOB / 100 % 10;
    launch(b, multiply<TILES, SPLIT, PANELS, TYPES>, blocks, SPLIT * PANELS * WARP, *p);
}

/* Two panels in a block share their inputs in its cache, but leave half as many blocks. */
template <int TILES, int TYPES> static void launch_split(backend *b, product *p, int n_matrices) {
    int blocks =
        CEIL_DIV(p->matrices[n_matrices - 1].rows, 2 * PANEL_ROWS) * CEIL_DIV(p->in.n_rows, TILES * TILE_TOKENS);
    if (p->gated || (TILES > 1 && KNOB / 1000 % 10 == 0 && blocks >= ((gpu *)b)->n_multiprocessors * 9 / 10))
        launch_product<TILES, SEGMENTS, 2, TYPES>(b, p, n_matrices);
    else launch_product<TILES, SEGMENTS, 1, TYPES>(b, p, n_matrices);
}

static void start(backend *b, product *p, int n_matrices) {
    constexpr int OWN = Q4_TYPE | FLOAT_TYPES;
    int rows = p->in.n_rows, types = 0;
    for (const matrix &m : p->matrices)
        if (m.rows) types |= is_float(m.type) ? FLOAT_TYPES : m.type == WEIGHT_Q4 ? Q4_TYPE : OTHER_TYPES;
    bool narrow = rows <= TILE_TOKENS || types == FLOAT_TYPES || (p->gated && types & FLOAT_TYPES);
    if (types & OTHER_TYPES)
        narrow ? launch_split<1, ANY_TYPE>(b, p, n_matrices) : launch_split<4, ANY_TYPE>(b, p, n_matrices);
    else if (narrow) launch_split<1, OWN>(b, p, n_matrices);
    else if (rows <= 2 * TILE_TOKENS) launch_split<2, OWN>(b, p, n_matrices);
    else if (rows <= 16 * TILE_TOKENS || KNOB / 10000 % 10) launch_split<4, OWN>(b, p, n_matrices);
    else launch_product<4, 1, 4, OWN>(b, p, n_matrices);
}

/* Field by field: a graph is patched wherever an argument's bytes differ, padding included. */
static void set_matrix(matrix *to, const matrix &m) {
    to->type = m.type, to->rows = m.rows, to->cols = m.cols;
    to->data = m.data, to->block_scales = m.block_scales, to->bias = m.bias;
}

void cuda_multiply(backend *b, const op_multiply *op) {
    product p;
    memset(&p, 0, sizeof p);
    p.in = op->in, p.add = op->add;
    /* Backwards: the small matrices come last, but their blocks take longest. */
    for (int i = 0; i < op->n_matrices; i++) {
        set_matrix(&p.matrices[op->n_matrices - 1 - i], op->matrices[i]);
        p.out[op->n_matrices - 1 - i] = op->out[i];
    }
    start(b, &p, op->n_matrices);
}

void cuda_gated(backend *b, const op_gated *op) {
    product p;
    memset(&p, 0, sizeof p);
    p.in = op->in, p.gated = 1, p.out[0] = op->out;
    set_matrix(&p.matrices[0], op->gate), set_matrix(&p.matrices[1], op->up);
    start(b, &p, 1);
}
