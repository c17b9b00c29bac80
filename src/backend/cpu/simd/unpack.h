/* How each integer type gives its codes and scales, for LANES rows at once. A word of a lane holds four neighbouring
 * columns. quant/gguf_blocks.c explains the layouts. */
#pragma once

#include "quant/gguf_blocks.h"

/* The fields of `size` bytes at byte `at` of the block. */
INLINE const uint8_t *fields(place p, int at, int size) { return p.words - (4 - size) * p.first + at * PANEL_ROWS; }
INLINE ints field_word(place p, int at) { return i_load(fields(p, at, 4)); }
INLINE floats field_half(place p, int at) { return f_load_halves(fields(p, at, 2)); }

/* For a field that has a byte for every so many columns: where the part for p.col lies. */
INLINE place within(place p, unsigned cols_per_byte) {
    p.words += p.col / cols_per_byte * PANEL_ROWS;
    return p;
}

INLINE void put_scale(place p, int span, floats scale) { f_store(&p.tile->scale[span][p.first], scale); }

INLINE void put_scale_and_offset(place p, int span, floats scale, floats offset) {
    put_scale(p, span, scale);
    f_store(&p.tile->offset[span][p.first], offset);
}

INLINE void put_scale_and_zero(place p, int span, floats scale, float zero) {
    put_scale_and_offset(p, span, scale, scale * zero);
}

/* `count` bits of every byte, moved from bit `from` to bit `to`. */
INLINE ints moved_bits(ints x, int from, int to, int count) {
    if (from != to) x = from > to ? i_right(x, from - to) : i_left(x, to - from);
    return x & i_all((int32_t)(0x01010101u * ((1u << count) - 1) << to));
}

INLINE floats byte_as_float(ints x, int byte) {
    if (byte == 0) return f_from_ints(x & i_all(255));
    return f_from_ints(byte == 3 ? i_right(x, 24) : lane_shuffle(x, 0x80808000u + (uint32_t)byte));
}

/* scale * (byte - zero), which needs no rounding. */
INLINE floats scaled_byte(floats scale, ints x, int byte, float zero) {
    return f_fma(byte_as_float(x, byte), scale, scale * -zero);
}

/* Codes of 8 bits are signed or unsigned, as the instruction set prefers. */
INLINE ints flipped_if(bool flip, ints codes) { return codes ^ i_all(flip ? (int32_t)0x80808080u : 0); }
INLINE ints from_unsigned(ints codes) { return flipped_if(SIGNED_BYTES, codes); }
INLINE ints from_signed(ints codes) { return flipped_if(!SIGNED_BYTES, codes); }

/* `expression` for the four columns from `c` on, with c = col and c = col + 4. */
#define FOR_BOTH_WORDS(expression)                                                                                     \
    eight_codes both;                                                                                                  \
    for (int word = 0, c = col; word < 2; word++, c += 4) both.words[word] = (expression);                             \
    return both

INLINE eight_codes both_nibbles(ints packed) { return (eight_codes){{nibbles(packed, 0), nibbles(packed, 1)}}; }

INLINE eight_codes looked_up(ints table, eight_codes indices) {
    return (eight_codes){{byte_look_up(table, indices.words[0]), byte_look_up(table, indices.words[1])}};
}

/* ---- Our own types ---- */

INLINE eight_codes codes_q4(place p, int col) { return both_nibbles(field_word(p, col / 2)); }
INLINE eight_codes codes_q8(place p, int col) { FOR_BOTH_WORDS(from_unsigned(field_word(p, c))); }

/* ---- GGUF's blocks of 32 ---- */

/* Sixteen bytes hold the first 16 columns in their low halves. */
INLINE ints split_nibbles(place p, int at, int col) { return nibbles(field_word(p, at + col % 16), col % 32 / 16); }

/* Every byte gets the four high bits of its word, and looks at its own. */
INLINE ints five_bits(place p, int at, int col) {
    ints flags = lane_shuffle(i_right(field_word(p, at), col % 8), 0x01010101u * (uint32_t)(col % 32 / 8));
    return byte_add_where(split_nibbles(p, at + 4, col), 16, flags, i_all(0x08040201));
}

INLINE ints iq4_table(void) { return from_unsigned(i_repeat(iq4_codes)); }
/* Moved to a zero of 16, which other types have too. */
INLINE ints fp4_table(void) { return i_add(i_repeat(mxfp4_codes), i_all(0x01010101 * (16 - MXFP4_ZERO))); }

