"""One case run against one golden, doing no more work than the verdict needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

from reprodb import __version__
from reprodb.engine import expanding
from reprodb.engine.context import Context, Job
from reprodb.errors import WorkerDied
from reprodb.schema.calls import Step
from reprodb.schema.homes import without_home
from reprodb.schema.links import Link
from reprodb.schema.records import Record, Tolerance, now, same_files
from reprodb.schema.tensor_ids import Kind, TensorId
from reprodb.schema.terms import ALL, Terms
from reprodb.verdict import rule
from reprodb.verdict.replay import replayable
from reprodb.verdict.results import WITNESS_DIED, Comparison
from reprodb.verdict.start_state import differing


def settle(
    measure: Callable[[Sequence[Step]], tuple[Record, Record]],
    tolerances: Sequence[Tolerance],
    command: str = "",
    terms: Terms = ALL,
) -> Comparison:
    """Take each step that a judge asks for, until one answers. `measure` gets the steps so far."""
    taken: list[Step] = []
    while True:
        obtainable = [step for step in get_args(Step) if step not in taken]
        answer = rule.judge(*measure(taken), tolerances, obtainable, command, terms)
        if isinstance(answer, Comparison):
            return answer
        taken.append(answer)


class _Values(NamedTuple):
    """State to start from, as the worker's `replay` takes it."""

    arrays: Mapping[str, Any] = {}
    dtypes: Mapping[str, str] = {}

    @staticmethod
    def of(source: Record, names: Sequence[TensorId]) -> _Values:
        arrays = {str(name): source.array("state", name) for name in names}
        return _Values(arrays, {str(name): source.state[name].dtype for name in names})


