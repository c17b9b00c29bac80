"""Muon: momentum, made orthogonal. PyTorch's own is too slow on a CPU."""

from collections import defaultdict

import torch
from torch import Tensor

MOMENTUM = 0.95


def orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz steps that bring each singular value near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


def inverse_root(covariances: Tensor) -> Tensor:
    """Up to a factor, and damped."""
    sizes = covariances.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]
    values, vectors = torch.linalg.eigh(
        (covariances / (sizes + 1e-30)).nan_to_num(0, 0, 0).double()
    )  # floats may not converge
    root: Tensor = (vectors * (values + 0.1).rsqrt()[..., None, :]).float() @ vectors.mT.float()
    return root


class Whitener:
    """On a CPU, orthogonalising would take longer than the gradient. This divides both sides by the roots of the
    gradients' running covariances instead (as Shampoo does), in blocks, and renews the roots only now and then."""

    def __init__(self) -> None:
        self.steps, self.covariances = 0, [torch.zeros(()), torch.zeros(())]
        self.roots: list[Tensor] = []

    def __call__(self, matrices: Tensor, gradients: Tensor) -> Tensor:
        count, rows, columns = matrices.shape
        least = min(rows, columns)
        high, wide = (next(n for n in range(least, size + 1) if size % n == 0) for size in (rows, columns))
        blocks, new = (m.view(count, -1, high, columns // wide, wide).transpose(2, 3) for m in (matrices, gradients))
        if self.steps < 8 or self.steps % 4 == 0:
            self.covariances = [0.9 * c + g @ g.mT for c, g in zip(self.covariances, (new, new.mT), strict=True)]
        if self.steps in (0, 2, 4, 8, 16) or self.steps % 32 == 0:
            self.roots = [inverse_root(covariance) for covariance in self.covariances]
        self.steps += 1
        white = (self.roots[0] @ blocks @ self.roots[1]).transpose(2, 3).reshape(matrices.shape)
        return white.mul_(least**0.5 / (white.norm(dim=(1, 2), keepdim=True) + 1e-12))


class Muon:
    def __init__(self, matrices: list[Tensor], decay: float) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        self.groups, self.decay = list(by_shape.values()), decay
        self.momenta = [group[0].new_zeros(len(group), *group[0].shape) for group in self.groups]
        self.whiteners = [Whitener() for _ in self.groups]

    def step(self, rate: float) -> None:
        for group, momentum, whiten in zip(self.groups, self.momenta, self.whiteners, strict=True):
            gradient = torch.stack([matrix.grad for matrix in group if matrix.grad is not None])
            momentum.lerp_(gradient, 1 - MOMENTUM)
            size = 0.2 * max(gradient.shape[1:]) ** 0.5  # that of AdamW's steps, so that one rate serves both
            ahead = gradient.lerp(momentum, MOMENTUM)
            updates = orthogonalise(ahead) if ahead.is_cuda else whiten(ahead, gradient)
            for matrix, update in zip(group, updates, strict=True):
                matrix.data.mul_(1 - rate * self.decay).sub_(update, alpha=rate * size)
