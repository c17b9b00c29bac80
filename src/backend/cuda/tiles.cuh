/* A block's share of a product.
 *
 * Every row's sum is cut into SEGMENTS stretches of groups, which start from zero and are added in order. For a few
 * tokens each stretch has a team of warps of its own, and for many one team takes them in turn: the bits are the same.
 */
#pragma once

#include "backend/cuda/segments.cuh"

enum { SEGMENTS = 8, STAGING_BYTES = 80 << 10 /* consumer cards allow a block 99 KB */ };

DEVICE int segment_start(int groups, int segment) { return groups * segment / SEGMENTS; }

/* With a gate, the block's panels are the gate's and up's in turn. */
struct tile_task {
    const matrix *weights, *up; /* `up` is NULL without a gate */
    int first_panel;
    token_span tokens;
    float *out;
    int out_stride;
    bool add;
    float limit; /* as in op_gated */
};

DEVICE float gate(float x, float up, float limit) {
    return limit > 0 ? silu(fminf(x, limit)) * fmaxf(fminf(up, limit), -limit) : silu(x) * up;
}

/* There are TEAMS teams, SEGMENTS or one. A team has a warp for each of PANELS panels, times TILES tiles.
 * A STAGED block has code only for q4 and the usual floats; any other reads all types straight from memory. */
