"""`prune`: which runs can go without changing what `check` or `breaks` says."""

from __future__ import annotations

import contextlib
import datetime
import os
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from reprodb.engine import lineage
from reprodb.errors import StoreError
from reprodb.goldens.drop_data import note_for
from reprodb.goldens.removing import Committed, withdraw
from reprodb.history import run_groups
from reprodb.history.analysis import Json
from reprodb.history.database import Database
from reprodb.history.entries import IndexEntry
from reprodb.history.transitions import grouped
from reprodb.store import dropped, files, manifest, pruned
from reprodb.store.folder import Store

_DATA = re.compile(r"([0-9a-f]{20})(-[0-9]+)?\.h5")
_ATTEMPTS = 64  # each analyses the case afresh


@dataclass
class Pruning:
    case: str
    kept: int
    removed: list[str] = field(default_factory=list)  # record ids
    manifests: list[Path] = field(default_factory=list)  # these two are deleted
    data: list[Path] = field(default_factory=list)
    size: int = 0
    seen: set[str] = field(default_factory=set)  # the ids that this plan took into account
    emptied: list[Path] = field(default_factory=list)  # committed, so never deleted
    held: list[Path] = field(default_factory=list)  # committed data, in its grace period
    held_size: int = 0
    bare: set[str] = field(default_factory=set)  # records that stay, without their data
    note: dropped.Note = field(default_factory=dropped.Note)


def plan(
    database: Database,
    folder: Path,
    keep: int,
    days: float,
    committed: Committed,
    drop_data: bool = False,
) -> Pruning | None:
    """Nothing goes from a case with a file that cannot be read: it might need any of the rest."""
    sound = len(database.problems)
    entries = database.entries(folder)
    if not entries:  # a case that was renamed may have left data behind
        case = database.store.case_of(folder)
        if not case or database.store.folder(case) != folder or len(database.problems) > sound:
            return None
        left = _files(database.store, folder, Pruning(case, 0), [], committed)
        return left if left.emptied or left.held else None
    answer = database.history(folder)
    known = lineage.read(database.project, entries[0].case)
    database.problems += map(str, known.problems)
    if database.store.folder(known.case) != folder:
        database.problems.append(f"{folder} holds {known.case}. Run `reprodb verify`.")
    if answer is None or len(database.problems) > sound:
        return Pruning(known.case, len(entries))
    whole = {*_needed_goldens(known), *_recent(entries, keep, days)}
    kept = _with_the_same_answer(database, folder, entries, {*answer["evidence"], *whole}, answer)
    gone = [entry.id for entry in entries if entry.id not in kept]
    pruning = Pruning(known.case, len(entries) - len(gone), gone, seen={e.id for e in entries})
    rest = [entry for entry in entries if entry.id in kept]
    try:
        # An earlier --drop-data holds whatever this one keeps, or committed data might never go.
        bare = set(dropped.noted(folder).records) - _needed_goldens(known)
        bare |= kept - whole if drop_data else set()
        used = {entry.data for entry in rest if entry.id not in bare}
        pruning.bare = {entry.id for entry in rest if entry.data not in used}
        pruning.note = note_for(database, folder, rest, pruning.bare)
    except StoreError as error:
        database.problems.append(str(error))
    if len(database.problems) > sound:
        return Pruning(known.case, len(entries))
    return _files(database.store, folder, pruning, entries, committed)


def _files(
    store: Store,
    folder: Path,
    pruning: Pruning,
    entries: Sequence[IndexEntry],
    committed: Committed,
) -> Pruning:
    """Fill in what happens to each file."""
    gone, expired = set(pruning.removed), committed.expired(folder)
    for path in store.all_manifests(folder):
        if manifest.id_of(path.name) in gone:
            (pruning.emptied if path in committed else pruning.manifests).append(path)
    named, unneeded = {e.data for e in entries}, gone | pruning.bare
    used = {e.data for e in entries if e.id not in unneeded}
    for path in sorted(folder.glob("data/*.h5")):
        found = _DATA.fullmatch(path.name)
        if not found or found[1] in used or not path.is_file() or not files.size(path):
            continue
        if path in committed:
            (pruning.emptied if path in expired else pruning.held).append(path)
        elif found[1] in named:  # any other may be that of a run being saved now
            pruning.data.append(path)
    freed = (*pruning.manifests, *pruning.data, *pruning.emptied)
    pruning.size, pruning.held_size = (
        sum(files.size(path) or 0 for path in paths) for paths in (freed, pruning.held)
    )
    return pruning