class CaseRun:
    """Use inside `runner.case()`. Creating one runs the case, for its hashes."""

    def __init__(self, context: Context, job: Job, traced: bool = True) -> None:
        """A record that is neither stored nor explained need not be `traced`, which is quicker."""
        self.context, self.job, self._traced = context, job, traced
        self.call = expanding.Discreet(context.runner, job.script).call
        self._links: Sequence[Link] = []
        self._replayed = self._aligned = _Values()
        self._done: set[Step] = set()
        self._witness_died = self._lent = False
        self._run()

    def _run(self) -> None:
        job, context = self.job, self.context
        record = self.call.run(
            target=job.target,
            device=context.device,
            dtype=job.dtype,
            settings=context.settings,
            permissions=context.project.permissions,
            case=job.case,
            arrangement=job.arrangement,
            script=dataclasses.asdict(expanding.expanded(job.script)) if job.script else None,
        )
        record = self.call.translate(self._links) if self._links else record
        self._adopt(self.call.replay(*self._replayed) if self._replayed.arrays else record)

    def start_from(
        self, links: Sequence[Link], source: Record | None = None, names: Sequence[TensorId] = ()
    ) -> None:
        """Run again under the old names of `links`, with this state taken from `source`."""
        values = _Values.of(source, names) if source else _Values()
        if links != self._links or self._replayed.arrays:
            self._links, self._replayed, self._done = links, _Values(), set()
            self._adopt(self.call.translate(links))
        if values.arrays:
            self._replayed, self._done = values, set()
            self._adopt(self.call.replay(*values))

    def lend(self) -> None:
        """Before runs that leave it in any state, or end its process."""
        self._lent = True

    def restore(self) -> None:
        """Go back to the case's own names, and to the values that `align` chose."""
        if self._lent:
            self._links, self._replayed, self._done, self._lent = [], self._aligned, set(), False
            self.context.runner.start_clock()
            self._run()

    def _adopt(self, record: Record) -> None:
        self.record, job = record, self.job
        record.case, record.target, record.origin = job.label, job.target, job.origin
        record.script = job.script
        record.witness_error = expanding.hidden(record.witness_error, job.script)
        if job.origin == "pytest":  # whose id holds the test's parameters
            record.target = without_home(job.target)
        if self.job.definition:
            file, record.provenance.line = self.job.definition
            record.provenance.file = without_home(file)

    def align(self, golden: Record, others: Iterable[Record] = ()) -> None:
        """Start again from the golden's weights and inputs, where that can hide no edit.

        `others` are goldens that may have replayed the same values in place of the same build.
        """
        names = differing(golden, self.record)
        if not names:
            return
        golden = self.context.store.load(golden)
        kept = [name for name in names if golden.array("state", name) is not None]
        built = self.call.built_state(kept)
        built.environment, built.sources = self.record.environment, self.record.sources
        built.reached, built.script = self.record.reached, self.record.script
        safe = replayable(golden, built, others, lambda: self.call.drawn_state(self.job.target))
        self.start_from([], golden, safe)
        self._aligned = self._replayed

    def _measure(
        self, steps: Sequence[Step], state: Sequence[str], budget: float | None, *whole: list[Any]
    ) -> None:
        todo = [step for step in steps if step not in self._done]
        results, values = whole or ([], [])
        try:
            self._adopt(self.call.measure(todo, state, budget, results, values, self._traced))
        except WorkerDied:
            if "witness" not in todo or "world_size" in self.record.environment:
                raise
            self._witness_died, self._done = True, {"witness"}
            self._run()
            self._measure(steps, state, budget, *whole)
        self._done.update(todo)
        if self._witness_died and self.record.measurement:
            self.record.measurement.witness_problem = WITNESS_DIED

    def measured(self, *steps: Step) -> Record:
        """The record after these steps, to compare with another that is not stored either."""
        self._measure(steps, list(self.record.state), self.context.project.budget_mb * 1e6)
        return self.record

    def as_reference(self) -> Record:
        """All that a golden would hold, with every weight and every input but a script's."""
        state, budget = list(self.record.state), self.context.project.budget_mb * 1e6
        whole = [name for name in state if not (self.job.script and name.kind is Kind.INPUT)]
        self._measure(("values", "witness", "jitter"), state, budget, [], whole)
        return self.record

    def traced(self) -> Record:
        record = self.measured("witness")
        return dataclasses.replace(record, arrays={**record.arrays, **self.call.trace()})

    def beside(self, golden: Record, steps: Sequence[Step] = ("values",)) -> Record:
        """After these steps. Whole tensors are sent only where the golden has them too."""
        state, kept = differing(golden, self.record), golden.arrays.keys()
        if self.job.script:  # whose batches are compared whatever their names and shapes
            state += [name for name in self.record.state if name.kind is Kind.INPUT]
        results = [n for n in self.record.tensors if kept & {f"values/{n}", f"signs/{n}"}]
        self._measure(
            steps,
            state,
            0,
            results,
            [n for n in differing(golden, self.record) if f"state/{n}" in kept],
        )
        return self.record

    def against(
        self, golden: Record, command: str = "check", terms: Terms | None = None
    ) -> Comparison:
        terms = terms or self.context.terms
        if rule.settled_by_hashes(golden, self.record, terms):
            self.context.store.check_data(golden)
            return rule.compare(golden, self.record, terms=terms)
        golden = self.context.store.load(golden)

        def measure(steps: Sequence[Step]) -> tuple[Record, Record]:
            return golden, self.beside(golden, steps) if steps else self.record

        return settle(measure, self.context.project.tolerances(golden.case), command, terms)

    def complete(self, like: Record | None = None) -> Record:
        """The record to store. With the bits of `like`, it shares that one's measurements."""
        project = self.context.project
        own = self.record
        alike = like and like.measurement and (like.rules, like.bits) == (own.rules, own.bits)
        if like and alike and like.state.keys() == own.state.keys() and rule.identical(like, own):
            shared = ("state", "tensors", "unmasked", "measurement", "data")
            record = dataclasses.replace(own, arrays={}, **{n: getattr(like, n) for n in shared})
            record.edition = like.edition
            record.borrowed = like.borrowed or not same_files(like, own)
        else:
            budget = None if self.context.full else project.budget_mb * 1e6
            self._measure(get_args(Step), list(self.record.state), budget)
            record = dataclasses.replace(self.record)
        head, made = self.context.head, dataclasses.replace(record.provenance, time=now())
        made.commit, made.dirty, made.edits = head.commit, bool(head.edits), head.edits
        made.reprodb, record.provenance = __version__, made
        return record
