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
};

/* There are TEAMS teams, SEGMENTS or one. A team has a warp for each of PANELS panels and SPANS runs of TILES tiles.
 * A STAGED block has code only for q4 and the usual floats; any other reads all types straight from memory. */
template <int TILES_, int TEAMS_, int PANELS_, int SPANS, bool STAGED_> struct tile_block {
    static constexpr int TILES = TILES_, TEAMS = TEAMS_, PANELS = PANELS_, MEMBERS = PANELS * SPANS,
                         THREADS = TEAMS * MEMBERS * WARP;
    static constexpr bool STAGED = STAGED_;
    struct stage {
        staged_panel panels[PANELS];
        staged_tile tiles[SPANS * TILES];
    };
    static constexpr int STAGES = STAGED ? MIN(4, STAGING_BYTES / (TEAMS * sizeof(stage))) : 1,
                         ROUND_TILES = MIN(TILES, 2);

    union {
        stage stages[TEAMS][STAGES];
        float parts[TEAMS][MEMBERS][ROUND_TILES * TILE_TOKENS][PANEL_ROWS + 4];
    };

    /* A small float matrix beside large ones would hold them all up if its blocks had as many tokens. */
    static __host__ DEVICE int tokens_for(const matrix &m) {
        return SPANS * (is_float(m.type) ? 1 : TILES) * TILE_TOKENS;
    }

    static DEVICE int team() { return warp_number() / MEMBERS; }
    static DEVICE int slot() { return warp_number() % PANELS; }
    static DEVICE int span() { return warp_number() % MEMBERS / PANELS; }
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

    template <int COUNT> static DEVICE void close_segment(lane_sums (&totals)[COUNT], lane_sums (&sums)[COUNT]) {
        EACH (j, COUNT)
            EACH (i, 8) totals[j][i / 2][i % 2] += sums[j][i / 2][i % 2], sums[j][i / 2][i % 2] = 0;
    }

    DEVICE void add_staged(lane_sums (&totals)[TILES], const tile_task &t, const activations &in) {
        constexpr int OWN_TILES = CEIL_DIV(SPANS * TILES, MEMBERS);
        int lane = lane_number(), member = warp_number() % MEMBERS, begin = first_group(t), end = end_group(t);
        const uint8_t *weights =
            block_at<format<WEIGHT_Q4>>(own_matrix(t), own_panel(t), begin * GROUP_COLS) + 16 * lane;
        const uint8_t *records = (const uint8_t *)in.rounded + begin * RECORD_BYTES;
        unsigned codes_at[OWN_TILES], scale_at[OWN_TILES];
        EACH (j, OWN_TILES) {
            int first = (j * MEMBERS + member) * TILE_TOKENS, token = t.tokens.input(first + lane / 4);
            codes_at[j] = record_of(token, in.cols) + code_place(token, lane % 4 * 8);
            scale_at[j] = scale_place(t.tokens.input(first + lane % TILE_TOKENS), in.cols);
        }
        stage *ring = stages[team()];
        uint64_t policy = read_once_policy();
        auto fetch = [&](int group, stage &s) {
            if (group < end) {
                staged_panel &p = s.panels[slot()];
                EACH (half, 2)
                    if (SPANS == 1 || span() == half)
                        fetch_once(&p.words[half][lane ^ lane / 8 * 2], weights + 512 * half, policy);
                if (lane < 4 && !span()) fetch_once(&p.scales[2 * lane], weights + 1024, policy);
                EACH (j, OWN_TILES) {
                    if (j * MEMBERS + member >= SPANS * TILES) break;
                    fetch_small<16>(&s.tiles[j * MEMBERS + member].codes[lane], records + codes_at[j]);
                    if (lane < TILE_TOKENS)
                        fetch_small<4>(&s.tiles[j * MEMBERS + member].scales[lane], records + scale_at[j]);
                }
                weights += format<WEIGHT_Q4>::BYTES, records += RECORD_BYTES;
            }
            end_fetches();
        };
        EACH (i, STAGES - 1) fetch(begin + i, ring[i]);
        lane_sums sums[TILES] = {};
        int segment = 0;
#pragma unroll 1
        for (int group = begin, at = 0; group < end; group++, at = at == STAGES - 1 ? 0 : at + 1) {
            await_fetches<STAGES - 2>();
            if (MEMBERS == 1) __syncwarp();
            else asm volatile("bar.sync %0, %1;" ::"r"(1 + team()), "n"(MEMBERS * WARP) : "memory");
            fetch(group + STAGES - 1, ring[at ? at - 1 : STAGES - 1]);
            for (; TEAMS == 1 && group == segment_start(end, segment + 1); segment++) close_segment(totals, sums);
            add_q4_group(sums, ring[at].panels[slot()], ring[at].tiles + span() * TILES);
        }
        close_segment(totals, sums);
        __syncthreads(); /* the parts overwrite the stages */
    }

    static DEVICE void add_float_segments(lane_sums (&totals)[1], const tile_task &t, const activations &in) {
        const matrix &m = own_matrix(t);
        const float *x = row_in(in.floats, t.tokens.input(span() * TILE_TOKENS + lane_number() / 4), in.cols);
#pragma unroll 1
        for (int segment = team(); segment < SEGMENTS; segment += TEAMS) {
            int begin = segment_start(groups_in(m.cols), segment), end = segment_start(groups_in(m.cols), segment + 1);
            lane_sums sums[1] = {};
            if (STAGED || is_usual_float(m)) add_floats<true>(*sums, m, own_panel(t), x, begin, end);
            else add_floats<false>(*sums, m, own_panel(t), x, begin, end);
            close_segment(totals, sums);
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
                float *to = parts[team()][warp_number() % MEMBERS][i / 2 * TILE_TOKENS + lane_number() % 4 * 2 + i % 2];
                ((float4 *)to)[lane_number() / 4] = {s[0][i % 2], s[1][i % 2], s[2][i % 2], s[3][i % 2]};
            }
            __syncthreads();
            int step = t.up ? 2 : 1;
            for (int i = warp_number() * step; i < TOKENS * MEMBERS; i += TEAMS * MEMBERS * step) {
                int member = i % MEMBERS, row = panel_of(t, member % PANELS) * PANEL_ROWS + lane_number();
                int token = (member / PANELS * COUNT + first) * TILE_TOKENS + i / MEMBERS;
                if (row >= t.weights->rows || token >= t.tokens.count) continue;
                float x = total(*t.weights, member, i / MEMBERS, row),
                      *out = t.out + (size_t)t.tokens.output(token) * t.out_stride + row;
                if constexpr (PANELS > 1)
                    if (t.up)
                        x = t.up->rows ? silu(x) * total(*t.up, member + 1, i / MEMBERS, row)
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
