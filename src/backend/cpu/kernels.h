/* The CPU's inner loops: one table for each instruction set, chosen at run time.
 * Within one table, no result depends on how many tokens or rows a call is given. */
#pragma once

#include "backend/ops.h"
#include "base/error.h"
#include "base/half.h"
#include "base/prefetch.h"

enum { TILE_TOKENS = 8, TILE_COLS = MAX_BLOCK_COLS, MAX_LANES = 16 };

/* One token's group of inputs. They lie as [token / TILE_TOKENS][group][token % TILE_TOKENS]. */
typedef struct {
    int8_t codes[GROUP_COLS];
    float scale;
    /* For spans of so many columns: what cancels a zero of 8 in the weights' codes, in the form that this table's
     * accumulators start from; and for other offsets, the sums of the quantised values. */
    int32_t start64, starts32[2], starts16[4];
    float sums32[2], sums16[4];
} input_group;

enum { PREFETCH_DISTANCE = 4096, PREFETCH_STREAMS = 4 };
/* A window of one line for each stream makes them a single stream. */
enum { SPREAD_WINDOW = 64 << 10, SINGLE_STREAM_WINDOW = 64 * PREFETCH_STREAMS, SINGLE_STREAM_KIB = 12 };

/* Memory to fetch while computing: `step` more bytes for each group of columns. While one window is being read, a later
 * one is fetched from several places at once. */
typedef struct {
    uintptr_t at, stop; /* in the first of those places */
    size_t spacing;     /* between them */
    ptrdiff_t owed, step;
} lookahead;

/* A call covers one of a group's `parts`. */
static inline void prefetch_part(lookahead *ahead, unsigned parts) {
    for (ahead->owed += (ptrdiff_t)((size_t)ahead->step / parts); ahead->owed > 0;
         ahead->owed -= 64 * PREFETCH_STREAMS) {
        for (size_t stream = 0; stream < PREFETCH_STREAMS; stream++)
            prefetch(NULL, ahead->at + stream * ahead->spacing);
        ahead->at += 64;
        if (__builtin_expect(ahead->at < ahead->stop, 1)) continue;
        ahead->at += (PREFETCH_STREAMS - 1) * ahead->spacing;
        ahead->stop = ahead->at + ahead->spacing;
    }
}

/* `window` is a power of two. */
static inline lookahead lookahead_from(const void *base, size_t offset, size_t step, size_t window) {
    uintptr_t from = (uintptr_t)base + offset, rounded = ROUND_UP(from, 64 * PREFETCH_STREAMS);
    size_t within = rounded & (window - 1), spacing = window / PREFETCH_STREAMS;
    return (lookahead){.at = rounded - within + within / PREFETCH_STREAMS,
                       .stop = rounded - within + spacing,
                       .spacing = spacing,
                       .owed = -(ptrdiff_t)(rounded - from),
                       .step = (ptrdiff_t)step};
}

/* The window that suits this processor. On most, one stream of addresses does not fill the memory bus. Zen 5's own
 * prefetcher fills it, and several streams at once upset that. */
size_t best_prefetch_window(void);

typedef float panel_sums[PANEL_ROWS]; /* one token's outputs */

/* Some or all columns of a panel of an integer type. */
typedef struct {
    weight_type type;
    const uint8_t *blocks;
    int groups, all_groups; /* of these columns, and of a token's inputs */
    int sweep_tokens;       /* the most to take at a time */
    lookahead ahead;        /* its step is the size of a group of the panel */
} integer_panel;

typedef struct {
    weight_type type;
    int rows, cols;
    const uint8_t *data;
    const float *block_scales; /* of F8: those of these rows */
} float_panel;

/* c[row][0..width) += a[row][k] * b[k][0..width), for k = 0, 1, ... in turn. `width` is a multiple of MAX_LANES. */
typedef struct {
    float *c;
    const float *a;
    const void *b;
    int c_stride, a_stride, rows, depth, width;
    bool bytes; /* b is int8, and not f16 */
    /* Unless `next_step` is 0, as many lines as b has are fetched for later calls: from these places in turn, each of
     * which then moves on by so many bytes. */
    int next_step;
    const void *next[PREFETCH_STREAMS];
} half_matmul;

/* One token's step of the delta rule on a strip of DELTA_STRIP value dims, with the state as [key dim][DELTA_STRIP]:
 *     S = decay * from;  d = beta * (v - S'k);  to = S + k d';  out = to'q.     `to` may be `from`. */
