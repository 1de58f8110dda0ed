"""Reading the sheets in other jobs' artifacts, which a fork may have written."""

from __future__ import annotations

import json
from pathlib import Path

from reprodb.ci.artifacts import walk
from reprodb.engine import shards
from reprodb.errors import ReprodbError
from reprodb.report.sheet import FILE, Sheet
from reprodb.schema.decoding import decode
from reprodb.schema.records import VERDICTS

MAX_BYTES = 2**23  # of one sheet
MAX_SHEETS = 256  # as many jobs as a matrix can have


def read(folder: Path) -> list[Sheet]:
    """A job that is missing or unreadable becomes a problem, so that it cannot pass unseen."""
    paths = [path for path in walk(folder) if path.name.lower() == FILE]
    if not paths:
        raise ReprodbError(
            f"There are no reports in {folder}. Have each job upload its `records` output, and "
            "download them here without merge-multiple."
        )
    if len(paths) > MAX_SHEETS:
        raise ReprodbError(f"{folder} has more than {MAX_SHEETS} reports. Combine fewer at once.")
    sheets = [_sheet(path) for path in paths]
    for job in sorted({sheet.job for sheet in sheets}):
        own = [sheet for sheet in sheets if sheet.job == job]
        expected = max(sheet.jobs for sheet in own)
        if len(own) < expected:
            problem = f"Only {len(own)} of {expected} jobs left a report. See the others' logs."
            sheets.append(Sheet(name=job, problem=problem))
        elif problem := shards.problem([sheet.shard for sheet in own if sheet.shard]):
            sheets.append(Sheet(name=job, problem=problem))
    return sheets


def _sheet(path: Path) -> Sheet:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
        sheet = decode(Sheet, json.loads(path.read_bytes()))
        if not (sheet.cases or sheet.problem or sheet.shard):
            raise ValueError("it has no cases")
        if any(entry.verdict not in VERDICTS for entry in sheet.cases):
            raise ValueError("it has an unknown verdict")
    except (OSError, ValueError, RecursionError) as error:
        problem = f"Its report cannot be read: {error}. Use one version of the Action in all jobs."
        return Sheet(name=path.parent.name, problem=problem)
    return sheet
