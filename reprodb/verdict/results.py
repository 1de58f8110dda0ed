"""What a comparison found. The field names are keys of `check --json`."""

from __future__ import annotations

from dataclasses import dataclass, field

from reprodb.schema.records import IDENTICAL, ROUNDING


@dataclass
class TensorResult:
    """`error` and `allowance` are what `rule` compared, as fractions of the tensor's scale."""

    name: str
    verdict: str = IDENTICAL
    cause: str | None = None
    rule: str | None = None  # witness, floor, peak, dtype, tolerance, tie or exact
    error: float | None = None
    allowance: float | None = None
    error_estimated: bool = False
    difference: float | None = None  # between the two native results, on the same scale
    estimated: bool = False  # whether difference, worst_index and ulps come from sketches
    worst_index: list[int] | None = None
    worst_values: list[float] | None = None  # golden, actual
    ulps: float | None = None
    nan: list[int] = field(default_factory=lambda: [0, 0])
    inf: list[int] = field(default_factory=lambda: [0, 0])
    detail: str | None = None

    @property
    def severity(self) -> float:
        if self.error is None or not self.allowance:
            return 0.0 if self.verdict in (IDENTICAL, ROUNDING) else float("inf")
        return self.error / self.allowance


@dataclass
class Decision:
    """How many predictions ("argmax") or input-gradient signs ("sign") flipped."""

    kind: str
    tensor: str
    flipped: int
    total: int
    margin: float | None = None  # the largest among those that flipped
    typical: float | None = None  # the median margin of all


@dataclass
class Comparison:
    verdict: str
    cause: str | None = None
    message: str = ""
    tensors: list[TensorResult] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)
    first_step: int | None = None  # of a training case, counted from 1
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.verdict in (IDENTICAL, ROUNDING)


def some(names: list[str], limit: int = 3) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
