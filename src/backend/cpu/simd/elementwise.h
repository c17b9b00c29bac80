/* Vector kernels that pass once over their data. */
#pragma once

enum { GROUP_VECTORS = GROUP_COLS / LANES };

/* Lane i gets lane i ^ distance. */
INLINE floats f_swap(floats x, int distance) { return f_permute(x, lane_numbers() ^ i_all(distance)); }

INLINE float f_sum(floats x) {
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) x += f_swap(x, distance);
    return x[0];
}

INLINE float f_largest(floats x) {
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) x = f_max(x, f_swap(x, distance));
    return x[0];
}

/* e^x to about 2 ulp. Exactly zero below -80, so that no subnormal slows later arithmetic. */
INLINE floats f_exp(floats x) {
    floats clamped = f_min(f_all(88), f_max(f_all(-80), x));
    ints exponent = f_round(clamped * 1.44269504f);
    floats n = f_from_ints(exponent);
    floats r = f_negated_fma(n, f_all(1.42860682e-6f), f_negated_fma(n, f_all(0.693145752f), clamped));
    static const float series[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    floats sum = f_all(1.0f / 5040);
    EACH (i, 7) sum = f_fma(sum, r, f_all(series[i]));
    return f_unless_below(sum * as_floats(i_left(i_add(exponent, i_all(127)), 23)), x, f_all(-80));
}

static void normalize(float *out, const float *x, const float *weight, int n, float epsilon) {
    int whole = n - n % LANES;
    floats squares = f_all(0);
    for (int i = 0; i < whole; i += LANES) squares = f_fma(f_load(x + i), f_load(x + i), squares);
    float sum = f_sum(squares);
    for (int i = whole; i < n; i++) sum += x[i] * x[i];
    float factor = 1 / sqrtf(sum / (float)n + epsilon);
    if (weight)
        for (int i = 0; i < n; i++) out[i] = x[i] * factor * weight[i];
    else
        for (int i = 0; i < n; i++) out[i] = x[i] * factor;
}

INLINE void rotate_group(floats v[GROUP_VECTORS]) {
    UNROLL for (int step = 0; 1 << step < LANES; step++) {
        floats sign = as_floats(i_left(i_right(lane_numbers(), step), 31) | as_ints(f_all(1)));
        EACH (i, GROUP_VECTORS) v[i] = f_fma(v[i], sign, f_swap(v[i], 1 << step));
    }
    UNROLL for (int distance = 1; distance < GROUP_VECTORS; distance *= 2) {
        EACH (i, GROUP_VECTORS) {
            if (i & distance) continue;
            floats a = v[i], b = v[i + distance];
            v[i] = a + b;
            v[i + distance] = a - b;
        }
    }
    EACH (i, GROUP_VECTORS) v[i] *= 0.125f;
}

static void quantize_inputs(input_group *out, const float *x, const float *channel_scales, int groups) {
    for (int col = 0; col < groups * GROUP_COLS; col += GROUP_COLS, out += TILE_TOKENS) {
        floats v[GROUP_VECTORS], magnitude = f_all(0x1p-60f);
        EACH (i, GROUP_VECTORS) v[i] = f_load(x + col + i * LANES);
        if (channel_scales) {
            EACH (i, GROUP_VECTORS) v[i] *= f_load(channel_scales + col + i * LANES);
            rotate_group(v);
        }
        EACH (i, GROUP_VECTORS) magnitude = f_max(magnitude, f_max(v[i], -v[i]));
        float largest = f_largest(magnitude), scale = largest / 127;
        floats sixteens[4] = {0};
        EACH (i, GROUP_VECTORS) {
            ints codes = f_round(f_max(v[i] * (127 / largest), f_all(-127))); /* the max turns NaN into a code */
            i_store_bytes(out->codes + i * LANES, codes);
            sixteens[i * LANES / 16] += f_from_ints(codes);
        }
        out->scale = scale;
        int pairs[4][2]; /* the sums of the first two of every four codes, and of the last two */
        EACH (i, 4) {
            UNROLL for (int distance = 1; distance < LANES; distance *= 2) if (distance != 2) sixteens[i] +=
                f_swap(sixteens[i], distance);
            out->sums16[i] = (sixteens[i][0] + sixteens[i][2]) * scale;
            EACH (k, 2) pairs[i][k] = -8 * (int)sixteens[i][2 * k];
            out->starts16[i] = dot_start_from(pairs[i][0], pairs[i][1]);
        }
        EACH (i, 2) {
            out->sums32[i] = out->sums16[2 * i] + out->sums16[2 * i + 1];
            EACH (k, 2) pairs[i][k] = pairs[2 * i][k] + pairs[2 * i + 1][k];
            out->starts32[i] = dot_start_from(pairs[i][0], pairs[i][1]);
        }
        out->start64 = dot_start_from(pairs[0][0] + pairs[1][0], pairs[0][1] + pairs[1][1]);
    }
}

INLINE floats f_silu(floats x) { return x / (1.0f + f_exp(-x)); }

/* By Abramowitz and Stegun's 7.1.26, whose erfc is within 1.5e-7. */
INLINE floats f_gelu(floats x) {
    static const float halved_series[] = {-0.7265760135f, 0.7107068705f, -0.142248368f, 0.127414796f};
    floats size = f_max(x, -x), t = 1.0f / f_fma(size, f_all(0.231641888f), f_all(1)), sum = f_all(0.5307027145f);
    EACH (i, 4) sum = f_fma(sum, t, f_all(halved_series[i]));
    return f_negated_fma(size, sum * t * f_exp(x * x * -0.5f), f_max(x, f_all(0)));
}

INLINE floats f_activate(activation a, glu_terms t, floats gate, floats up) {
    if (a.kind == ACTIVATION_GELU) return f_gelu(gate);
    if (a.kind == ACTIVATION_CLAMP) return f_min(f_max(gate, f_all(a.least)), f_all(a.limit));
    if (a.kind == ACTIVATION_TANH_GELU) up = f_all(1);
    if (a.kind == ACTIVATION_SOFT_CAP) {
        floats decay = f_exp(gate * (-2 / a.limit));
        return (1.0f - decay) / (1.0f + decay) * a.limit;
    }
    if (a.limit > 0) {
        gate = f_min(gate, f_all(a.limit));
        up = f_max(f_min(up, f_all(a.limit)), f_all(-a.limit));
    }
    if (a.kind == ACTIVATION_SWIGLU) return f_silu(gate) * up;
    return gate / (1.0f + f_exp(-gate * (t.linear + t.cubic * gate * gate))) * (up + t.shift);
}

static void activate_all(activation a, float *gate, const float *up, int n) {
    glu_terms t = glu_terms_of(a);
    int whole = n - n % LANES;
    if (!up) up = gate;
    for (int i = 0; i < whole; i += LANES) f_store(gate + i, f_activate(a, t, f_load(gate + i), f_load(up + i)));
    if (whole == n) return;
    float last[2][LANES] = {0};
    size_t size = (size_t)(n - whole) * sizeof *gate;
    memcpy(last[0], gate + whole, size);
    memcpy(last[1], up + whole, size);
    f_store(last[0], f_activate(a, t, f_load(last[0]), f_load(last[1])));
    memcpy(gate + whole, last[0], size);
}

static void sigmoid_multiply(float *x, const float *gate, int n) {
    for (int i = 0; i < n; i += LANES) f_store(x + i, f_load(x + i) / (1.0f + f_exp(-f_load(gate + i))));
}

static float exponentiate(float *x, int n, float *largest) {
    floats top = f_load(x), sum = f_all(0);
    for (int i = LANES; i < n; i += LANES) top = f_max(top, f_load(x + i));
    top = f_all(*largest = f_largest(top));
    for (int i = 0; i < n; i += LANES) {
        floats weight = f_exp(f_load(x + i) - top);
        f_store(x + i, weight);
        sum += weight;
    }
    return f_sum(sum);
}

static void to_halves(half *out, const float *x, int n) {
    for (int i = 0; i < n; i += LANES)
        f_store_halves(out + i, f_max(f_min(f_load(x + i), f_all(HALF_MAX)), f_all(-HALF_MAX)));
}

static int first_above(const float *x, int first, int n, float bound) {
    for (; first + LANES <= n; first += LANES) {
        unsigned lanes = f_lanes_above(f_load(x + first), f_all(bound));
        if (lanes) return first + __builtin_ctz(lanes);
    }
    while (first < n && !(x[first] > bound)) first++;
    return first;
}

static uint32_t read_memory(const uint8_t *data, size_t size, int streams) {
    ints all = i_all(0);
    size_t part = size / (size_t)streams;
    for (size_t i = 0; i < part; i += 256) {
        for (const uint8_t *at = data + i; at < data + size; at += part) {
            UNROLL for (int line = 0; line < 256; line += 64) prefetch(at + line, PREFETCH_DISTANCE);
            UNROLL for (int j = 0; j < 256; j += VECTOR_BYTES) all ^= i_load(at + j);
        }
    }
    uint32_t lanes[LANES], result = 0;
    i_store(lanes, all);
    for (int i = 0; i < LANES; i++) result ^= lanes[i];
    return result;
}
