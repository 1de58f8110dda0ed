"""Norms, sketches and distances, in float64 blocks on the CPU.

Not on the tensor's device: it may lack float64, and cuBLAS may refuse to run in deterministic mode.
"""

from __future__ import annotations

import hashlib
import math
import sys
from typing import Iterator, NamedTuple

import numpy as np
import torch

from reprodb.schema import dtypes, sketch
from reprodb.worker import tensors

_LARGEST = sys.float_info.max
_BLOCK_ROWS = 128  # a megabyte of float64, which stays in cache


class Summary(NamedTuple):
    sketch: np.ndarray
    norm: float
    absmax: float
    nan: int
    inf: int
    nonfinite: str
    sums: np.ndarray  # of each band of the sketch's rows


class Distance(NamedTuple):
    norm: float
    peak: float
    peak_at: int
    unmatched: int  # elements that are finite in the first tensor only


def reals(tensor: torch.Tensor) -> torch.Tensor:
    """Flat real numbers."""
    line = tensors.flat(tensor)
    name = tensors.dtype_name(line)
    if dtypes.is_complex(name):
        return line.view(getattr(torch, dtypes.real(name)))
    if not dtypes.is_float(name) and dtypes.storage(name) != name:
        return line.view(torch.uint8)
    return line


def _blocks(line: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    """On the CPU, in the line's own dtype."""
    rows = _BLOCK_ROWS * (1 if line.device.type == "cpu" else 64)  # in few copies
    size = rows * sketch.matrix_shape(line.numel())[1]
    for start in range(0, line.numel(), size):
        yield start, line[start : start + size].cpu()


def _absmax(block: torch.Tensor) -> float:
    low, high = block.amin(), block.amax()  # quicker than aminmax
    return max(-low.item(), high.item())  # NaN if the block holds one


def _norm(block: torch.Tensor, absmax: float) -> float:
    if absmax == 0:
        return 0.0
    if 1e-100 < absmax < 1e100:
        return math.sqrt(torch.dot(block, block).item())
    return absmax * _norm(block / absmax, 1.0)


class _Sketcher:
    """Adds up the sketch of `count` numbers from their float64 blocks."""

    def __init__(self, count: int) -> None:
        self._rows, self._columns = sketch.matrix_shape(count)
        self._whole = count <= sketch.SIZE
        shape = 0 if self._whole else (sketch.SIDE, self._columns)
        self._total = torch.zeros(shape, dtype=torch.float64, device="cpu")

    def add(self, start: int, block: torch.Tensor) -> None:
        if self._whole:
            self._total = block.clone()
            return
        if block.numel() % self._columns:
            block = torch.nn.functional.pad(block, (0, -block.numel() % self._columns))
        matrix, first = block.view(-1, self._columns), start // self._columns
        signs = torch.from_numpy(sketch.signs("rows", self._rows)[first : first + len(matrix)])
        self._total.addmm_(signs.T, matrix)

    def result(self) -> np.ndarray:
        total = self._total
        if not self._whole:
            total = total @ torch.from_numpy(sketch.signs("columns", self._columns)) / sketch.SIDE
        return total.numpy().ravel()


def sketch_of(tensor: torch.Tensor) -> np.ndarray:
    """The sketch in a `Summary`, in half the time."""
    line = reals(tensor)
    sketcher = _Sketcher(line.numel())
    for start, block in _blocks(line):
        sketcher.add(start, block.double())
    found = sketcher.result()  # which any NaN or infinity spoils
    return found if np.isfinite(found).all() else summarise(tensor).sketch


def summarise(tensor: torch.Tensor) -> Summary:
    line = reals(tensor)
    rows, columns = sketch.matrix_shape(line.numel())
    sketcher = _Sketcher(line.numel())
    sums = np.zeros(-(-rows // sketch.BAND))
    norm = absmax = 0.0
    nan = inf = 0
    pattern = hashlib.sha256()
    for start, own in _blocks(line):
        block = own.double()
        largest = _absmax(own if own.dtype == torch.float32 else block)
        if not math.isfinite(largest):
            where = (~block.isfinite()).nonzero().view(-1)
            kinds = block[where].nan_to_num(0.0, 1.0, 2.0).long()
            pattern.update(((where + start) * 3 + kinds).numpy().data)
            nan, inf = nan + int((kinds == 0).sum()), inf + int((kinds != 0).sum())
            block = block.nan_to_num(0.0, 0.0, 0.0)
            largest = _absmax(block)
        norm, absmax = math.hypot(norm, _norm(block, largest)), max(absmax, largest)
        sums[start // columns // sketch.BAND] += block.sum().item()
        sketcher.add(start, block)
    digest = pattern.hexdigest()[:16] if nan or inf else ""
    sketched = sketcher.result()
    return Summary(sketched, min(norm, _LARGEST), absmax, nan, inf, digest, np.nan_to_num(sums))


def distance(one: torch.Tensor, other: torch.Tensor) -> Distance:
    """Over the elements that are finite in both."""
    first, second = reals(one), reals(other)
    norm = peak = 0.0
    peak_at = unmatched = 0
    for start, block in _blocks(first):
        against = second[start : start + len(block)].cpu().double()
        difference = block.to(torch.float64, copy=True).sub_(against)
        largest = _absmax(difference)
        if not math.isfinite(largest):
            block = block.double()
            unmatched += int((block.isfinite() & ~against.isfinite()).sum())
            difference = torch.where(block.isfinite() & against.isfinite(), difference, 0.0)
            largest = _absmax(difference.nan_to_num_())
        norm = math.hypot(norm, _norm(difference, largest))
        if largest > peak:
            peak, peak_at = largest, start + int(difference.abs_().argmax())
    return Distance(min(norm, _LARGEST), peak, peak_at, unmatched)
