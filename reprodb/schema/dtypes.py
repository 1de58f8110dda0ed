"""Torch dtypes by name, and their values without torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

_MANTISSA_BITS = {
    "float64": 52,
    "float32": 23,
    "float16": 10,
    "bfloat16": 7,
    "float8_e4m3fn": 3,
    "float8_e4m3fnuz": 3,
    "float8_e5m2": 2,
    "float8_e5m2fnuz": 2,
    "float8_e8m0fnu": 0,
}
_PARTS = {
    "complex128": "float64",
    "complex64": "float32",
    "complex32": "float16",
    "bcomplex32": "bfloat16",
}
STORAGE = frozenset(
    ["float16", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)


def real(dtype: str) -> str:
    """A complex tensor is handled as pairs of this dtype."""
    return _PARTS.get(dtype, dtype)


def is_complex(dtype: str) -> bool:
    return dtype in _PARTS


def is_float(dtype: str) -> bool:
    return real(dtype) in _MANTISSA_BITS


def mantissa_bits(dtype: str) -> int:
    return _MANTISSA_BITS[real(dtype)]


def epsilon(dtype: str) -> float:
    return 2.0 ** -mantissa_bits(dtype)


def coarsest(*dtypes: str) -> str:
    return min(dtypes, key=mantissa_bits)


def storage(dtype: str) -> str:
    """The numpy dtype that holds this one's bytes."""
    dtype = real(dtype)
    if dtype in STORAGE:
        return dtype
    return "uint16" if dtype == "bfloat16" else "uint8"


def to_float64(dtype: str, stored: np.ndarray) -> np.ndarray:
    import numpy as np

    dtype = real(dtype)
    if dtype == "bfloat16":
        stored = (stored.astype(np.uint32) << 16).view(np.float32)
    elif dtype.startswith("float8") and is_float(dtype):
        stored = _float8_table(dtype)[stored]
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return stored.astype(np.float64)


def _float8_table(dtype: str) -> np.ndarray:
    import numpy as np

    code = np.arange(256)
    if dtype == "float8_e8m0fnu":
        return np.where(code == 255, np.nan, 2.0 ** (code - 127))
    bits = mantissa_bits(dtype)
    exponent, fraction = (code & 127) >> bits, (code & (2**bits - 1)) / 2**bits
    bias = 2 ** (6 - bits) - (0 if dtype.endswith("uz") else 1)
    significand = np.where(exponent > 0, 1 + fraction, fraction)  # a subnormal has no leading 1
    table: np.ndarray = significand * 2.0 ** (np.maximum(exponent, 1) - bias)
    if dtype.endswith("uz"):
        table[128] = np.nan
    elif dtype == "float8_e4m3fn":
        table[[127, 255]] = np.nan
    else:
        table[exponent == 31] = np.where(fraction[exponent == 31] == 0, np.inf, np.nan)
    table[128:] *= -1
    return table