INLINE eight_codes codes_q4_0(place p, int col) { FOR_BOTH_WORDS(split_nibbles(p, c / 32 * 18 + 2, c)); }
INLINE eight_codes codes_q4_1(place p, int col) { FOR_BOTH_WORDS(split_nibbles(p, c / 32 * 20 + 4, c)); }
INLINE eight_codes codes_q5_0(place p, int col) { FOR_BOTH_WORDS(five_bits(p, c / 32 * 22 + 2, c)); }
INLINE eight_codes codes_q5_1(place p, int col) { FOR_BOTH_WORDS(five_bits(p, c / 32 * 24 + 4, c)); }
INLINE eight_codes codes_q8_0(place p, int col) {
    FOR_BOTH_WORDS(from_signed(field_word(p, c / 32 * 34 + 2 + c % 32)));
}
INLINE eight_codes codes_iq4_nl(place p, int col) { return looked_up(iq4_table(), codes_q4_0(p, col)); }

INLINE eight_codes codes_mxfp4(place p, int col) {
    FOR_BOTH_WORDS(byte_look_up(fp4_table(), split_nibbles(p, c / 32 * 17 + 1, c)));
}

INLINE eight_codes codes_fp4(place p, int col) {
    eight_codes alternate = both_nibbles(field_word(p, col / 32 * 17 + col % 32 / 2));
    FOR_BOTH_WORDS(
        byte_look_up(fp4_table(), lane_shuffle(alternate.words[0], 0x80018000u + 0x02020202u * (uint32_t)word) |
                                      lane_shuffle(alternate.words[1], 0x01800080u + 0x02020202u * (uint32_t)word)));
}

INLINE void scales_q4_1(place p, int span) { put_scale_and_offset(p, span, field_half(p, 0), -field_half(p, 2)); }

INLINE void put_exponent(place p, int span, int at) {
    floats power = f_max(as_floats(i_left(i_load_u8(fields(p, at, 1)), 23)), f_all(0x1p-127f));
    put_scale(p, span, power * 0.5f);
}

INLINE void scales_mxfp4(place p, int span) { put_exponent(p, span, 0); }
INLINE void scales_fp4(place p, int span) { put_exponent(p, span, 16); }

/* ---- GGUF's blocks of 256 ---- */

INLINE eight_codes codes_q2_k(place p, int col) {
    FOR_BOTH_WORDS(byte_bits(field_word(within(p, 4), 16 + c % 32), c / 32 * 2, 2));
}

INLINE void scales_q2_k(place p, int span) {
    floats scale = field_half(p, 80), offset = field_half(p, 82);
    EACH (word, 4) {
        ints both = field_word(p, 4 * word), scales = nibbles(both, 0), offsets = nibbles(both, 1);
        EACH (i, 4)
            put_scale_and_offset(p, span++, scale * byte_as_float(scales, i), offset * byte_as_float(offsets, i));
    }
}

/* Of a field in which each 32 columns have one bit of every byte: the bits for `col`, moved to bit `to`. */
INLINE ints bit_plane(place p, int at, int col, int to) {
    return moved_bits(i_right(field_word(p, at + col % 32), (int)p.col / 32), col / 32, to, 1);
}

/* Eight times the codes, whose zero is then that of Q6_K. */
INLINE eight_codes codes_q3_k(place p, int col) {
    FOR_BOTH_WORDS(moved_bits(field_word(within(p, 4), 32 + c % 32), c / 32 * 2, 3, 2) | bit_plane(p, 0, c, 5));
}

INLINE void scales_q3_k(place p, int span) {
    floats scale = field_half(p, 108) * 0.125f;
    ints low[] = {field_word(p, 96), field_word(p, 100)}, high = field_word(p, 104);
    EACH (word, 4) {
        ints scales = nibbles(low[word % 2], word / 2) | moved_bits(high, 2 * word, 4, 2);
        EACH (i, 4) put_scale(p, span++, scaled_byte(scale, scales, i, 32));
    }
}

INLINE eight_codes codes_q4_k(place p, int col) {
    FOR_BOTH_WORDS(nibbles(field_word(within(p, 2), 16 + c % 32), c / 32));
}

INLINE eight_codes codes_q5_k(place p, int col) {
    FOR_BOTH_WORDS(nibbles(field_word(within(p, 2), 48 + c % 32), c / 32) | bit_plane(p, 16, c, 4));
}

INLINE void scales_q4_k(place p, int span) {
    floats scale = field_half(p, 0), offset = field_half(p, 2);
    ints shared = field_word(p, 12), factors[2][2];
    EACH (k, 2) {
        ints own = field_word(p, 4 + 4 * k);
        factors[k][0] = byte_bits(own, 0, 6);
        factors[k][1] = nibbles(shared, k) | moved_bits(own, 6, 4, 2);
    }
    EACH (i, 8)
        put_scale_and_offset(p, span++, scale * byte_as_float(factors[0][i / 4], i % 4),
                             offset * byte_as_float(factors[1][i / 4], i % 4));
}

