"""A linear sketch: 256 numbers whose distances estimate those between whole tensors.

The flattened tensor is padded with zeros to a matrix X, and the sketch is A.X.B / 16 for fixed
matrices of +1 and -1. Any change here needs a new format version.
"""

from __future__ import annotations

import functools
import hashlib
import math

import numpy as np

SIDE = 16
SIZE = SIDE * SIDE  # a tensor with no more elements than this is its own sketch
BAND = 2**15  # rows, after which their signs repeat


def stream(key: str, size: int) -> np.ndarray:
    """Pseudo-random bytes that no release of torch or numpy can change."""
    return np.frombuffer(hashlib.shake_128(key.encode(errors="replace")).digest(size), np.uint8)


def matrix_shape(count: int) -> tuple[int, int]:
    # An odd width cuts across a tensor's own rows, whose differences tend to be of low rank.
    columns = min(math.isqrt(count), 1021) | 1
    return -(-count // columns), columns


@functools.lru_cache(maxsize=32)
def signs(side: str, count: int) -> np.ndarray:
    """The count x 16 matrix for `side`, which is "rows" or "columns"."""
    # No two rows of a band are equal or opposite, so a lone fault can be located.
    words = np.resize(_patterns(side), count)
    flips = stream(f"reprodb {side} flips", count)[:, None] & 1
    return np.asarray((((words[:, None] >> np.arange(SIDE)) & 1) ^ flips) * 2.0 - 1.0)


@functools.lru_cache(maxsize=2)
def _patterns(side: str) -> np.ndarray:
    return np.argsort(stream(f"reprodb {side}", 4 * BAND).view("<u4"), kind="stable")


def of(values: np.ndarray) -> np.ndarray:
    """The sketch of flat float64 values, with NaNs and infinities counted as zero."""
    values = np.where(np.isfinite(values), values, 0.0)
    if values.size <= SIZE:
        return values
    rows, columns = matrix_shape(values.size)
    matrix = np.pad(values, (0, rows * columns - values.size)).reshape(rows, columns)
    with np.errstate(all="ignore"):
        product: np.ndarray = signs("rows", rows).T @ matrix @ signs("columns", columns) / SIDE
    return product.ravel()


def norm(values: np.ndarray) -> float:
    """The Euclidean norm, safe from overflow and underflow in the squares."""
    largest = float(np.abs(values).max(initial=0.0))
    if largest == 0 or not math.isfinite(largest):
        return largest
    return largest * math.sqrt(float(np.square(values / largest).sum()))


def is_sparse(difference: np.ndarray, count: int) -> bool:
    """Whether a difference of sketches comes from a handful of the tensor's elements.

    Each element adds plus or minus the same amount to all 256 entries, so six of them leave at
    most 32 magnitudes. In a small tensor a constant offset can look the same.
    """
    largest = np.abs(difference).max(initial=0.0)
    if count < 2**18 or not 0 < largest < math.inf:
        return False
    magnitudes = np.sort(np.abs(difference)) / largest
    return int((np.diff(magnitudes) > 1e-5).sum()) < 32


def locate(difference: np.ndarray, count: int, by_band: np.ndarray | None = None) -> int | None:
    """The flat index that best explains a sparse difference of sketches.

    A sketch cannot tell one band of rows from another. That takes the difference of their sums.
    """
    rows, columns = matrix_shape(count)
    if rows > BAND and (by_band is None or not by_band.any()):
        return None
    first = 0 if by_band is None else int(np.abs(by_band).argmax()) * BAND
    by_row = signs("rows", rows)[first : first + BAND] @ difference.reshape(SIDE, SIDE)
    likely = np.argsort(-np.abs(by_row).sum(axis=1), kind="stable")[:256]
    scores = np.abs(by_row[likely] @ signs("columns", columns).T)
    row, column = divmod(int(scores.argmax()), columns)
    return min((first + int(likely[row])) * columns + column, count - 1)
