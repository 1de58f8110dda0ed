"""Reductions, losses and linear algebra."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from reprodb.case import Case

from .parts import BF16, integers, leaf, unary, values


def _dominant(size: int) -> Tensor:
    """Symmetric and well conditioned, from additions alone so that its bits are portable."""
    square = values("matrix", size, size, scale=0.25)
    return (square + square.T + torch.arange(4.0, size + 4).diag()).requires_grad_()


def sum_long() -> Case:
    return Case(torch.sum, values("x", 100_000))


def sum_columns_bf16() -> Case:
    return Case(lambda x: x.sum(0), values("x", 700, 20, dtype=BF16))


def variance() -> Case:
    return unary(lambda x: torch.var_mean(x, 1), 6, 300)


def cumsum() -> Case:
    return unary(lambda x: x.cumsum(1), 2, 120)


def logsumexp() -> Case:
    return unary(lambda x: x.logsumexp(1), 6, 300)


def vector_norm() -> Case:
    return unary(lambda x: torch.linalg.vector_norm(x, dim=1), 6, 300)


def softmax() -> Case:
    return unary(lambda x: x.softmax(1), 3, 77)


def log_softmax_bf16() -> Case:
    return unary(lambda x: x.log_softmax(1), 3, 77, dtype=BF16)


def cross_entropy() -> Case:
    smoothed = nn.CrossEntropyLoss(label_smoothing=0.1)
    return Case(smoothed, (leaf("logits", 12, 20), integers("labels", 20, 12)))


def matmul() -> Case:
    return Case(torch.matmul, (leaf("a", 24, 300), leaf("b", 300, 20)))


def matmul_bf16() -> Case:
    return Case(torch.matmul, (leaf("a", 24, 300, dtype=BF16), leaf("b", 300, 20, dtype=BF16)))


def batched_matmul() -> Case:
    return Case(torch.bmm, (leaf("a", 3, 8, 40), leaf("b", 3, 40, 8)))


def solve() -> Case:
    return Case(torch.linalg.solve, (_dominant(12), leaf("b", 12, 3)))


def cholesky() -> Case:
    return Case(torch.linalg.cholesky, _dominant(12))


def eigenvalues() -> Case:
    return Case(torch.linalg.eigvalsh, _dominant(12))


def singular_values() -> Case:
    return unary(torch.linalg.svdvals, 16, 9)


def matrix_exp() -> Case:
    return Case(torch.linalg.matrix_exp, leaf("x", 8, 8, scale=0.25))


def rfft() -> Case:
    return unary(torch.fft.rfft, 2, 100)