INLINE eight_codes codes_q6_k(place p, int col) {
    FOR_BOTH_WORDS(nibbles(field_word(within(p, 2), c % 64), c / 64) |
                   moved_bits(field_word(within(p, 4), 128 + c % 32), c / 32 * 2, 4, 2));
}

INLINE void scales_q6_k(place p, int span) {
    floats scale = field_half(p, 208);
    EACH (word, 4) {
        ints scales = flipped_if(true, field_word(p, 192 + 4 * word));
        EACH (i, 4) put_scale(p, span++, scaled_byte(scale, scales, i, 128));
    }
}

INLINE eight_codes codes_iq4_xs(place p, int col) {
    FOR_BOTH_WORDS(byte_look_up(iq4_table(), split_nibbles(within(p, 2), 8 + c / 32 * 16, c)));
}

INLINE void scales_iq4_xs(place p, int span) {
    floats scale = field_half(p, 0);
    ints high = i_left(i_load_u16(fields(p, 2, 2)), 4), low = field_word(p, 4);
    EACH (i, 8) {
        ints sub_scale = (i_right(low, 4 * i) & i_all(15)) | (i_right(high, 2 * i) & i_all(48));
        put_scale(p, span++, f_fma(f_from_ints(sub_scale), scale, scale * -32.0f));
    }
}

/* ---- GGUF's blocks that pick from a grid ---- */

/* `count` bits of every lane, from bit `first` on. */
INLINE ints lane_bits(ints x, int first, int count) {
    if (first) x = i_right(x, first);
    if (first + count < 32) x &= i_all((1 << count) - 1);
    return x;
}

/* Seven signs, each in the lowest bit of its column's nibble. The matmul's four copies do not overlap. */
INLINE ints seven_signs(ints x, int first) { return i_times(lane_bits(x, first, 7), 0x00204081) & i_all(0x01111111); }

/* The top nibble of this matmul is the sum of all nibbles. */
INLINE ints even_signs(ints x, int first) {
    ints seven = seven_signs(x, first);
    return seven | (i_times(seven, 0x11111111) & i_all(0x10000000));
}

INLINE ints eight_signs(ints x, int first) { return seven_signs(x, first) | i_left(lane_bits(x, first + 7, 1), 28); }

/* The entries for the byte at `at`, within a field that begins at byte 2 of the block. */
INLINE ints grid_entries(place p, const uint32_t *grid, int32_t used, int at) {
    return i_gather_by_bytes(grid, used, fields(p, at - (at - 2) % 4, 4), (at - 2) % 4);
}

INLINE eight_codes grid_codes(ints packed, const uint8_t *codes) {
    return looked_up(i_repeat(codes), both_nibbles(packed));
}

INLINE floats odd_scale(floats scale, ints x, int first, int bits) {
    return f_fma(f_from_ints(lane_bits(x, first, bits)), scale + scale, scale);
}

INLINE eight_codes codes_iq2_xxs(place p, int col) {
    int part = col / 32, i = col % 32 / 8;
    ints signs = even_signs(field_word(within(p, 4), 6 + 8 * part), 7 * i);
    return grid_codes(grid_entries(within(p, 4), iq2_xxs_grid, IQ2_GRID_BITS, 2 + 8 * part + i) | signs, iq2_codes);
}

INLINE void scales_iq2_xxs(place p, int span) {
    floats scale = field_half(p, 0) * 0.125f;
    EACH (part, 8) put_scale_and_zero(p, span++, odd_scale(scale, field_word(p, 6 + 8 * part), 28, 4), IQ2_ZERO);
}

INLINE eight_codes codes_iq2_xs(place p, int col) {
    ints both = field_word(within(p, 4), 2 + col / 16 * 4);
    int first = col % 16 * 2;
    return grid_codes(i_gather(iq2_xs_grid, lane_bits(both, first, 9)) | even_signs(both, first + 9), iq2_codes);
}

INLINE eight_codes codes_iq2_s(place p, int col) {
    int part = col / 32, i = col % 32 / 8;
    ints low = field_word(within(p, 8), 2 + 4 * part), signs = field_word(within(p, 8), 34 + 4 * part);
    ints index = lane_bits(low, 8 * i, 8) | i_left(lane_bits(field_word(within(p, 32), 66), 8 * part + 2 * i, 2), 8);
    return grid_codes(i_gather(iq2_s_grid, index) | eight_signs(signs, 8 * i), iq2_codes);
}

