"""Looking after stored records without running anything: find, verify, forget."""

from __future__ import annotations

import dataclasses
import datetime
from dataclasses import dataclass, field
from pathlib import Path

from reprodb.config import Project
from reprodb.errors import ReprodbError, StoreError, suggest
from reprodb.records import Provenance, Record, split_target, split_variant, variant
from reprodb.store import lineage, manifest
from reprodb.store.folder import Store


def find_case(project: Project, word: str) -> str:
    """The stored case that a user means, whatever its letter case."""
    cases = Store(project.golden).cases()
    for matches in (
        [case for case in cases if case == word],
        [case for case in cases if case.lower() == word.lower()],
        [case for case in cases if split_variant(case)[0] == word],
    ):
        if len(matches) == 1:
            return matches[0]
    raise ReprodbError(
        f"There is no case {word!r} in {project.golden}. {suggest(word, cases)} "
        "`reprodb list` shows what is recorded."
    )


def find_record(project: Project, word: str) -> Record:
    """A record by the start of its id, or a case's baseline by the case's name."""
    store = Store(project.golden)
    if len(word) >= 4 and word.isalnum() and word not in store.cases():
        patterns = (f"*/golden-{word.lower()}*.json", f"*/runs/run-{word.lower()}*.json")
        found = {r.id: r for p in patterns for r in map(manifest.read, store.path.glob(p))}
        if len(found) > 1:
            raise ReprodbError(f"{word} starts several ids: {', '.join(found)}. Give more of it.")
        if found:
            return found.popitem()[1]
    known = lineage.read(project, find_case(project, word))
    for problem in known.damaged.values():
        raise problem
    if known.baselines:
        return known.baselines[0]
    latest = max(store.records(known.case), key=lambda r: r.provenance.time, default=None)
    if latest is None:
        raise ReprodbError(f"{known.case} was renamed. `reprodb list` shows what is recorded.")
    return latest


@dataclass
class Verification:
    records: int = 0
    problems: list[str] = field(default_factory=list)
    lost: set[Path] = field(default_factory=set)
    repaired: list[Path] = field(default_factory=list)

    def add(self, error: ReprodbError, advice: str = "") -> None:
        self.problems.append(f"{error}{advice}")
        if isinstance(error, StoreError) and error.lost:
            self.lost.add(error.lost)


def verify(project: Project) -> Verification:
    """Read every byte that is stored, and say what is wrong with any of it."""
    store, result = Store(project.golden), Verification()
    for folder, case in store.held().items():
        if store.folder(case) != folder:
            result.add(store.misplaced(folder, case))
            continue
        known = lineage.read(project, case)
        replaced = {name for record in known.records for name in record.supersedes}
        replaced &= {name for record in known.records for name in record.past_baselines}
        for problem in known.problems:
            result.add(problem)
        for path in store.all_manifests(folder):
            result.records += 1
            try:
                store.load(manifest.read(path))
            except StoreError as error:
                retired = manifest.id_of(path.name) in replaced
                advice = f" It is no longer in use, so you may delete {path.name}." * retired
                result.add(error, advice)
    if not result.records and not result.problems:
        raise ReprodbError(f"There are no records in {project.golden}. Check --golden.")
    result.problems = list(dict.fromkeys(result.problems))
    return result


def forget(project: Project, word: str, renamed_to: str | None = None) -> list[str]:
    """Retire or rename a case and its variants, and return their names."""
    store = Store(project.golden)
    cases = [case for case in store.cases() if word in (case, split_variant(case)[0])]
    lineages = [lineage.read(project, case) for case in cases or [find_case(project, word)]]
    if renamed_to is None:
        lineages = [known for known in lineages if known.baselines or known.damaged]
        if not lineages:
            raise ReprodbError(f"{word} has no goldens left to retire.")
        for known in lineages:
            _retire(known)
        return [known.case for known in lineages]
    for known in lineages:
        known.require_sound()
        new = variant(split_target(renamed_to)[1] or renamed_to, split_variant(known.case)[1])
        # Copies left by an interrupted rename do not count, so that it can be run again.
        ours = {(record.bits, record.provenance.time) for record in store.records(known.case)}
        taken = any((r.bits, r.provenance.time) not in ours for r in store.records(new))
        if not renamed_to.strip() or new == known.case or taken:
            raise ReprodbError(
                f"Cannot rename to {new!r}: it is taken or empty. Choose another name."
            )
        by_target = any(record.origin == "target" for record in known.baselines)
        if by_target and not split_variant(new)[0].isidentifier():
            raise ReprodbError(f"{renamed_to!r} is not a function's name or a target.")
    for known in lineages:
        _rename(project, known, renamed_to)
    return [known.case for known in lineages]


def _retire(known: lineage.Lineage) -> None:
    names = {*known.damaged, *(record.id for record in known.records)}
    names.update(name for record in known.records for name in record.supersedes)
    now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")
    known.store.save(
        Record(
            known.case,
            kind="retirement",
            supersedes=sorted(names),
            past_baselines=sorted(names),
            provenance=Provenance(now),
        )
    )


def _rename(project: Project, known: lineage.Lineage, new: str) -> None:
    """Write every record under the new name, and only then remove the old files."""
    store, folder = known.store, known.store.folder(known.case)
    paths = store.all_manifests(folder)
    records = {record.id: record for record in map(manifest.read, paths)}
    moved = split_target(new)[1] and "::" not in new
    name = split_target(new)[1] if moved else new
    case, ids = variant(name, split_variant(known.case)[1]), dict[str, str]()

    def copied(old_id: str) -> str:
        if old_id in records and old_id not in ids:
            old = records[old_id]
            target = old.target
            if old.origin == "target" and target:
                target = project.target(new) if moved else f"{split_target(target)[0]}:{name}"
            links = {
                link: sorted(map(copied, getattr(old, link)))
                for link in ("supersedes", "past_baselines", "keeps")
            }
            renamed = dataclasses.replace(
                store.load(old), case=case, target=target, baseline=copied(old.baseline)
            )
            vars(renamed).update(links)
            ids[old_id] = store.save(renamed).id
        return ids.get(old_id, old_id)

    for path in store.manifests(store.folder(case)):
        if path.name.startswith("retirement-"):  # from when the case last had this name
            path.unlink()
    for record in sorted(records.values(), key=lambda record: len(record.supersedes)):
        copied(record.id)
    _retire(known)  # so that a branch which still records the old name does not revive it
    data = {store.data_path(known.case, record.data) for record in records.values() if record.data}
    for path in (*paths, *data):
        path.unlink()
    for empty in (folder / "runs", folder / "data"):
        if empty.is_dir() and not any(empty.iterdir()):
            empty.rmdir()
