/* Dense products: which block does what, and in which shape of kernel. */
#include "backend/cuda/tiles.cuh"

struct product {
    activations in;
    matrix matrices[MAX_PRODUCTS];
    buffer *out[MAX_PRODUCTS];
    int end_block[MAX_PRODUCTS];
    int add, gated, n_rows, n_bands;
    float limit;
    const int32_t *wanted;
};

/* What a multiprocessor should hold, which bounds the registers. */
template <typename Block>
constexpr int RESIDENT_THREADS = Block::TEAMS == 1                   ? 256
                                 : Block::STAGED &&Block::TILES <= 2 ? 768
                                                                     : 512;

template <typename Block>
static __global__ void __launch_bounds__(Block::THREADS, RESIDENT_THREADS<Block> / Block::THREADS)
    multiply(ARGUMENT product p) {
    int i = 0;
    while (blockIdx.x >= p.end_block[i]) i++;
    const matrix &m = p.matrices[i];
    int number = blockIdx.x - (i ? p.end_block[i - 1] : 0), each = Block::tokens_for(m),
        spans = CEIL_DIV(p.n_rows, each);
    int first = number % spans * each, panel = number / spans * (p.gated ? Block::PANELS / 2 : Block::PANELS);
    int skipped = p.n_bands ? panel * PANEL_ROWS / (m.rows / p.n_bands) * p.n_rows : 0;
    tile_task t = {&m,
                   p.gated ? &p.matrices[1] : NULL,
                   panel,
                   {skipped + first, min(each, p.n_rows - first)},
                   floats_in(p.out[i]) - (size_t)skipped * m.rows,
                   m.rows,
                   p.add != 0,
                   p.limit};
    let_next_start();
    if (!first && !p.wanted && is_usual_float(m)) {
        int begin = Block::first_group(t) * GROUP_COLS, end = Block::end_group(t) * GROUP_COLS,
            row = Block::own_panel(t) * PANEL_ROWS;
        for (int last = min(row + PANEL_ROWS, m.rows); row < last; row++)
            prefetch((const uint16_t *)Block::own_matrix(t).data + (size_t)row * m.cols + begin, 2 * (end - begin));
    }
    await_inputs();
    if (p.wanted && !*p.wanted) return;
    shared_block<Block>().run(t, p.in);
}

template <typename Block> static int count_blocks(product *p) {
    int blocks = 0;
    for (int i = 0; i < (p->gated ? 1 : MAX_PRODUCTS); i++) {
        const matrix &m = p->matrices[i];
        p->end_block[i] = blocks +=
            CEIL_DIV(m.rows, PANEL_ROWS * Block::PANELS / (1 + p->gated)) * CEIL_DIV(p->n_rows, Block::tokens_for(m));
    }
    return blocks;
}

/* Blocks that start early would crowd onto the first multiprocessors to come free. Asking for more shared memory than
 * they need spreads them out. */
template <typename Block> static void launch_product(backend *b, product *p) {
    const gpu *g = (const gpu *)b;
    int blocks = count_blocks<Block>(p), each = CEIL_DIV(blocks, g->n_multiprocessors);
    int share = g->overlaps ? g->most_shared_bytes / (each + 1) + 1024 : 0;
    launch(b, multiply<Block>, blocks, Block::THREADS, *p, MAX((int)sizeof(Block), share));
}

/* Larger blocks read the inputs less often, if there are enough of them to go round. */
template <typename Block> static float blocks_each(backend *b, product *p) {
    return (float)count_blocks<Block>(p) / (float)((gpu *)b)->n_multiprocessors;
}

template <int TILES, bool STAGED> static void launch_split(backend *b, product *p) {
    typedef tile_block<TILES, SEGMENTS, 2, STAGED> pair;
    if (p->gated || (TILES > 2 && blocks_each<pair>(b, p) > 0.7f)) launch_product<pair>(b, p);
    else launch_product<tile_block<TILES, SEGMENTS, 1, STAGED>>(b, p);
}

static void start(backend *b, product *p) {
    typedef tile_block<8, 1, 4, true> tall;
    int rows = p->n_rows = multiply_rows(&p->in, p->n_bands);
    bool any_float = false, all_float = true, staged = true;
    for (const matrix &m : p->matrices) {
        if (!m.rows) continue;
        any_float |= is_float(m.type), all_float &= is_float(m.type);
        staged &= (m.type == WEIGHT_Q4 || is_usual_float(m)) && (!p->gated || m.type == p->matrices[0].type);
    }
    bool narrow = rows <= TILE_TOKENS || all_float || (p->gated && any_float);
    if (!staged) narrow ? launch_split<1, false>(b, p) : launch_split<4, false>(b, p);
    else if (narrow) launch_split<1, true>(b, p);
    else if (rows <= 2 * TILE_TOKENS) launch_split<2, true>(b, p);
    else if (rows > 4 * TILE_TOKENS && blocks_each<tall>(b, p) > 3.5f) launch_product<tall>(b, p);
    else launch_split<4, true>(b, p);
}

/* Field by field: a graph is patched wherever an argument's bytes differ, padding included. */
static void set_matrix(matrix *to, const matrix &m) {
    to->type = m.type, to->rows = m.rows, to->cols = m.cols;
    to->data = m.data, to->block_scales = m.block_scales, to->bias = m.bias;
}

void multiply_if(backend *b, const op_multiply *op, const int32_t *wanted) {
    product p;
    memset(&p, 0, sizeof p);
    p.in = op->in, p.add = op->add, p.n_bands = op->n_bands, p.wanted = wanted;
    /* Backwards: the small matrices come last, but their blocks take longest. */
    for (int i = 0; i < op->n_matrices; i++) {
        set_matrix(&p.matrices[op->n_matrices - 1 - i], op->matrices[i]);
        p.out[op->n_matrices - 1 - i] = op->out[i];
    }
    start(b, &p);
}

void cuda_multiply(backend *b, const op_multiply *op) { multiply_if(b, op, NULL); }

void cuda_gated(backend *b, const op_gated *op) {
    product p;
    memset(&p, 0, sizeof p);
    p.in = op->in, p.gated = 1, p.limit = op->limit, p.out[0] = op->out;
    set_matrix(&p.matrices[0], op->gate), set_matrix(&p.matrices[1], op->up);
    start(b, &p);
}