INLINE void put_iq2_scales(place p, int span, int at) {
    floats scale = field_half(p, 0) * 0.125f;
    EACH (i, 16) put_scale_and_zero(p, span++, odd_scale(scale, field_word(p, at + i / 8 * 4), i % 8 * 4, 4), IQ2_ZERO);
}

INLINE void scales_iq2_xs(place p, int span) { put_iq2_scales(p, span, 66); }
INLINE void scales_iq2_s(place p, int span) { put_iq2_scales(p, span, 74); }

INLINE eight_codes codes_iq3_xxs(place p, int col) {
    int part = col / 32, i = col % 32 / 8;
    ints packed = even_signs(field_word(within(p, 8), 66 + 4 * part), 7 * i);
    EACH (k, 2) packed |= i_left(grid_entries(within(p, 4), iq3_xxs_grid, IQ3_GRID_BITS, 2 + col / 4 + k), 4 * k);
    return grid_codes(packed, iq3_xxs_codes);
}

INLINE void scales_iq3_xxs(place p, int span) {
    floats scale = field_half(p, 0) * 0.25f;
    EACH (part, 8) put_scale_and_zero(p, span++, odd_scale(scale, field_word(p, 66 + 4 * part), 28, 4), IQ3_XXS_ZERO);
}

INLINE eight_codes codes_iq3_s(place p, int col) {
    int part = col / 32, i = col % 32 / 8;
    ints low = field_word(within(p, 4), 2 + col / 16 * 4), high = field_word(within(p, 32), 66);
    ints packed = eight_signs(field_word(within(p, 8), 74 + 4 * part), 8 * i);
    EACH (k, 2) {
        ints index = lane_bits(low, i % 2 * 16 + 8 * k, 8) | i_left(lane_bits(high, col / 4 + k, 1), 8);
        packed |= i_left(i_gather(iq3_s_grid, index), 4 * k);
    }
    return grid_codes(packed, iq3_s_codes);
}

INLINE void scales_iq3_s(place p, int span) {
    floats scale = field_half(p, 0);
    EACH (part, 8) put_scale_and_zero(p, span++, odd_scale(scale, field_word(p, 106), 4 * part, 4), IQ3_S_ZERO);
}

/* Each nibble gets a one, unless that bit of `rest` says that the shift is downward. */
INLINE eight_codes iq1_codes(ints low, ints rest, int first_high_bit, int shift_bit) {
    ints shifts = i_times(lane_bits(~rest, shift_bit, 1), 0x11111111);
    return both_nibbles(i_gather(iq1_s_grid, low | i_left(lane_bits(rest, first_high_bit, 3), 8)) | shifts);
}

INLINE eight_codes codes_iq1_s(place p, int col) {
    int part = col / 32, i = col % 32 / 8;
    ints low = lane_bits(field_word(within(p, 8), 2 + 4 * part), 8 * i, 8);
    return iq1_codes(low, field_word(within(p, 16), 34), 16 * part + 3 * i, 16 * part + 15);
}

INLINE void scales_iq1_s(place p, int span) {
    floats scale = field_half(p, 0) * 0.25f;
    EACH (part, 8)
        put_scale_and_zero(p, span++, odd_scale(scale, field_word(p, 34 + part / 2 * 4), part % 2 * 16 + 12, 3),
                           IQ1_ZERO);
}

INLINE eight_codes codes_iq1_m(place p, int col) {
    ints low = lane_bits(field_word(within(p, 8), col / 32 * 4), col % 32, 8);
    return iq1_codes(low, field_word(within(p, 16), 32), col / 2, col / 2 + 3);
}

INLINE void scales_iq1_m(place p, int span) {
    ints scales[] = {field_word(p, 48), field_word(p, 52)}, bits = i_all(0);
    EACH (i, 4) bits |= i_left(lane_bits(scales[i / 2], i % 2 * 16 + 12, 4), 4 * i);
    uint32_t lanes[LANES];
    half halves[LANES];
    i_store(lanes, bits);
    for (int i = 0; i < LANES; i++) halves[i] = (half)lanes[i];
    floats scale = f_load_halves(halves) * 0.25f;
    EACH (i, 16)
        put_scale_and_zero(p, span++, odd_scale(scale, scales[i / 8], i / 4 % 2 * 16 + i % 4 * 3, 3), IQ1_ZERO);
}

/* ---- A tile that has been unpacked ---- */

INLINE eight_codes codes_tile(place p, int col) { FOR_BOTH_WORDS(field_word(p, c)); }
