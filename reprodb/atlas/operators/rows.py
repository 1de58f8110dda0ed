"""A row of the table: one call of one operator, and the inputs to make for it.

Inputs come from `portable_fill` by single IEEE operations, so their bits are the same everywhere.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, NamedTuple

import torch
from torch import Tensor

from reprodb.case import Case

from ..parts import BF16, F32, integers, values

# The awkward inputs, in the words that `breaks --atlas` shows.
AWKWARD = {
    "bounds": "values on a bound",
    "channels_last": "channels-last strides",
    "edges": "zeros, infinities, NaN or extreme values",
    "empty_rows": "fully masked rows",
    "lowest_mask": "rows masked with the lowest float",
    "offset": "values far from zero",
    "repeats": "repeated indices",
    "small": "values near zero",
    "strided": "strided inputs",
    "strided_gradient": "strided gradients",
    "ties": "equal values",
    "uint8": "uint8 images",
    "window": "a sliding window over 512 tokens",
}
_SUFFIXES = {F32: "f32", BF16: "bf16"}
_EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -3.0, 20.0, -20.0, 100.0, -100.0, 1e-30, 1e30]


class Input(NamedTuple):
    """A tensor yet to be made, from a key for its values and the case's dtype."""

    make: Callable[[str, torch.dtype], Tensor]
    wants_gradient: bool = True

    def then(self, change: Callable[[Tensor], Tensor]) -> Input:
        return self._replace(make=lambda key, dtype: change(self.make(key, dtype)))

    @property
    def fixed(self) -> Input:
        return self._replace(wants_gradient=False)

    @property
    def strided(self) -> Input:
        return self.then(lambda x: x.transpose(0, -1).contiguous().transpose(0, -1))

    @property
    def channels_last(self) -> Input:
        return self.then(lambda x: x.contiguous(memory_format=torch.channels_last))


def real(*shape: int, scale: float = 1.0, shift: float = 0.0) -> Input:
    return Input(lambda key, dtype: (values(key, *shape, scale=scale) + shift).to(dtype))


def between(low: float, high: float, *shape: int) -> Input:
    return real(*shape, scale=(high - low) / 3.5, shift=(high + low) / 2)


def whole(low: int, high: int, *shape: int) -> Input:
    """Floats that are whole numbers, so that many are equal or lie on a bound."""
    return Input(lambda key, dtype: (integers(key, high - low + 1, *shape) + low).to(dtype))


def index(limit: int, *shape: int) -> Input:
    return Input(lambda key, dtype: integers(key, limit, *shape))


def mask(*shape: int) -> Input:
    return index(3, *shape).then(lambda x: x == 0)


def given(numbers: Any) -> Input:
    """Integers and booleans stay what they are."""

    def make(key: str, dtype: torch.dtype) -> Tensor:
        tensor = torch.tensor(numbers)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return Input(make)


# As a column and a row they give every pair, in a kernel's vector part and in its tail.
EDGES = given([*_EDGES, float("inf"), float("-inf"), float("nan")] * 3)


class Row(NamedTuple):
    operator: str  # what a change in this row is laid to, by the name that records give it
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    label: str  # what sets it apart from the operator's other rows
    via: Callable[..., Any] | None
    dtypes: tuple[torch.dtype, ...]

    @property
    def awkward(self) -> str:
        return next((words for key, words in AWKWARD.items() if self.label.endswith(key)), "")

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return (self.via or getattr(torch.ops.aten, self.operator))(*args, **kwargs)

    @property
    def with_strided_gradient(self) -> Row:
        """As the layer after it would send back, if that began by swapping two dimensions."""

        def swapped(*args: Any, **kwargs: Any) -> Any:
            return self.call(*args, **kwargs).transpose(0, 1).contiguous()

        return self._replace(via=swapped, label="strided_gradient")

    def function(self, dtype: torch.dtype, module: str) -> Callable[[], Case]:
        def model(*args: Any) -> Any:
            return self.call(*args, **self.kwargs)

        def case() -> Case:
            return Case(model, tuple(_made(list(self.args), "x", dtype)))

        case.__module__ = module  # a module target means the functions that belong to it
        return case


def op(
    operator: str,
    *args: Any,
    on: str = "",
    via: Callable[..., Any] | None = None,
    bf16: bool = True,
    **kwargs: Any,
) -> Row:
    """`torch.ops.aten.<operator>(*args, **kwargs)`, unless it is reached `via` a function."""
    return Row(operator, args, kwargs, on, via, (F32, BF16) if bf16 else (F32,))


def each(operators: str, *args: Any, **options: Any) -> list[Row]:
    return [op(operator, *args, **options) for operator in operators.split()]


def cases_of(rows: Iterable[Row]) -> dict[str, tuple[Row, torch.dtype]]:
    cases = {}
    for row in rows:
        for dtype in row.dtypes:
            name = "_".join(filter(None, (row.operator.strip("_"), row.label, _SUFFIXES[dtype])))
            if name in cases:
                raise ValueError(f"Two rows are named {name}. Give one of them a label.")
            cases[name] = row, dtype
    return cases


def _made(value: Any, key: str, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_made(item, f"{key}.{place}", dtype) for place, item in enumerate(value)]
    if not isinstance(value, Input):
        return value
    tensor = value.make(key, dtype)
    smooth = tensor.is_floating_point() or tensor.is_complex()
    return tensor.requires_grad_(smooth and value.wants_gradient)
