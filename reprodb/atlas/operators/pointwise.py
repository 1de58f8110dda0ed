"""Operators on one element at a time."""

from __future__ import annotations

import torch

from .rows import EDGES, between, each, index, mask, op, real, whole

_SHAPE = 31, 67  # no multiple of a vector's width
X, WIDE, ROW = real(*_SHAPE), real(*_SHAPE, scale=3), real(67)
POSITIVE, UNIT = between(0.05, 8, *_SHAPE), between(-0.95, 0.95, *_SHAPE)
SHARE, WHOLE = between(0.02, 0.98, *_SHAPE), whole(-6, 6, *_SHAPE)
COLUMN = EDGES.then(lambda x: x[:17, None].clone())
BITS, FLAGS = index(256, *_SHAPE), mask(*_SHAPE)

_ANYWHERE = """abs asinh atan ceil cos cosh erf erfc exp exp2 expm1 floor frac neg round sgn sign
    sin sinc sinh tan tanh trunc deg2rad rad2deg nan_to_num"""
_ACTIVATIONS = """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu mish relu
    sigmoid silu softplus softshrink"""
_ON_POSITIVES = "digamma lgamma log log10 log1p log2 reciprocal rsqrt sqrt"
_BINARY = "add atan2 copysign fmax fmin hypot logaddexp logaddexp2 maximum minimum mul rsub sub"
_DIVISIONS = "div fmod remainder"
_COMPARISONS = "eq ge gt le lt ne logical_and logical_or logical_xor"
_POLYNOMIALS = """special_chebyshev_polynomial_t special_chebyshev_polynomial_u
    special_chebyshev_polynomial_v special_chebyshev_polynomial_w special_hermite_polynomial_h
    special_hermite_polynomial_he special_laguerre_polynomial_l special_legendre_polynomial_p"""
_BESSEL = """special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1
    special_modified_bessel_i0 special_modified_bessel_i1 special_modified_bessel_k0
    special_modified_bessel_k1 special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1
    special_spherical_bessel_j0"""

ROWS = [
    *each(f"{_ANYWHERE} {_ACTIVATIONS} i0 special_i0e", WIDE),
    *each(_ON_POSITIVES, POSITIVE),
    *each("acos asin atanh erfinv", UNIT),
    *each(f"{_ACTIVATIONS} {_ON_POSITIVES} abs erf exp expm1 sign tanh", EDGES, on="edges"),
    *each("cos sin", real(*_SHAPE, scale=100, shift=5000), on="offset"),
    *each("exp gelu sigmoid silu tanh", WIDE.then(lambda x: x[:, ::2]), on="strided"),
    *(row.with_strided_gradient for row in each(f"{_ACTIVATIONS} tanh", real(5, 13, 32))),
    *each("hardsigmoid hardswish hardtanh leaky_relu relu", WHOLE, on="bounds"),
    *each("hardshrink softshrink", WHOLE, 2, on="bounds"),
    *each("isinf isnan isneginf isposinf logical_not signbit", EDGES),
    *each("special_erfcx special_log_ndtr special_i1 special_i1e", WIDE, bf16=False),
    *each(_BESSEL, POSITIVE.fixed, bf16=False),
    *each(_POLYNOMIALS, UNIT.fixed, whole(0, 9, 67).fixed, bf16=False),
    op("acosh", between(1.05, 9, *_SHAPE)),
    op("angle", WIDE),
    op("frexp", WIDE.fixed),
    op("gelu", WIDE, approximate="tanh", on="tanh"),
    op("glu", real(31, 66, scale=3)),
    op("log_sigmoid_forward", WIDE, via=torch.nn.functional.logsigmoid),
    op("logit", SHARE),
    op("mvlgamma", between(2, 9, *_SHAPE), 3),
    op("polygamma", 1, POSITIVE),
    op("_prelu_kernel", X, ROW),
    op("round", WIDE, decimals=2, on="decimals"),
    op("special_entr", SHARE),
    op("special_ndtri", SHARE, bf16=False),
    op("special_zeta", between(1.5, 4, *_SHAPE).fixed, POSITIVE, bf16=False),
    op("threshold", WIDE, 0.5, -1.0),
    op("_to_copy", X, dtype=torch.float16),
    op("_to_copy", X, dtype=torch.bfloat16, on="to_bfloat16", bf16=False),
    # Two or three operands.
    *each(_BINARY, WIDE, ROW),
    *each(_DIVISIONS, WIDE, POSITIVE),
    *each("add div mul rsub sub", WIDE, 0.3, on="scalar"),
    *each("add mul", X.strided, X, on="strided"),
    *each("atan2 div logaddexp maximum minimum pow xlogy", COLUMN, EDGES, on="edges"),
    *each("clamp_max clamp_min fmax fmin maximum minimum", WHOLE, WHOLE, on="ties"),
    *each(_COMPARISONS, WHOLE.fixed, WHOLE.fixed),
    *each("floor_divide nextafter", WIDE.fixed, POSITIVE.fixed),
    *each("igamma igammac", POSITIVE.fixed, POSITIVE),
    *each("special_xlog1py xlogy", X, POSITIVE),
    *each("addcdiv addcmul", X, X, POSITIVE, value=0.3),
    *each("clamp_max clamp_min", WIDE, 0.3),
    *each("clamp_max clamp_min", WHOLE, 2, on="bounds"),
    op("add", X, X, alpha=0.3, on="alpha"),
    op("clamp", WIDE, -0.7, 1.3),
    op("clamp", WHOLE, -2, 3, on="bounds"),
    op("div", WIDE, POSITIVE, rounding_mode="floor", on="floor"),
    op("heaviside", WHOLE.fixed, X.fixed),
    op("lerp", X, X, 0.1),
    op("lerp", X, X, SHARE, on="weights"),
    op("pow", POSITIVE, X),
    op("pow", WIDE, 2, on="square"),
    op("pow", WIDE, 3, on="cube"),
    op("pow", POSITIVE, -0.75, on="scalar"),
    op("pow", 10000.0, SHARE, on="base"),
    op("where", FLAGS, X, ROW),
    *each("complex polar", POSITIVE, X, bf16=False),
    # Integers.
    *each("bitwise_and bitwise_or bitwise_xor gcd lcm", BITS, BITS, bf16=False),
    *each("bitwise_left_shift bitwise_right_shift", BITS, index(9, 67), bf16=False),
    op("bitwise_not", BITS, bf16=False),
]
