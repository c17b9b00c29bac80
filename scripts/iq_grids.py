"""Writes src/quant/iq_grids.c from the tables in the gguf package. quant/gguf_blocks.h explains the entries."""

import importlib
import subprocess
from pathlib import Path

HEADER = """/* The grids of GGUF's IQ2 and IQ3 types. They are facts of the format.
 * Written by scripts/iq_grids.py from the gguf package (MIT licence, the ggml authors). */
#include "quant/gguf_blocks.h"
"""
CODES = {"iq2": "IQ2_XXS", "iq3_xxs": "IQ3_XXS", "iq3_s": "IQ3_S"}
GRIDS = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]


def codes(name: str, magnitudes: tuple[int, ...]) -> str:
    values = [max(magnitudes) + sign * magnitude for magnitude in magnitudes for sign in (1, -1)]
    return f"const uint8_t {name}_codes[16] = {{{', '.join(map(str, values))}}};"


def grid(name: str, rows: list[list[float]], magnitudes: tuple[int, ...]) -> str:
    entries = [
        sum(2 * magnitudes.index(int(value)) << (i % 4 * 8 + i // 4 * 4) for i, value in enumerate(row)) for row in rows
    ]
    return f"const uint32_t {name}_grid[{len(rows)}] = {{{', '.join(f'0x{entry:08x}' for entry in entries)}}};"


def main() -> None:
    quants = importlib.import_module("gguf.quants")
    parts = [HEADER, *(codes(name, getattr(quants, kind).grid_map) for name, kind in CODES.items())]
    for name in GRIDS:
        kind = getattr(quants, name)
        kind.init_grid()
        parts.append("\n" + grid(name.lower(), kind.grid.reshape(kind.grid_shape).tolist(), kind.grid_map))
    out = Path(__file__).resolve().parents[1] / "src" / "quant" / "iq_grids.c"
    out.write_text("\n".join(parts) + "\n")
    subprocess.run(["clang-format", "-i", out], check=True)


if __name__ == "__main__":
    main()
