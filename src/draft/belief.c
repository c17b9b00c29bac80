#include "draft/belief.h"

static double dot(const double *a, const float *b, int n) {
    double sum = 0;
    for (int i = 0; i < n; i++) sum += a[i] * b[i];
    return sum;
}

double belief_predict(const belief *b, const float *x) { return dot(b->mean, x, b->n); }

void belief_sharpen(belief *b, const float *x, double precision) {
    double spread[MAX_WEIGHTS];
    for (int i = 0; i < b->n; i++) spread[i] = dot(b->covariance[i], x, b->n);
    double factor = precision / (1 + precision * dot(spread, x, b->n));
    for (int i = 0; i < b->n; i++)
        for (int j = 0; j < b->n; j++) b->covariance[i][j] -= spread[i] * spread[j] * factor;
}

void belief_move(belief *b, const float *gradient) {
    for (int i = 0; i < b->n; i++) b->mean[i] += dot(b->covariance[i], gradient, b->n);
}

void belief_blur(belief *b, const belief *prior, double share) {
    for (int i = 0; i < b->n; i++)
        for (int j = 0; j < b->n; j++) b->covariance[i][j] += share * (prior->covariance[i][j] - b->covariance[i][j]);
}
