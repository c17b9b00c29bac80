/* The decoders of ggml's block types, for the table in weights.c. */
#pragma once

#include "quant/weights.h"

/* What the four bits of these types stand for, as unsigned codes: the true value plus the type's zero. */
enum { IQ4_ZERO = 128, MXFP4_ZERO = 12 };
extern const uint8_t iq4_codes[16], mxfp4_codes[16];

block_decoder decode_q4_0, decode_q4_1, decode_q5_0, decode_q5_1, decode_q8_0, decode_q2_k, decode_q3_k, decode_q4_k,
    decode_q5_k, decode_q6_k, decode_iq4_nl, decode_iq4_xs, decode_mxfp4;
