"""Running new code on old weights, under each guess at their pairing, until one fits."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from reprodb.engine.case_run import CaseRun
from reprodb.engine.old_weights import OldWeights
from reprodb.errors import Aborted, CaseError
from reprodb.schema.records import Record
from reprodb.schema.tensor_ids import Kind, TensorId
from reprodb.schema.terms import ALL, Terms
from reprodb.verdict import rule
from reprodb.verdict.refactors import certifying, given_map, guessing, initialisers
from reprodb.verdict.refactors.certifying import Trial
from reprodb.verdict.refactors.structure import TABLES, WEIGHTS, Structure, traced_usage
from reprodb.verdict.results import Comparison
from reprodb.verdict.start_state import differing


class Prover:
    """It leaves the run under the golden's names, and on the golden's weights."""

    def __init__(
        self,
        run: CaseRun,
        golden: Record,
        terms: Terms = ALL,
        by_hand: Mapping[str, str] | None = None,
    ) -> None:
        """`golden` has its arrays."""
        run.start_from([])
        self._run, self._terms = run, terms
        self._values = OldWeights(golden, run)
        self.golden = self._values.record
        self.old = Structure(golden, traced_usage(golden))
        self.new = Structure(run.record, run.call.usage())
        self._given = given_map.links_of(by_hand or {}, self.old, self.new)

    @functools.cached_property
    def best(self) -> Trial:
        trials = []
        for guess in guessing.guesses(self.old, self.new, self._given):
            trials.append(self._try(guess))
            if certifying.fits(self.golden, trials[-1]):
                return trials[-1]
        best = certifying.likeliest(trials)
        return best if best is trials[-1] else self._try(best.guess)

    def _try(self, guess: guessing.Guess) -> Trial:
        run, golden, rivals = self._run, self.golden, self._terms.implementations
        links, trial = guessing.for_the_worker(guess, self.old, self.new), Trial(guess)
        run.start_from(links)
        names = differing(golden, run.record, any_dtype=rivals)
        if self._terms.own_weights:
            trial.kept = [name for name in names if name.kind is not Kind.INPUT]
            names = [name for name in names if name.kind is Kind.INPUT]
        self._values.find(names)
        run.start_from(links)
        trial.missing = [name for name in self._values.lacks(names) if name.kind not in TABLES]
        if trial.missing:
            return trial
        built = run.call.built_state(names)
        drawn = self._drawn(names)
        given = [
            n
            for n in names
            if not self._values.lacks([n])
            and initialisers.may_be_given(golden, built, n, drawn, rivals)
        ]
        trial.kept += [name for name in names if name not in given]
        trial.edited = [] if rivals else initialisers.edited(golden, built, names, drawn)
        run.start_from(links, golden, given)
        trial.gaps = certifying.gaps(golden, run.beside(golden), self._terms_of(trial))
        return trial

    def _drawn(self, names: list[TensorId]) -> list[str]:
        """A model that is handed over ready-built cannot be asked. Its values must tell."""
        if not names or (self._terms.implementations and not any(n.kind in TABLES for n in names)):
            return []
        if self._run.job.case is not None and not callable(self._run.job.case):
            return [
                n
                for n in names
                if n.kind in (*WEIGHTS, Kind.INPUT) and initialisers.looks_drawn(self.golden, n)
            ]
        return self._run.call.drawn_state(self._run.job.target)

    def _terms_of(self, trial: Trial) -> Terms:
        return certifying.terms_for(self.golden, self._run.record, self._terms, trial.kept)

    def verdict(self, command: str = "check") -> Comparison:
        if self.best.missing:
            return certifying.without_old_weights(self.best.missing)
        terms = self._terms_of(self.best)
        on_old_weights = self._run.against(self.golden, command, terms)
        return certifying.conclude(self.old, self.new, self.best, on_old_weights, terms)


def proof(run: CaseRun, golden: Record, plain: Comparison, command: str) -> Comparison | None:
    """None if there is nothing to prove. `plain` compares the two by their names."""
    if not certifying.worth_trying(golden, run.record, plain):
        return None
    try:
        return Prover(run, run.context.store.load(golden), run.context.terms).verdict(command)
    except Aborted:
        raise
    except CaseError as error:  # old values need not suit new code, as with a smaller vocabulary
        return rule.could_not_compare(f"It cannot run on the old weights. {error}")


def judged(run: CaseRun, golden: Record, plain: Comparison, command: str = "check") -> Comparison:
    """The verdict of `check` or `record`. Call `run.restore()` before going on with the run."""
    return certifying.for_check(
        plain, proof(run, golden, plain, command), run.context.project.allow
    )
