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

template <typename Block>
static __global__ void __launch_bounds__(Block::THREADS, Block::STAGED &&Block::TILES <= 2 ? 1024 / Block::THREADS
                                                                                           : 512 / Block::THREADS)
    multiply(ARGUMENT product p) {
    int i = 0;
    while (blockIdx.x >= p.end_block[i]) i++;
    const matrix &m = p.matrices[i];
    int number = blockIdx.x - (i ? p.end_block[i - 1] : 0), each = Block::tokens_for(m),
        spans = CEIL_DIV(p.in.n_rows, each);
    int first = number % spans * each;
    tile_task t = {&m,
                   p.gated ? &p.matrices[1] : NULL,
                   number / spans * (p.gated ? Block::PANELS / 2 : Block::PANELS),
                   {first, min(each, p.in.n_rows - first)},
                   floats_in(p.out[i]),
                   m.rows,
                   p.add != 0};
    if (p.early) let_next_start();
    if (!first && !Block::span() && m.type == WEIGHT_Q4) {
        typedef format<WEIGHT_Q4> q4;
        int begin = Block::first_group(t), count = min(p.ahead, Block::end_group(t) - begin);
        prefetch_weights(block_at<q4>(Block::own_matrix(t), Block::own_panel(t), begin * GROUP_COLS),
                         count * q4::BYTES);
    }
    await_inputs();
    if (!p.early) let_next_start();
    shared_block<Block>().run(t, p.in);
}

extern "C" {
size_t KNOB;
}
template <typename Block> static int count_blocks(product *p) {
    int blocks = 0;
    for (int i = 0; i < (p->gated ? 1 : MAX_PRODUCTS); i++) {
        const matrix &m = p->matrices[i];
        p->end_block[i] = blocks += CEIL_DIV(m.rows, PANEL_ROWS * Block::PANELS / (1 + p->gated)) *
                                    CEIL_DIV(p->in.n_rows, Block::tokens_for(m));
    }
    return blocks;
}

template <typename Block> static void launch_product(backend *b, product *p) {
    int panels = 0, fetched_bytes = (KNOB % 100) << 20;
    for (const matrix &m : p->matrices) panels += CEIL_DIV(m.rows, PANEL_ROWS);
    p->ahead = fetched_bytes ? MAX(2, fetched_bytes / (panels * Block::TEAMS * (int)format<WEIGHT_Q4>::BYTES)) : 0;
    p->early = KNOB / 100 % 10;
    int blocks = count_blocks<Block>(p);
    launch(b, multiply<Block>, blocks, Block::THREADS, *p, sizeof(Block));
}

/* Larger blocks read the inputs less often, if there are enough of them to go round. */
template <typename Block> static bool fills_card(backend *b, product *p) {
    return count_blocks<Block>(p) >= ((gpu *)b)->n_multiprocessors * 2 / 3;
}

template <int TILES, bool STAGED> static void launch_split(backend *b, product *p) {
    typedef tile_block<TILES, SEGMENTS, 2, 1, STAGED> pair;
    if (p->gated || (TILES > 1 && KNOB / 1000 % 10 == 0 && fills_card<pair>(b, p))) launch_product<pair>(b, p);
    else launch_product<tile_block<TILES, SEGMENTS, 1, 1, STAGED>>(b, p);
}

static void start(backend *b, product *p) {
    typedef tile_block<4, 1, 4, 2, true> tall;
    int rows = p->in.n_rows;
    bool any_float = false, all_float = true, staged = true;
    for (const matrix &m : p->matrices) {
        if (!m.rows) continue;
        any_float |= is_float(m.type), all_float &= is_float(m.type);
        staged &= (m.type == WEIGHT_Q4 || is_usual_float(m)) && (!p->gated || m.type == p->matrices[0].type);
    }
    bool narrow = rows <= TILE_TOKENS || all_float || (p->gated && any_float);
    if (!staged) narrow ? launch_split<1, false>(b, p) : launch_split<4, false>(b, p);
    else if (narrow) launch_split<1, true>(b, p);
    else if (rows <= 2 * TILE_TOKENS || (KNOB / 10000 % 10 == 2 && rows <= 32)) launch_split<2, true>(b, p);
    else if (rows > 4 * TILE_TOKENS && KNOB / 10000 % 10 != 1 && fills_card<tall>(b, p)) launch_product<tall>(b, p);
    else launch_split<4, true>(b, p);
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
    start(b, &p);
}

void cuda_gated(backend *b, const op_gated *op) {
    product p;
    memset(&p, 0, sizeof p);
    p.in = op->in, p.gated = 1, p.out[0] = op->out;
    set_matrix(&p.matrices[0], op->gate), set_matrix(&p.matrices[1], op->up);
    start(b, &p);
}
