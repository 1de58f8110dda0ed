"""Which of a case's goldens still stand, and which is the baseline.

Nothing is ever rewritten: a golden names those it supersedes, so that any merge of two branches
is still a valid folder. What the merge left undecided is decided here.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from reprodb import environments
from reprodb.config import Project
from reprodb.errors import ReprodbError, StoreError
from reprodb.records import Fact, Record, digest
from reprodb.store import manifest
from reprodb.store.folder import Store

# Hosted runners change these from day to day, which must not void a difference accepted --here.
_INCIDENTAL = frozenset(["cpu", "driver", "libc", "numpy", "python"])


@dataclass
class Lineage:
    store: Store
    case: str
    records: list[Record] = field(default_factory=list)  # every golden and retirement
    goldens: list[Record] = field(default_factory=list)  # those that stand, one per environment
    baselines: list[Record] = field(default_factory=list)  # several after a merge, newest first
    damaged: dict[str, StoreError] = field(default_factory=dict)  # by id
    conflict: ReprodbError | None = None

    def require_sound(self) -> None:
        for problem in (*self.damaged.values(), self.conflict):
            if problem is not None:
                raise problem

    def exact(self, environment: Mapping[str, Fact]) -> Record | None:
        same = (g for g in self.goldens if not environments.changes(g.environment, environment))
        return next(same, None)

    def choose(self, environment: Mapping[str, Fact]) -> tuple[Record, str]:
        """The golden for an environment, and why. Results have no say in it."""
        if exact := self.exact(environment):
            return exact, "same environment"
        general = [
            golden
            for golden in self.goldens
            if golden.role != "exception"
            or environments.changes(golden.environment, environment).keys() <= _INCIDENTAL
        ]
        nearest = min(
            general or self.baselines,
            key=lambda g: (environments.distance(environment, g.environment), g.id),
        )
        if len(general) < 2:
            return nearest, "the only one" if len(self.goldens) < 2 else "the only general one"
        return nearest, f"the nearest of {len(general)} by device, torch version and hardware"


def agree(project: Project, store: Store, one: Record, other: Record) -> bool:
    from reprodb.compare import compare, identical

    if identical(one, other):
        return True
    return compare(store.load(one), store.load(other), project.tolerances(one.case)).passed


def read(project: Project, case: str) -> Lineage:
    store = Store(project.golden)
    lineage = Lineage(store, case)
    by_id = {}
    for path in store.manifests(store.folder(case)):
        try:
            record = manifest.read(path)
            by_id[record.id] = record
        except StoreError as error:
            lineage.damaged[path.name.split("-")[1].lower()] = error
    lineage.records = sorted(by_id.values(), key=lambda r: (r.provenance.time, r.id), reverse=True)
    superseded = {name for record in lineage.records for name in record.supersedes}
    past = {name for record in lineage.records for name in record.past_baselines}
    lineage.damaged = {k: v for k, v in lineage.damaged.items() if k not in superseded & past}
    accepted: dict[str, Record] = {}
    for record in sorted(lineage.records, key=lambda r: r.id in superseded):
        if record.role == "baseline" and record.acceptance not in past:
            accepted.setdefault(record.acceptance, record)
    lineage.baselines = list(accepted.values())
    standing = [r for r in lineage.records if r.kind == "golden" and r.id not in superseded]
    if not lineage.baselines:
        lost = {record.acceptance for record in standing} - past - set(by_id)
        for name in lost:
            message = (
                f"The baseline {name} of {case} is missing from {store.folder(case)}. Restore it "
                "from git, or set a new one with `reprodb record --accept`."
            )
            lineage.damaged.setdefault(name, StoreError(message, remedy="accept"))
        return lineage
    try:
        _settle(project, lineage, standing)
    except StoreError as error:
        lineage.damaged[lineage.baselines[0].id] = error
    return lineage


def _settle(project: Project, lineage: Lineage, standing: list[Record]) -> None:
    store, (baseline, *rivals) = lineage.store, lineage.baselines
    for rival in rivals:
        if not agree(project, store, rival, baseline):
            both = " and ".join(
                f"{r.id} (commit {(r.provenance.commit or 'unknown')[:8]}, {r.provenance.time})"
                for r in (rival, baseline)
            )
            lineage.conflict = ReprodbError(
                f"Two branches accepted different baselines for {lineage.case}: {both}. "
                "Run `reprodb record --accept` to settle it on the merged code.",
                remedy="accept",
            )
    current = {record.acceptance for record in lineage.baselines}
    kept = {name for record in lineage.baselines for name in record.keeps}
    places = set()
    for golden in standing:
        # One that was recorded on another branch has not met this baseline yet.
        vetted = golden.acceptance in current or golden.id in kept
        place = digest({k: v for k, v in golden.environment.items() if v is not None})
        if place not in places and (vetted or agree(project, store, baseline, golden)):
            places.add(place)
            lineage.goldens.append(golden)
