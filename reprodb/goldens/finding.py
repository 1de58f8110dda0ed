"""The stored case or record that a user means by a word."""

from __future__ import annotations

from reprodb.config import Project
from reprodb.engine import lineage
from reprodb.errors import ReprodbError
from reprodb.schema import case_names
from reprodb.schema.records import Record
from reprodb.store import manifest
from reprodb.store.folder import Store


def find_case(project: Project, word: str) -> str:
    """The stored case that a user means, whatever its letter case."""
    cases = Store(project.golden).cases()
    exact = [word] if word in cases else []
    folded = [case for case in cases if case.lower() == word.lower()]
    for matches in (exact, folded, case_names.named(word, cases)):
        if len(matches) == 1:
            return matches[0]
    raise case_names.unknown(word, cases, project.golden)


def find_record(project: Project, word: str) -> Record:
    """A record by the start of its id, or a case's baseline by the case's name."""
    store = Store(project.golden)
    if len(word) >= 4 and word.isalnum() and word not in store.cases():
        starts = f"golden-{word.lower()}", f"run-{word.lower()}"
        paths = (path for folder in store.folders() for path in store.all_manifests(folder))
        found = {r.id: r for r in (manifest.read(p) for p in paths if p.name.startswith(starts))}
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