enum { DELTA_STRIP = MAX_LANES };
typedef struct {
    const float *from;
    float *to, *out;
    const float *q, *k, *v;
    float decay, beta;
    int key_dim;
} delta_step;

typedef struct {
    /* out = x / rms(x) * weight; may work in place. `weight` may be NULL. */
    void (*normalize)(float *out, const float *x, const float *weight, int n, float epsilon);
    /* Scales and rotates (unless `channel_scales` is NULL) and rounds; writes out[0], out[TILE_TOKENS], ... */
    void (*quantize_inputs)(input_group *out, const float *x, const float *channel_scales, int groups);

    /* out[token] += the matmul, group by group. If there are several tokens, the first begins a tile of them. */
    void (*matmul_integers)(panel_sums *out, const integer_panel *weights, const input_group *x, int tokens);
    /* Puts `cols` columns of up to PANEL_ROWS plain rows into panel order; the last row stands in for missing ones. */
    void (*interleave)(uint8_t *panel_blocks, weight_type type, const uint8_t *plain, size_t row_bytes, int rows,
                       int cols);
    /* out[token][0..rows) = the matmul, for up to PANEL_ROWS rows of a float type and x[tokens][cols]. */
    void (*matmul_floats)(panel_sums *out, const float_panel *weights, const float *x, int tokens);

    /* gate = activate(a, gate, up), for any n. `up` may be NULL if the activation has none. */
    void (*activate_all)(activation a, float *gate, const float *up, int n);
    /* x *= sigmoid(gate); n is a multiple of MAX_LANES. */
    void (*sigmoid_multiply)(float *x, const float *gate, int n);
    /* x = exp(x - *largest); returns the sum. n is a multiple of MAX_LANES, and trailing -inf's change nothing. */
    float (*exponentiate)(float *x, int n, float *largest);
    void (*matmul_halves)(const half_matmul *p);
    /* As half_from_float; n is a multiple of MAX_LANES. */
    void (*to_halves)(half *out, const float *x, int n);

    /* The first place from `first` on where x is above `bound`, or n. */
    int (*first_above)(const float *x, int first, int n, float bound);

    /* out = silu(the sum over taps of weights[tap * stride + i] * x[tap][i]); n is a multiple of MAX_LANES. */
    void (*convolve)(float *out, const float *const x[CONV_TAPS], const float *weights, int stride, int n);
    void (*delta_rule)(const delta_step *step);

    /* The exclusive or of all 32-bit words, read as `streams` (1, 2 or 4) parts at once; size is a multiple of 1024. */
    uint32_t (*read_memory)(const uint8_t *data, size_t size, int streams);
} kernels;

/* The table of a file that has a function of each name. */
#define ALL_KERNELS                                                                                                    \
    (kernels) {                                                                                                        \
        normalize, quantize_inputs, matmul_integers, interleave, matmul_floats, activate_all, sigmoid_multiply,        \
            exponentiate, matmul_halves, to_halves, first_above, convolve, delta_rule, read_memory                     \
    }

/* Those of this architecture, from the plainest up. */
#if defined(WEFT_X86)
typedef enum { ISA_C, ISA_AVX2, ISA_AVX_VNNI, ISA_AVX512, ISA_AVX512_VNNI, N_ISAS } instruction_set;
#elif defined(WEFT_ARM)
typedef enum { ISA_C, ISA_NEON, ISA_NEON_I8MM, N_ISAS } instruction_set;
#else
typedef enum { ISA_C, N_ISAS } instruction_set;
#endif

typedef struct {
    const char *name;
    void (*fill)(kernels *k);
    float free_rows; /* as the backend has it */
} isa_entry;

extern const isa_entry isas[N_ISAS];

bool isa_is_present(instruction_set isa);
/* The best that this CPU has, within the cap in WEFT_CPU. */
bool isa_choose(instruction_set *isa, weft_error *err);
kernels kernels_for(instruction_set isa);

void kernels_fill_c(kernels *k);
void kernels_fill_avx2(kernels *k);
void kernels_fill_avx_vnni(kernels *k);
void kernels_fill_avx512(kernels *k);
void kernels_fill_avx512_vnni(kernels *k);
void kernels_fill_neon(kernels *k);
void kernels_fill_neon_i8mm(kernels *k);
