"""What DFlash and Weaver share."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn import functional

from .files import aside, write_json

Config = dict[str, Any]
EPSILON = 1e-6


class Norm(nn.Module):
    def __init__(self, width: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        normed = functional.rms_norm(x.float(), self.weight.shape, self.weight, EPSILON)
        return normed if self.bias is None else normed + self.bias


def linear(n_in: int, n_out: int, bias: bool = False) -> nn.Linear:
    layer = nn.Linear(n_in, n_out, bias)
    nn.init.normal_(layer.weight, std=0.02)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def head_width(width: int) -> int:
    return 128 if width >= 2048 else 64 if width >= 512 else 32


class Rope:
    """Turns heads [..., rows, heads, width] by the positions [..., rows]."""

    def __init__(self, positions: Tensor, width: int, base: float) -> None:
        frequencies = base ** (-torch.arange(0, width, 2, device=positions.device) / width)
        angles = positions[..., None, None] * frequencies
        self.cos, self.sin = angles.cos(), angles.sin()

    def __call__(self, heads: Tensor) -> Tensor:
        a, b = heads.chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1)


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """On [batch, rows, heads, width]; causal unless `visible` [batch, rows, keys] is given."""
    group = q.shape[2] // k.shape[2]
    if group > 1:
        k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    mask = None if visible is None else visible[:, None]
    return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).transpose(1, 2).flatten(2)


def write_checkpoint(folder: Path, config: Config, tensors: dict[str, Tensor]) -> None:
    stored = {name: tensor.detach().to("cpu", torch.bfloat16).contiguous() for name, tensor in tensors.items()}
    with aside(folder / "model.safetensors") as partial:
        partial.write_bytes(save(stored, {"format": "pt"}))
    write_json(folder / "config.json", config)


def read_checkpoint(folder: Path) -> tuple[Config, dict[str, Tensor]]:
    return json.loads((folder / "config.json").read_text("utf-8")), load_file(folder / "model.safetensors")
