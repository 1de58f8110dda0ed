"""`prune --drop-data`: what to write down, so that `breaks` can do without a record's arrays."""

from __future__ import annotations

import itertools
import json
from collections.abc import Collection, Sequence
from pathlib import Path

from reprodb import environments
from reprodb.errors import StoreError
from reprodb.history import analysis
from reprodb.history.analysis import Json
from reprodb.history.database import Database
from reprodb.history.entries import IndexEntry
from reprodb.history.releases import Span
from reprodb.schema.decoding import decode
from reprodb.store import dropped, files, manifest
from reprodb.store.dropped import Judgment, Note


def note_for(
    database: Database, folder: Path, entries: Sequence[IndexEntry], bare: Collection[str]
) -> Note:
    """What the case's notes lack, if these `entries` stay and the `bare` lose their data.

    Committed data outlasts its note, and until it goes new records are compared with it.
    """
    known = dropped.noted(folder)
    on_disk = {path.name[:20] for path in folder.glob("data/*.h5") if files.size(path)}
    readable = [entry for entry in entries if entry.data in on_disk]
    going = {entry.id for entry in readable if entry.id in bare}
    if not going:
        return Note()
    note, at_hand = Note(sorted(going.difference(known.records))), {e.id for e in readable}
    try:
        for (old, new), verdict in _needed(database, folder, entries).items():
            key, before = dropped.pair(old, new), known.judgments.get(dropped.pair(old, new))
            lacking = before is None or len(before.tensors) < len(verdict["tensors"])
            if lacking and going & {old, new} and at_hand >= {old, new}:
                note.judgments[key] = decode(Judgment, json.loads(json.dumps(verdict)))
        if len(dropped.encode(note)[1]) > manifest.MAX_BYTES:
            raise ValueError(f"they are over the limit of {manifest.MAX_BYTES:,} bytes")
    except ValueError as error:
        raise StoreError(
            f"Cannot write down the breaks of {entries[0].case}: {error}. Prune it without "
            "--drop-data."
        ) from None
    return note


def _needed(
    database: Database, folder: Path, entries: Sequence[IndexEntry]
) -> dict[tuple[str, str], Json]:
    """Each comparison that `breaks` makes, under any --torch.

    Most only look for a break that was undone, and can do without their tensors.
    """
    found: dict[tuple[str, str], Json] = {}

    def judge(old: IndexEntry, new: IndexEntry) -> Json:
        if (old.id, new.id) not in found:
            found[old.id, new.id] = database.judge(folder, old, new)
        return found[old.id, new.id]

    releases = {(*environments.version(e.facts.get("torch")).release, 0, 0)[:3] for e in entries}
    spans = [Span(*ends) for ends in itertools.combinations_with_replacement(sorted(releases), 2)]
    answers = [analysis.analyse(entries, judge, span) for span in (None, *spans)]
    shown = {(b["from"]["id"], b["to"]["id"]) for answer in answers for b in answer["breaks"]}
    brief = {ids: v if ids in shown else v | {"tensors": []} for ids, v in found.items()}
    again = [analysis.analyse(entries, lambda a, b: brief[a.id, b.id], s) for s in (None, *spans)]
    return brief if again == answers else found
