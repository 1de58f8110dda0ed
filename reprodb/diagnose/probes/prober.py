"""What the probes share: running a case another way, and judging the difference."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from reprodb.diagnose.restoring import Settings
from reprodb.engine.context import Context
from reprodb.engine.judging import settle
from reprodb.engine.run import Run, running
from reprodb.engine.side import Job, Place, Side
from reprodb.schema.calls import Arrangement, BatchLayout, Step
from reprodb.schema.records import CHANGED, ERROR, IDENTICAL, STALE, Record, Script
from reprodb.schema.tensor_ids import TensorId
from reprodb.schema.terms import ALL, Terms
from reprodb.verdict.results import Comparison, Decision
from reprodb.verdict.rule import same_bits_with_decisions

SKIPPED = "skipped"


@dataclass
class Options:
    runs: int = 10
    min_agreement: float = 0.99
    compile: bool = False
    resume: Script | None = field(default=None, kw_only=True)  # the command that resumes a script
    repro: bool = False  # whether `operators` is to write a script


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
    repro: str = ""
    repro_problem: str = ""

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

    arrangement: Arrangement | None = None
    settings: Settings = field(default_factory=dict)
    apart: bool = False  # in a process of its own
    record: Record | None = None
    steps: Sequence[Step] = ()  # that its record has been through


def _only(record: Record, wanted: Callable[[TensorId], bool]) -> Record:
    tensors, unmasked = (
        {name: value for name, value in group.items() if wanted(name)}
        for group in (record.tensors, record.unmasked)
    )
    return dataclasses.replace(record, tensors=tensors, unmasked=unmasked)


class Prober:
    def __init__(self, context: Context, job: Job, options: Options) -> None:
        self.context, self.job, self.options = context, job, options
        self.plain = Variant()
        self.record = self.measured(self.plain)
        self.memo: dict[str, Any] = {}

    def run(self, variant: Variant, dtype: str | None = None) -> AbstractContextManager[Run]:
        job = dataclasses.replace(self.job, dtype=dtype or self.job.dtype)
        place = Place(settings=variant.settings, apart=variant.apart)
        return running(self.context, Side(job, place, arrangement=variant.arrangement))

    @functools.cached_property
    def layout(self) -> BatchLayout:
        with self.run(self.plain) as run:
            return run.call.batch_layout()

    def measured(self, variant: Variant, *steps: Step) -> Record:
        if variant.record is None or not set(steps) <= {"values", *variant.steps}:
            with self.run(variant) as run:
                variant.record, variant.steps = run.measured(*steps), steps
        return variant.record

    def judge(
        self,
        base: Variant,
        other: Variant,
        wanted: Callable[[TensorId], bool] = lambda name: True,
        terms: Terms = ALL,
    ) -> Comparison:
        """As `check` would judge `other` against a golden of `base`, on the tensors `wanted`."""

        def measure(steps: Sequence[Step]) -> tuple[Record, Record]:
            old, new = (_only(self.measured(side, *steps), wanted) for side in (base, other))
            return old, new

        old, new = measure(())
        if old.bits == new.bits:
            return same_bits_with_decisions(old, new)
        return settle(measure, self.context.project.tolerances(self.job.label), terms=terms)


def located(run: Run, places: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each with the `file` and `line` of its `module`."""
    names = [place["module"] for place in places if place["module"] is not None]
    lines = run.call.lines_of(names) if names else {}
    for place in places:
        place["file"], place["line"] = lines.get(place["module"], (None, None))
    return places


def row(comparison: Comparison) -> dict[str, Any]:
    """A comparison in brief. Differences are fractions of a tensor's scale, for the worst one."""
    moved = (result for result in comparison.tensors if result.verdict != IDENTICAL)
    first = max(moved, key=lambda r: (r.verdict == CHANGED, r.difference or 0), default=None)
    flips = next((found for found in comparison.decisions if found.kind == "argmax"), None)
    return {
        "verdict": comparison.verdict,
        "cause": comparison.cause,
        "tensor": first and first.name,
        "difference": first.difference if first else 0.0,
        "agreement": agreement(comparison.decisions),
        "predictions": flips and flips.total,
        "flipped": flips and flips.flipped,
        "margin": flips and flips.margin,
        "typical_margin": flips and flips.typical,
    }


def agreement(decisions: Sequence[Decision]) -> float | None:
    flips = next((found for found in decisions if found.kind == "argmax"), None)
    return 1 - flips.flipped / flips.total if flips and flips.total else None


def lowest_agreement(rows: Iterable[dict[str, Any]]) -> float | None:
    return min((r["agreement"] for r in rows if r.get("agreement") is not None), default=None)
