"""Running the probes, and what they share: a case run another way, and put to the rule."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from reprodb.diagnose.explain.torch_settings import Settings
from reprodb.engine.context import Context
from reprodb.engine.judging import settle
from reprodb.engine.run import Run, running
from reprodb.engine.side import Job, Place, Side
from reprodb.errors import CaseError
from reprodb.probes import PROBES
from reprodb.schema.calls import Arrangement, BatchLayout, Need
from reprodb.schema.records import Record, Script
from reprodb.schema.tensor_ids import TensorId
from reprodb.schema.terms import ALL, Terms
from reprodb.verdict.probes.finding import Finding, could_not_probe
from reprodb.verdict.probes.repeat import Series
from reprodb.verdict.results import Comparison
from reprodb.verdict.rule import same_bits_with_decisions


@dataclass
class Options:
    runs: int = 10
    min_agreement: float = 0.99
    compile: bool = False
    resume: Script | None = field(default=None, kw_only=True)  # the command that resumes a script
    repro: bool = False  # whether `operators` is to write a script


def _only(record: Record, wanted: Callable[[TensorId], bool]) -> Record:
    tensors, unmasked = (
        {name: value for name, value in group.items() if wanted(name)}
        for group in (record.tensors, record.unmasked)
    )
    return dataclasses.replace(record, tensors=tensors, unmasked=unmasked)


class Prober:
    def __init__(self, context: Context, job: Job, options: Options) -> None:
        self.context, self.job, self.options = context, job, options
        self.plain = Side(job)
        self.series: Series | None = None  # which `repeat` and `train` share
        with self.run(self.plain) as run:
            self.record = run.measured()
            self.has_own_save = run.call.has_own_save()
        # Each side's record, and what has been measured of it.
        self._measured: WeakKeyDictionary[Side, tuple[Record, Sequence[Need]]] = WeakKeyDictionary()
        self._measured[self.plain] = self.record, ()

    def side(
        self, arrangement: Arrangement | None = None, settings: Settings | None = None
    ) -> Side:
        """The case, split or compiled in another way, or under other settings."""
        return Side(self.job, Place(settings=settings or {}), arrangement=arrangement)

    def run(self, side: Side) -> AbstractContextManager[Run]:
        return running(self.context, side)

    @functools.cached_property
    def layout(self) -> BatchLayout:
        with self.run(self.plain) as run:
            return run.call.batch_layout()

    def measured(self, side: Side, *needs: Need) -> Record:
        record, taken = self._measured.get(side, (None, ()))
        if record is None or not set(needs) <= {"values", *taken}:
            with self.run(side) as run:
                record = run.measured(*needs)
            self._measured[side] = record, needs
        return record

    def judge(
        self,
        base: Side,
        other: Side,
        wanted: Callable[[TensorId], bool] = lambda name: True,
        terms: Terms = ALL,
    ) -> Comparison:
        """As `check` would judge `other` against a golden of `base`, on the tensors `wanted`."""

        def measure(needs: Sequence[Need]) -> tuple[Record, Record]:
            old, new = (_only(self.measured(side, *needs), wanted) for side in (base, other))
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


def first_line(error: Exception) -> str:
    return str(error).splitlines()[0][:200]


def probe(context: Context, job: Job, names: Sequence[str], options: Options) -> Iterator[Finding]:
    """Raises if the case itself does not run. A failure within one probe is that one's `error`."""
    prober = Prober(context, job, options)
    for name in PROBES:
        if name not in names:
            continue
        try:
            finding: Finding = importlib.import_module(f"reprodb.probes.{name}").probe(prober)
        except CaseError as error:
            finding = could_not_probe(str(error))
        yield dataclasses.replace(finding, name=name, case=job.label)


def each(
    context: Context, jobs: Sequence[Job], names: Sequence[str], options: Options
) -> Iterator[Finding]:
    """Findings as they are made. Among several cases, one that does not run stops no other."""
    for job in jobs:
        try:
            yield from probe(context, job, names, options)
        except CaseError as error:
            if len(jobs) == 1:
                raise
            for name in names:
                yield dataclasses.replace(could_not_probe(str(error)), name=name, case=job.label)
