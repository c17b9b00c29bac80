/* From rows as a GGUF file has them to a panel. */
#pragma once

/* Sixteen bytes of LANES rows become four words of each. */
INLINE void interleave_run(uint8_t *out, const uint8_t *const row[LANES], size_t at) {
    ints in[4];
    EACH (i, 4) in[i] = i_load_quarters(row + i, at);
    EACH (word, 4)
        i_store(out + word * WORD_BYTES,
                i_zip_pairs(i_zip(in[0], in[1], word / 2), i_zip(in[2], in[3], word / 2), word % 2));
}

INLINE void interleave_units(size_t UNIT, uint8_t *out, const uint8_t *const row[PANEL_ROWS], size_t at) {
    UNROLL for (size_t r = 0; r < PANEL_ROWS; r++) memcpy(out + r * UNIT, row[r] + at, UNIT);
}

static void interleave(uint8_t *panel_blocks, weight_type type, const uint8_t *plain, size_t row_bytes, int rows,
                       int cols) {
    const weight_format *format = &weight_formats[type];
    const uint8_t *row[PANEL_ROWS];
    for (int r = 0; r < PANEL_ROWS; r++) row[r] = plain + (size_t)MIN(r, rows - 1) * row_bytes;
    size_t at = 0;
    for (int col = 0; col < cols; col += format->block_cols) {
        for (const uint8_t *field = format->fields; *field; field++) {
            size_t end = at + *field;
            for (; at + 16 <= end; at += 16)
                EACH (v, PANEL_VECTORS)
                    interleave_run(panel_blocks + at * PANEL_ROWS + v * VECTOR_BYTES, row + v * LANES, at);
            for (; at + 4 <= end; at += 4) interleave_units(4, panel_blocks + at * PANEL_ROWS, row, at);
            if (*field == 2) interleave_units(2, panel_blocks + at * PANEL_ROWS, row, at);
            if (*field == 1) interleave_units(1, panel_blocks + at * PANEL_ROWS, row, at);
            at = end;
        }
    }
}