def carry_out(store: Store, pruning: Pruning) -> None:
    """A note comes first and data goes last. It stays if a record saved since the plan shares it.

    Data is set aside before a last look for such records. `Store.save` looks for its data after
    writing its manifest, so however the two interleave, one of them sees the other.
    Committed data needs no such care, since no new record relies on a file once it is listed.
    """

    def shared() -> set[Path]:
        paths = store.all_manifests(store.folder(pruning.case)) if pruning.data else []
        newer = [manifest.read(p) for p in paths if manifest.id_of(p.name) not in pruning.seen]
        hashes = {record.data.sha256[:20] for record in newer if record.data}
        return {path for path in pruning.data if path.name[:20] in hashes}

    dropped.add(store.folder(pruning.case), pruning.note)
    try:
        for path in pruning.manifests:
            path.unlink(missing_ok=True)
        withdraw(store.folder(pruning.case), pruning.emptied, pruning.held)
        unused = set(pruning.data) - shared()
        aside = {path: files.temporary_beside(path) for path in sorted(unused)}
        needed = unused  # should the last look fail
        try:
            for path, temporary in aside.items():
                _move(path, temporary)
            needed = unused & shared()
        finally:
            for path in needed:
                _move(aside[path], path)
        for temporary in aside.values():
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise StoreError(
            f"Cannot remove {error.filename}: {error.strerror}. What remains is whole; check the "
            "folder's permissions and prune again."
        ) from None
    if pruning.removed:
        pruned.note(store.path, pruning.removed)


def _move(source: Path, target: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # another `prune` was first
        os.replace(source, target)


def _needed_goldens(known: lineage.Lineage) -> set[str]:
    """All but those that are superseded, and whose own links another record carries on."""
    superseded = {name for record in known.records for name in record.supersedes}
    needed = [r for r in known.records if r.id not in superseded or r.kind == "retirement"]
    needed += known.baselines
    replaced = {name for record in needed for name in record.supersedes}
    past = {name for record in needed for name in record.past_baselines}
    return {record.id for record in needed} | {
        record.id
        for record in known.records
        if not (set(record.supersedes) <= replaced and set(record.past_baselines) <= past)
    }


def _recent(entries: Sequence[IndexEntry], keep: int, days: float) -> set[str]:
    start = datetime.datetime.now(datetime.timezone.utc) - datetime.timedelta(days=days)
    cutoff = start.isoformat(timespec="milliseconds")
    kept = {entry.id for entry in entries if entry.time > cutoff}
    for in_one in grouped(entries, lambda entry: entry.environment):
        kept.update(entry.id for entry in in_one[max(len(in_one) - keep, 0) :])
    return kept


def _claims(answer: Json) -> set[str]:
    claims = {repr((b["changes"], b["verdict"], b["certain"])) for b in answer["breaks"]}
    return claims | {"nondeterministic" for _ in answer["nondeterministic"]}


def _with_the_same_answer(
    database: Database, folder: Path, entries: Sequence[IndexEntry], kept: set[str], answer: Json
) -> set[str]:
    """Gaps make new neighbours, and with them new breaks. Keep more until there are none."""

    def enough(ids: set[str]) -> bool:
        rest = [entry for entry in entries if entry.id in ids]
        return _claims(database.analyse(folder, rest)) == _claims(answer) if rest else True

    # Code is named by the commit at which it was first seen, and ordered by that time.
    evidence = set(answer["evidence"])
    sides = (p for p in run_groups.gather(entries) if any(e.id in evidence for e in p.entries))
    named = kept | {runs.content.first.id for runs in sides}
    for choice in (kept, named):
        if enough(choice):
            return choice
    # Start from everything instead, and drop ever smaller stretches while that does no harm.
    kept = {entry.id for entry in entries}
    stretches = deque([[entry.id for entry in entries if entry.id not in named]])
    for _ in range(_ATTEMPTS):
        if not stretches:
            break
        stretch = stretches.popleft()
        if enough(kept.difference(stretch)):
            kept.difference_update(stretch)
        elif half := len(stretch) // 2:
            stretches += stretch[:half], stretch[half:]
    return kept
