/* Gated DeltaNet's convolution and recurrence. A lane is a value dim, so no sum crosses lanes. */
#pragma once

static void convolve(float *out, const float *const x[CONV_TAPS], const float *weights, int stride, int n) {
    for (int i = 0; i < n; i += LANES) {
        floats sum = f_all(0);
        EACH (tap, CONV_TAPS) sum = f_fma(f_load(weights + tap * stride + i), f_load(x[tap] + i), sum);
        f_store(out + i, f_silu(sum));
    }
}

static void delta_rule(const delta_step *step) {
    /* Sums over key dims run in CHAINS interleaved parts, to hide the latency of FMA. */
    enum { V = DELTA_STRIP / LANES, CHAINS = 8 / V };
    const delta_step s = *step;
    floats sums[CHAINS][V], change[V], decay = f_all(s.decay);
    EACH (c, CHAINS)
        EACH (v, V) sums[c][v] = f_all(0);
    for (int k = 0; k < s.key_dim; k += CHAINS)
        EACH (c, CHAINS)
            EACH (v, V)
                sums[c][v] = f_fma(f_load(s.from + (k + c) * DELTA_STRIP + v * LANES), f_all(s.k[k + c]), sums[c][v]);
    EACH (v, V) {
        EACH (c, CHAINS - 1) sums[0][v] += sums[c + 1][v];
        change[v] = f_negated_fma(decay, sums[0][v], f_load(s.v + v * LANES)) * s.beta;
        EACH (c, CHAINS) sums[c][v] = f_all(0);
    }
    for (int k = 0; k < s.key_dim; k += CHAINS) {
        EACH (c, CHAINS)
            EACH (v, V) {
                int at = (k + c) * DELTA_STRIP + v * LANES;
                floats state = f_fma(f_all(s.k[k + c]), change[v], f_load(s.from + at) * decay);
                f_store(s.to + at, state);
                sums[c][v] = f_fma(state, f_all(s.q[k + c]), sums[c][v]);
            }
    }
    EACH (v, V) {
        EACH (c, CHAINS - 1) sums[0][v] += sums[c + 1][v];
        f_store(s.out + v * LANES, sums[0][v]);
    }
}
