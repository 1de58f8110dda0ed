"""One case run against one golden, doing no more work than the verdict needs."""

from __future__ import annotations

import dataclasses
import datetime
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reprodb import __version__, git
from reprodb.config import Project
from reprodb.errors import CaseError, WorkerDied
from reprodb.runner import Runner
from reprodb.schema.records import STALE, Fact, Record, variant
from reprodb.store.folder import Store
from reprodb.verdict import Comparison, compare, identical
from reprodb.verdict.noise import NoiseModel
from reprodb.verdict.replay import replayable
from reprodb.verdict.start_state import differing

_EVERY_STEP = ("witness", "jitter", "repeat")


@dataclass
class Job:
    """A case to run: from its target, or in process from `case`, a function or a built case."""

    name: str
    target: str
    dtype: str | None = None
    named: bool = field(default=True, kw_only=True)  # asked for by name, not as one of many
    origin: str = "target"
    case: Any = None
    definition: tuple[str, int] | None = None  # file and line, where `case` cannot tell
    ranks: int | None = None  # the world size of its baseline
    arrangement: dict[str, Any] | None = None  # how a probe splits, pads or compiles the case

    @property
    def label(self) -> str:
        return variant(self.name, self.dtype)


@dataclass
class Context:
    """What all the cases of one command share."""

    project: Project
    runner: Runner
    device: str | None = None
    full: bool = False
    settings: dict[str, Fact] = field(default_factory=dict)  # switches to force

    @functools.cached_property
    def store(self) -> Store:
        return Store(self.project.golden)

    @functools.cached_property
    def head(self) -> git.Head:
        return git.head(self.project.root, Path(self.project.golden))


class CaseRun:
    """Use inside `runner.case()`. Creating one runs the case, for its hashes."""

    def __init__(self, context: Context, job: Job, traced: bool = True) -> None:
        """A record that is neither stored nor explained need not be `traced`, which is quicker."""
        self._context, self._job, self._traced = context, job, traced
        self._runner = context.runner
        self._replayed: dict[str, Any] = {}
        self._done: set[str] = set()
        self._witness_problem = ""
        self._run()

    def _run(self) -> None:
        job, context = self._job, self._context
        given = {} if job.case is None else {"case": job.case}
        if job.arrangement is not None:
            given["arrangement"] = job.arrangement
        self._ask(
            "run",
            target=job.target,
            device=context.device,
            dtype=job.dtype,
            settings=context.settings,
            **given,
        )
        if self._replayed:
            self._ask("replay", arrays=self._replayed)

    def _ask(self, method: str, **arguments: Any) -> None:
        record = self.record = self._runner.record(method, **arguments)
        record.case, record.target, record.origin = (
            self._job.label,
            self._job.target,
            self._job.origin,
        )
        if self._job.definition:
            record.provenance.file, record.provenance.line = self._job.definition

    def align(self, golden: Record, others: Iterable[Record] = ()) -> None:
        """Start again from the golden's weights and inputs, where that can hide no edit.

        `others` are goldens that may have replayed the same values in place of the same build.
        """
        names = differing(golden, self.record)
        if not names:
            return
        golden = self._context.store.load(golden)
        kept = [name for name in names if golden.array("state", name) is not None]
        built = self._runner.record("built_state", whole=kept)
        built.environment, built.sources = self.record.environment, self.record.sources
        drawn = functools.partial(self._runner.call, "drawn_state", target=self._job.target)
        safe = replayable(golden, built, others, drawn)
        self._replayed = {name: golden.array("state", name) for name in safe}
        if self._replayed:
            self._ask("replay", arrays=self._replayed)

    def _measure(
        self,
        steps: Sequence[str],
        state: Iterable[str],
        budget: float | None,
        whole: Sequence[str] = (),
    ) -> None:
        state, todo = list(state), [step for step in steps if step not in self._done]
        wanted = {"state": state, "budget": budget, "whole": list(whole), "traced": self._traced}
        try:
            self._ask("measure", steps=todo, **wanted)
        except WorkerDied:
            if "witness" not in todo or "world_size" in self.record.environment:
                raise
            self._witness_problem = "the float64 run ended the process, perhaps for lack of memory"
            self._done = {"witness"}
            self._run()
            self._measure(steps, state, budget, whole)
        self._done.update(todo)
        if self._witness_problem and self.record.measurement:
            self.record.measurement.witness_problem = self._witness_problem

    def measured(self, *steps: str) -> Record:
        """The record after these steps, to compare with another that is not stored either."""
        self._measure(steps, self.record.state, self._context.project.budget_mb * 1e6)
        return self.record

    def against(self, golden: Record) -> Comparison:
        store, tolerances = self._context.store, self._context.project.tolerances(golden.case)
        if identical(golden, self.record):
            store.check_data(golden)
            return compare(golden, self.record)
        golden = store.load(golden)
        state = differing(golden, self.record)
        whole = [
            name
            for name in self.record.tensors
            if golden.array("values", name) is not None or golden.array("signs", name) is not None
        ]
        whole += [f"state/{name}" for name in state if golden.array("state", name) is not None]

        def after(*steps: str) -> Comparison:
            self._measure(steps, state, 0, whole)
            return compare(golden, self.record, tolerances)

        if state or golden.bits == self.record.bits:
            comparison = after()
            if comparison.verdict == STALE or golden.bits == self.record.bits:
                return comparison
        comparison = after("witness")
        # Before blaming precision, make sure that this run's floor was not luck.
        if comparison.cause == "precision" or NoiseModel(self.record).far_tensors():
            comparison = after("jitter")
        if self._witness_problem and comparison.passed and NoiseModel(golden).facts.witness:
            raise CaseError(
                f"The bits differ, and {self._witness_problem}. Without it a small bug would "
                "pass. Free some memory, lower --jobs, or make the case smaller."
            )
        return comparison

    def complete(self, like: Record | None = None) -> Record:
        """The record to store. With the bits of `like`, it shares that one's measurements."""
        project = self._context.project
        own = self.record
        if like and like.measurement and like.rules == own.rules and identical(like, own):
            record = dataclasses.replace(
                own,
                state=like.state,
                tensors=like.tensors,
                unmasked=like.unmasked,
                measurement=like.measurement,
                data=like.data,
                arrays={},
            )
        else:
            budget = None if self._context.full else project.budget_mb * 1e6
            self._measure(_EVERY_STEP, self.record.state, budget)
            record = dataclasses.replace(self.record)
        commit, edits = self._context.head.commit, self._context.head.edits
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")
        record.provenance = dataclasses.replace(
            record.provenance,
            time=now,
            commit=commit,
            dirty=bool(edits),
            edits=edits,
            reprodb=__version__,
        )
        return record


def light(record: Record) -> Record:
    """Without arrays, for keeping while other cases run."""
    return dataclasses.replace(record, arrays={})
