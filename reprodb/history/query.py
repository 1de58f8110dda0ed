"""`breaks`: the histories of several cases as one document, narrowed to what was asked."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from reprodb.errors import ReprodbError, suggest
from reprodb.history.analysis import Json
from reprodb.history.database import Database
from reprodb.history.releases import Span
from reprodb.history.run_groups import CONTENT
from reprodb.schema.terms import matches_any
from reprodb.store import manifest
from reprodb.verdict import summaries


def breaks(
    database: Database,
    cases: Sequence[str] = (),
    *,
    span: Span | None = None,
    facts: Sequence[str] = (),
    tensors: Sequence[str] = (),
) -> Json:
    folders = database.folders(cases)
    found = (database.history(folder, span) for folder in folders)
    histories = [history for history in found if history and history["records"]]
    if span is not None and not histories and not database.problems:
        raise ReprodbError("No record has a torch release in that range. Widen --torch.")
    document: Json = {
        key: [item for history in histories for item in history[key]]
        for key in ("breaks", "safe", "nondeterministic")
    }
    if facts:
        wanted = {fact.lower() for fact in facts}
        for key in ("breaks", "safe"):
            document[key] = [item for item in document[key] if wanted & _facts(item)]
        if unseen := wanted.difference(*map(_facts, document["breaks"] + document["safe"])):
            _require_facts(database, folders, unseen)
    if tensors:
        narrowed = [_narrowed(item, tensors) for item in document["breaks"]]
        document["breaks"] = [item for item in narrowed if item["tensors"]]
        if not document["breaks"]:
            _require_tensors(database, folders, tensors)
    document["cases"] = [
        {"name": history["case"], "records": history["records"], "classes": history["classes"]}
        for history in histories
    ]
    return {**document, "problems": list(dict.fromkeys(database.problems))}


def _facts(item: Json) -> set[str]:
    return {key.lower() for key in (*item["changes"], *item["bundled"])}


def _narrowed(item: Json, patterns: Sequence[str]) -> Json:
    """The break as it would read if the case had only these tensors."""
    kept = [tensor for tensor in item["tensors"] if matches_any(tensor["name"], patterns)]
    verdict = summaries.of_some_tensors(item["verdict"], (tensor["verdict"] for tensor in kept))
    if verdict != item["verdict"]:
        return {**item, "tensors": kept, "verdict": verdict, "cause": None, "message": ""}
    return {**item, "tensors": kept}


# A misspelt filter must not read as "nothing broke".


def _require_facts(database: Database, folders: list[Path], wanted: set[str]) -> None:
    known = {*CONTENT, "gpu", "cuda", "cudnn", "cublas", "driver", "rocm", "torch_build"}
    for folder in folders:
        if not wanted <= known:
            distinct = {entry.environment: entry.facts for entry in database.entries(folder)}
            known.update(key.lower() for facts in distinct.values() for key in facts)
    for fact in sorted(wanted - known):
        raise ReprodbError(f"No record has a fact {fact!r}. {suggest(fact, known)}")


def _require_tensors(database: Database, folders: list[Path], patterns: Sequence[str]) -> None:
    known: set[str] = set()
    for folder in folders:
        for entry in {entry.bits: entry for entry in database.entries(folder)}.values():
            known.update(manifest.read(folder / entry.file).tensors)
            if any(matches_any(name, patterns) for name in known):
                return
    raise ReprodbError(f"No record has a tensor {patterns[0]!r}. {suggest(patterns[0], known)}")
