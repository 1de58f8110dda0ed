"""What an unfinished matrix has saved so far, so that the same command can carry on."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

from reprodb.compare import compare, identical
from reprodb.config import Project
from reprodb.errors import ReprodbError, StoreError
from reprodb.records import Record, digest, source_hash
from reprodb.store import files, lineage, manifest
from reprodb.store.folder import Store
from reprodb.workflows.checking import replay_notes
from reprodb.workflows.outcome import Outcome
from reprodb.workflows.trial import Job


class Journal:
    """One small file per saved run, holding its id. Verdicts are worked out afresh."""

    def __init__(self, project: Project, command: object) -> None:
        self._project, self._store = project, Store(project.golden)
        self._folder = project.golden / ".cache" / f"matrix-{digest(command)[:16]}"

    def _path(self, where: object, job: Job) -> Path:
        return self._folder / digest([where, job.label, job.target])[:24]

    def note(self, where: object, job: Job, run: Record) -> None:
        with contextlib.suppress(StoreError):  # the run itself is safe
            files.write(self._path(where, job), run.id.encode())

    def recall(self, where: object, job: Job) -> Outcome | None:
        """The outcome of the run saved for `job`, unless its sources have been edited since."""
        try:
            run_id = files.read(self._path(where, job), 64).decode("ascii", "replace")
            if not run_id.isalnum():
                return None
            found = next(self._store.folder(job.label).glob(f"runs/run-{run_id}-*.json"))
            run, known = manifest.read(found), lineage.read(self._project, job.label)
            known.require_sound()
            if not (known.baselines and self._unedited(run)):
                return None
            golden, why = known.choose(run.environment)
            sides = [r if identical(golden, run) else self._store.load(r) for r in (golden, run)]
        except (ReprodbError, OSError, StopIteration):
            return None
        comparison = compare(sides[0], sides[1], self._project.tolerances(job.label))
        comparison.notes += [*replay_notes(run), "Saved before this command was interrupted."]
        return Outcome(job.label, comparison, job.target, golden, why, run, saved=run)

    def _unedited(self, run: Record) -> bool:
        return bool(run.sources) and all(
            source_hash(files.read(self._project.root / name, manifest.MAX_BYTES)) == recorded
            for name, recorded in run.sources.items()
        )

    def close(self) -> None:
        """The matrix is whole: giving the command again is a request for new runs."""
        shutil.rmtree(self._folder, ignore_errors=True)
