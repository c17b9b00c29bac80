"""The training data: the target's own answers, and blocks drawn from them."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .files import write_json
from .report import Every, say
from .target import Target


@dataclass
class Text:
    tokens: Tensor  # a prompt and its answer
    n_prompt: int


def write_answers(
    target: Target, prompts: list[list[int]], n_held_out: int, most: int, batch: int, folder: Path
) -> list[Text]:
    """The held-out ones come first and are greedy. Of the rest, every other one is sampled."""
    answers = [answer for file in sorted(folder.glob("*.json")) for answer in json.loads(file.read_text())]
    done_before, written, start, progress = len(answers), 0, time.monotonic(), Every(10)
    for first in range(done_before, len(prompts), batch):
        numbers = range(first, min(first + batch, len(prompts)))
        sampled = [n >= n_held_out and n % 2 == 1 for n in numbers]
        new = target.answer([prompts[n] for n in numbers], sampled, most)
        write_json(folder / f"{first:09}.json", new, indent=None)
        answers += new
        written += sum(map(len, new))
        if progress.due() or len(answers) == len(prompts):
            seconds = time.monotonic() - start
            left = seconds * (len(prompts) - len(answers)) / (len(answers) - done_before)
            say(f"answers: {len(answers)} of {len(prompts)} | {written / seconds:.0f} tok/s | {left / 60:.1f} min left")
    return [Text(torch.tensor(p + a, dtype=torch.int32), len(p)) for p, a in zip(prompts, answers, strict=True)]


@dataclass
class Blocks:
    """Rounds of guessing. Each begins at an anchor: a token that has been chosen, but not read by the target."""

    tokens: Tensor  # [texts, positions]
    lengths: Tensor  # [texts]
    anchors: Tensor  # [texts, anchors]
    size: int  # rows, with the anchor's

    @property
    def positions(self) -> Tensor:
        """[texts, anchors, size]"""
        return self.anchors[..., None] + torch.arange(self.size, device=self.anchors.device)

    @property
    def known(self) -> Tensor:
        """[texts, anchors, size - 1]: the guesses that fall within their text."""
        return self.positions[..., 1:] < self.lengths[:, None, None]

    def take(self, values: Tensor, shift: int = 0) -> Tensor:
        """From [texts, positions, ...] to [texts, anchors, size, ...]."""
        texts = torch.arange(len(values), device=values.device)[:, None, None]
        return values[texts, (self.positions + shift).clamp(max=values.shape[1] - 1)]


def draw_blocks(texts: list[Text], n_anchors: int, size: int, device: torch.device) -> Blocks:
    tokens = pad_sequence([text.tokens for text in texts], batch_first=True).long()
    firsts, lengths = torch.tensor([(text.n_prompt, len(text.tokens)) for text in texts]).T
    # One anchor from each of n equal parts of the answer, short of its last token.
    shares = (torch.arange(n_anchors) + torch.rand(len(texts), n_anchors)) / n_anchors
    anchors = firsts[:, None] + (shares * (lengths - 1 - firsts)[:, None]).long()
    tokens, lengths, anchors = (part.to(device, non_blocking=True) for part in (tokens, lengths, anchors))
    return Blocks(tokens, lengths, anchors, size)