template <int TILES_, int TEAMS_, int PANELS_, bool STAGED_> struct tile_block {
    static constexpr int TILES = TILES_, TEAMS = TEAMS_, PANELS = PANELS_, THREADS = TEAMS * PANELS * WARP;
    static constexpr bool STAGED = STAGED_;
    struct stage {
        staged_panel panels[PANELS];
        staged_tile tiles[TILES];
    };
    static constexpr int STAGES = STAGED ? MIN(TILES > 4 ? 3 : 4, STAGING_BYTES / (TEAMS * sizeof(stage))) : 1,
                         ROUND_TILES = MIN(TILES, 2);

    union {
        stage stages[TEAMS][STAGES];
        float parts[TEAMS][PANELS][ROUND_TILES * TILE_TOKENS][PANEL_ROWS + 4];
    };

    /* A small float matrix beside large ones would hold them all up if its blocks had as many tokens. */
    static __host__ DEVICE int tokens_for(const matrix &m) { return (is_float(m.type) ? 1 : TILES) * TILE_TOKENS; }

    static DEVICE int team() { return warp_number() / PANELS; }
    static DEVICE int slot() { return warp_number() % PANELS; }
    static DEVICE const matrix &own_matrix(const tile_task &t) {
        return t.up && t.up->rows && slot() % 2 ? *t.up : *t.weights;
    }
    static DEVICE int panel_of(const tile_task &t, int slot) { return t.first_panel + (t.up ? slot / 2 : slot); }
    static DEVICE int own_panel(const tile_task &t) {
        return min(panel_of(t, slot()), (t.weights->rows - 1) / PANEL_ROWS);
    }
    static DEVICE int first_group(const tile_task &t) { return segment_start(groups_in(t.weights->cols), team()); }
    static DEVICE int end_group(const tile_task &t) {
        return segment_start(groups_in(t.weights->cols), team() + SEGMENTS / TEAMS);
    }

    template <int COUNT>
    static DEVICE void close_segment(lane_sums (&totals)[COUNT], lane_sums (&sums)[COUNT], float factor) {
        EACH (j, COUNT)
            EACH (i, 8)
                totals[j][i / 2][i % 2] = fmaf(sums[j][i / 2][i % 2], factor, totals[j][i / 2][i % 2]),
                                     sums[j][i / 2][i % 2] = 0;
    }

    DEVICE void add_staged(lane_sums (&totals)[TILES], const tile_task &t, const activations &in) {
        constexpr int OWN_TILES = CEIL_DIV(TILES, PANELS);
        int lane = lane_number(), member = slot(), begin = first_group(t), end = end_group(t);
        const uint8_t *weights =
            block_at<format<WEIGHT_Q4>>(own_matrix(t), own_panel(t), begin * GROUP_COLS) + 16 * lane;
        const uint8_t *records = (const uint8_t *)in.rounded + begin * RECORD_BYTES;
        unsigned codes[OWN_TILES], scales[OWN_TILES];
        EACH (j, OWN_TILES) {
            int first = (j * PANELS + member) * TILE_TOKENS, token = t.tokens.input(first + lane / 4);
            codes[j] = record_of(token, in.cols) + code_place(token, lane % 4 * 8);
            scales[j] = scale_place(t.tokens.input(first + lane % TILE_TOKENS), in.cols);
        }
        stage &s = stages[team()][0];
        staged_places places(s.panels[slot()], s.tiles[0]);
        unsigned words_to = shared_address(&s.panels[slot()].words[0][lane ^ lane / 8 * 2]);
        unsigned codes_to = shared_address(&s.tiles[member].codes[lane]),
                 scales_to = shared_address(&s.tiles[member].scales[lane % TILE_TOKENS]);
        uint64_t policy = read_once_policy();
        int left = end - begin, barrier = 1 + team(), segment = 0, boundary = segment_start(end, 1);
        auto fetch = [&](bool any, unsigned offset) {
            EACH (half, 2)
                if (any) fetch_once(words_to + offset + 512 * half, weights + 512 * half, policy);
            if (any && lane < 4) fetch_once(words_to + offset + 1024, weights + 1024, policy);
            weights += format<WEIGHT_Q4>::BYTES;
            EACH (j, OWN_TILES) {
                bool own = any && (PANELS <= TILES || member < TILES);
                if (own) fetch_small<16>(codes_to + offset + j * PANELS * sizeof(staged_tile), records + codes[j]);
                if (own && lane < TILE_TOKENS)
                    fetch_small<4>(scales_to + offset + j * PANELS * sizeof(staged_tile), records + scales[j]);
            }
            records += RECORD_BYTES;
            end_fetches();
        };
        EACH (i, STAGES - 1) fetch(i < left, i * sizeof(stage));
        lane_sums sums[TILES] = {};
        while (left > 0) {
            EACH (at, STAGES) {
                if (at && left <= 0) break;
                await_fetches<STAGES - 2>();
                if (PANELS == 1) __syncwarp();
                else if (TEAMS == 1) __syncthreads();
                else asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(PANELS * WARP) : "memory");
                fetch(left >= STAGES, (at + STAGES - 1) % STAGES * sizeof(stage));
                while (TEAMS == 1 && end - left == boundary)
                    close_segment(totals, sums, 0.0625f), boundary = segment_start(end, ++segment + 1);
                add_q4_group(sums, places, at * sizeof(stage));
                left--;
            }
        }
        close_segment(totals, sums, 0.0625f);
        __syncthreads(); /* the parts overwrite the stages */
    }

    static DEVICE void add_float_segments(lane_sums (&totals)[1], const tile_task &t, const activations &in) {
        const matrix &m = own_matrix(t);
        const float *x = row_in(in.floats, t.tokens.input(lane_number() / 4), in.cols);
#pragma unroll 1
        for (int segment = team(); segment < SEGMENTS; segment += TEAMS) {
            int begin = segment_start(groups_in(m.cols), segment), end = segment_start(groups_in(m.cols), segment + 1);
            lane_sums sums[1] = {};
            if (STAGED || is_usual_float(m)) add_usual_floats(*sums, m, own_panel(t), x, begin, end);
            else add_floats(*sums, m, own_panel(t), x, begin, end);
            close_segment(totals, sums, 1);
        }
    }

    static DEVICE void add_any(lane_sums (&sums)[TILES], const tile_task &t, const activations &in) {
        const matrix &m = own_matrix(t);
#define INTEGER_CASE(TYPE, ...)                                                                                        \
    case WEIGHT_##TYPE:                                                                                                \
        return add_integers<format<WEIGHT_##TYPE>>(sums, m, own_panel(t), in, t.tokens, first_group(t), end_group(t));
        switch (m.type) {
            EACH_INTEGER_TYPE(INTEGER_CASE)
        default:
            if constexpr (TILES == 1) add_float_segments(sums, t, in);
        }
    }

    DEVICE float total(const matrix &m, int member, int token, int row) const {
        float sum = 0;
        EACH (i, TEAMS) sum += parts[i][member][token][row % PANEL_ROWS];
        return m.bias ? sum + floats_in(m.bias)[row] : sum;
    }

    template <int COUNT> DEVICE void store(const lane_sums (&sums)[COUNT], const tile_task &t) {
        constexpr int TOKENS = MIN(COUNT, ROUND_TILES) * TILE_TOKENS;
        UNROLL for (int first = 0; first < COUNT; first += ROUND_TILES) {
            if (first) __syncthreads();
            EACH (i, TOKENS / 4) {
                const lane_sums &s = sums[first + i / 2];
                float *to = parts[team()][slot()][i / 2 * TILE_TOKENS + lane_number() % 4 * 2 + i % 2];
                ((float4 *)to)[lane_number() / 4] = {s[0][i % 2], s[1][i % 2], s[2][i % 2], s[3][i % 2]};
            }
            __syncthreads();
            int step = t.up ? 2 : 1;
            for (int i = warp_number() * step; i < TOKENS * PANELS; i += TEAMS * PANELS * step) {
                int member = i % PANELS, row = panel_of(t, member) * PANEL_ROWS + lane_number();
                int token = first * TILE_TOKENS + i / PANELS;
                if (row >= t.weights->rows || token >= t.tokens.count) continue;
                float x = total(*t.weights, member, i / PANELS, row),
                      *out = t.out + (size_t)t.tokens.output(token) * t.out_stride + row;
                if constexpr (PANELS > 1)
                    if (t.up)
                        x = t.up->rows ? gate(x, total(*t.up, member + 1, i / PANELS, row), t.limit)
                                       : x * ((1 + erff(x * (float)M_SQRT1_2)) / 2);
                /* The only thread to add there, which so need not wait for the old value. */
                if (t.add) atomicAdd(out, x);
                else *out = x;
            }
        }
    }

    DEVICE void run(const tile_task &t, const activations &in) {
        if ((STAGED || TILES > 1) && is_float(t.weights->type)) {
            lane_sums sums[1] = {};
            add_float_segments(sums, t, in);
            return store(sums, t);
        }
        lane_sums sums[TILES] = {};
        if constexpr (STAGED) add_staged(sums, t, in);
        else add_any(sums, t, in);
        store(sums, t);
    }
};
