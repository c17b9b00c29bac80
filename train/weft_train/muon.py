"""Muon: momentum, made orthogonal. PyTorch's own works in bfloat16, which most CPUs multiply very slowly."""

from collections import defaultdict

import torch
from torch import Tensor

MOMENTUM = 0.95


def orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz steps that bring each singular value near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


class Muon:
    def __init__(self, matrices: list[Tensor], decay: float) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        self.groups, self.decay = list(by_shape.values()), decay
        self.momenta = [group[0].new_zeros(len(group), *group[0].shape) for group in self.groups]

    def step(self, rate: float) -> None:
        for group, momentum in zip(self.groups, self.momenta, strict=True):
            gradient = torch.stack([matrix.grad for matrix in group if matrix.grad is not None])
            momentum.lerp_(gradient, 1 - MOMENTUM)
            size = 0.2 * max(gradient.shape[1:]) ** 0.5  # that of AdamW's steps, so that one rate serves both
            for matrix, update in zip(group, orthogonalise(gradient.lerp(momentum, MOMENTUM)), strict=True):
                matrix.data.mul_(1 - rate * self.decay).sub_(update, alpha=rate * size)
