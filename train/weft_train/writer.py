"""The target writes a batch of answers. The rows move in step, so none needs padding or a mask."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from .target import Target


@dataclass
class Text:
    tokens: Tensor  # a prompt and its answer
    n_prompt: int
    states: Tensor | None = None  # what Target.read gives for them, if it was kept; the last row is of no use


class RoomyLayer(cache_utils.DynamicLayer):
    """A layer's cache that grows in place. Copying it for each token would cost a small model more than its weights."""

    def __init__(self, length: int) -> None:
        layer: Any = super()
        layer.__init__()
        self.length = length

    def make_room(self, keys: Tensor, values: Tensor) -> None:
        self.room = [part.new_empty(*part.shape[:2], self.length, part.shape[3]) for part in (keys, values)]
        self.is_initialized, self.used = True, 0

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.make_room(key_states, value_states)
        start, self.used = self.used, self.used + key_states.shape[2]
        for room, new in zip(self.room, (key_states, value_states), strict=True):
            room[:, :, start : self.used] = new
        keys, values = self.keys, self.values = [room[:, :, : self.used] for room in self.room]
        return keys, values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        keys, values = (room[beam_idx, :, : self.used] for room in self.room)
        self.is_initialized = False
        self.update(keys, values)


def write(target: Target, prompts: list[list[int]], sampled: list[bool], most: int, keep: bool = False) -> list[Text]:
    """Each answer is greedy, or sampled at temperature 1. It includes its end token. Like lengths are fastest."""
    device, shortest, width = target.device, min(map(len, prompts)), max(map(len, prompts)) + most
    tokens = torch.tensor([p + [0] * (width - len(p)) for p in prompts], device=device)
    n_prompt = torch.tensor([len(p) for p in prompts], device=device)
    noisy, ends = torch.tensor(sampled, device=device), torch.tensor(target.end_tokens, device=device)
    states = torch.zeros(len(prompts), width if keep else 0, target.state_width, dtype=torch.bfloat16, device=device)
    cache: Any = cache_utils.DynamicCache(config=target.config)
    cache.layers = [RoomyLayer(width) if type(layer) is cache_utils.DynamicLayer else layer for layer in cache.layers]
    rows, lengths = torch.arange(len(prompts), device=device), n_prompt + most

    start = int((tokens == tokens[0]).all(0)[: shortest - 1].cumprod(0).sum())
    if start:  # such as a system prompt, which is read once
        shared = target.read(tokens[:1, :start], cache)
        cache.reorder_cache(torch.zeros_like(rows))
        if keep:
            states[:, :start] = shared
    for end in range(shortest, width):
        read = target.read(tokens[rows, start:end], cache)
        if keep:
            states[rows, start:end] = read.bfloat16()
        start, logits = end, (target.split(read)[1][:, -1] @ target.head.T).float()
        drawn = torch.searchsorted(logits.softmax(-1).cumsum(-1), torch.rand(len(rows), 1, device=device))[:, 0]
        chosen = torch.where(noisy[rows], drawn.clamp(max=logits.shape[1] - 1), logits.argmax(-1))
        answering = (n_prompt[rows] <= end) & (end < lengths[rows])
        tokens[rows, end] = torch.where(answering, chosen, tokens[rows, end])
        lengths[rows] = torch.where(answering & torch.isin(chosen, ends), end + 1, lengths[rows])
        going = (end + 1 < lengths[rows]).nonzero()[:, 0]
        if not len(going):
            break
        if len(going) < 0.9 * len(rows):  # dropping rows copies the cache
            rows = rows[going]
            cache.reorder_cache(going)
    tokens, states = tokens.int().cpu(), states.cpu()
    return [
        Text(tokens[i, :n].clone(), len(prompts[i]), states[i, :n].clone() if keep else None)
        for i, n in enumerate(lengths.tolist())
    ]
