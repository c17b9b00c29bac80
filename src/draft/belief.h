/* A Gaussian belief about a few weights, which evidence sharpens and time blurs: a Kalman filter. */
#pragma once

enum { MAX_WEIGHTS = 24 };

typedef struct {
    int n;
    double mean[MAX_WEIGHTS], covariance[MAX_WEIGHTS][MAX_WEIGHTS];
} belief;

double belief_predict(const belief *b, const float *x);

/* Evidence comes in two steps: its curvature, `precision` times x x', and then the gradient of its log likelihood. */
void belief_sharpen(belief *b, const float *x, double precision);
void belief_move(belief *b, const float *gradient);

/* Gives back a share of the prior's uncertainty, so that old evidence fades. */
void belief_blur(belief *b, const belief *prior, double share);
