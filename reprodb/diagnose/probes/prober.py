"""What the probes share: running a case another way, and judging the difference."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from reprodb.diagnose.reruns import Run, running
from reprodb.diagnose.restoring import Settings
from reprodb.engine.case_run import Context, Job
from reprodb.schema.records import CHANGED, ERROR, IDENTICAL, STALE, Record
from reprodb.verdict import Comparison, compare
from reprodb.verdict.decisions import decisions
from reprodb.verdict.noise import NoiseModel

SKIPPED = "skipped"


@dataclass
class Options:
    runs: int = 10
    min_agreement: float = 0.99
    compile: bool = False


@dataclass
class Finding:
    """One entry of `probe --json`, where the keys of `facts` stand beside the others."""

    verdict: str
    message: str
    advice: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    disagrees: bool = False  # whether too few predictions agree
    name: str = ""
    case: str = ""

    @property
    def exit_code(self) -> int:
        return (
            2 if self.verdict == ERROR else int(self.disagrees or self.verdict in (CHANGED, STALE))
        )

    def to_json(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in ("name", "case", "verdict", "message", "advice")}
        return {**own, "passed": self.exit_code == 0, **self.facts}


@dataclass
class Variant:
    """One way to run the case."""

    arrangement: dict[str, Any] | None = None
    settings: Settings = field(default_factory=dict)
    apart: bool = False  # in a process of its own
    record: Record | None = None
    steps: tuple[str, ...] | None = None  # that its record has been through


def _only(record: Record, wanted: Callable[[str], bool]) -> Record:
    return dataclasses.replace(
        record,
        tensors={name: value for name, value in record.tensors.items() if wanted(name)},
        unmasked={name: value for name, value in record.unmasked.items() if wanted(name)},
        arrays={
            key: array
            for key, array in record.arrays.items()
            if not key.startswith(("argmax/", "signs/")) or wanted(key.partition("/")[2])
        },
    )


class Prober:
    def __init__(self, context: Context, job: Job, options: Options) -> None:
        self.context, self.job, self.options = context, job, options
        self.plain = Variant()
        self.record = self.measured(self.plain)
        self.memo: dict[str, Any] = {}

    def run(self, variant: Variant, dtype: str | None = None) -> AbstractContextManager[Run]:
        changes = {"arrangement": variant.arrangement, "dtype": dtype or self.job.dtype}
        job = dataclasses.replace(self.job, **changes)  # type: ignore[arg-type]
        return running(self.context, job, variant.settings, apart=variant.apart)

    @functools.cached_property
    def layout(self) -> dict[str, Any]:
        with self.run(self.plain) as run:
            return dict(run.ask("layout"))

    def measured(self, variant: Variant, *steps: str) -> Record:
        if variant.record is None or not set(steps) <= set(variant.steps or ()):
            with self.run(variant) as run:
                variant.record, variant.steps = run.case_run.measured(*steps), steps
        return variant.record

    def judge(
        self, base: Variant, other: Variant, wanted: Callable[[str], bool] = lambda name: True
    ) -> Comparison:
        """As `check` would judge `other` against a golden of `base`, on the tensors `wanted`."""

        def after(*steps: str) -> tuple[Record, Record]:
            return _only(self.measured(base, *steps), wanted), _only(
                self.measured(other, *steps), wanted
            )

        old, new = after()
        if old.bits == new.bits:
            return Comparison(IDENTICAL, decisions=decisions(old, new))
        tolerances = self.context.project.tolerances(self.job.label)
        old, new = after("witness")
        comparison = compare(old, new, tolerances)
        if comparison.cause == "precision" or any(NoiseModel(r).far_tensors() for r in (old, new)):
            comparison = compare(*after("witness", "jitter"), tolerances)
        return comparison


def row(comparison: Comparison) -> dict[str, Any]:
    """A comparison in brief. Differences are fractions of a tensor's scale, for the worst one."""
    moved = [result for result in comparison.tensors if result.verdict != IDENTICAL]
    first = max(moved, key=lambda r: (r.verdict == CHANGED, r.difference or 0), default=None)
    flips = next((found for found in comparison.decisions if found.kind == "argmax"), None)
    return {
        "verdict": comparison.verdict,
        "cause": comparison.cause,
        "tensor": first and first.name,
        "difference": first.difference if first else 0.0,
        "agreement": 1 - flips.flipped / flips.total if flips and flips.total else None,
        "predictions": flips and flips.total,
        "flipped": flips and flips.flipped,
        "margin": flips and flips.margin,
        "typical_margin": flips and flips.typical,
    }


def lowest_agreement(rows: Iterable[dict[str, Any]], key: str = "agreement") -> float | None:
    return min((r[key] for r in rows if r.get(key) is not None), default=None)
