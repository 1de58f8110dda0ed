"""The history branch: runs that CI appended, laid out as they are in the golden folder.

Files are named by content, so appending never conflicts. A push that loses a race is rebuilt on
the winner's commit, and nothing is ever forced.
"""

from __future__ import annotations

import os
import random
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from reprodb import git
from reprodb.errors import ReprodbError, StoreError
from reprodb.store import files, manifest, pruned
from reprodb.store.folder import Store, folder_name

BRANCH = "reprodb-history"
RUN_FILE = re.compile(
    r"[a-z0-9_@-]+/(runs/run-[0-9a-f]{12}-[0-9a-f]{8}\.json|data/[0-9a-f]{20}\.h5)"
)
MAX_FILE_BYTES = 2**30

_REF = f"refs/heads/{BRANCH}"
_PULLED = "refs/reprodb/history"
_RACES = 64  # each lost race is another job's win, so this many jobs may push at once
_FAILURES = 3
_BOT = {
    "user.name": "github-actions[bot]",
    "user.email": "41898282+github-actions[bot]@users.noreply.github.com",
    "commit.gpgsign": "false",
}


def locate(golden: Path, project: git.Repository) -> tuple[git.Repository, str]:
    """A project's repository from its root, and the golden folder's path within it."""
    top = project.toplevel()
    if top is None or not golden.is_relative_to(top):
        raise ReprodbError(f"{golden} is not in a git repository. Use a clone of the project.")
    return git.Repository(top, project.variables), golden.relative_to(top).as_posix()


def append(
    url: str, runs: Path, folder: str, message: str, config: Mapping[str, str] | None = None
) -> int:
    """Push the runs of the store at `runs` under `folder`, and return how many were new."""
    found = (path.relative_to(runs).as_posix() for path in sorted(runs.glob("*/*/*")))
    names = [name for name in found if RUN_FILE.fullmatch(name)]
    if not names:
        return 0
    with git.scratch(url, {**_BOT, **(config or {})}) as repository:
        paths = b"".join(os.fsencode(runs.resolve() / name) + b"\n" for name in names)
        ids = repository.run("hash-object", "-w", "--no-filters", "--stdin-paths", feed=paths)
        entries = dict(zip(names, ids.decode().split(), strict=True))
        races = failures = 0
        tip = _tip(repository, "origin")
        while True:
            try:
                return _push(repository, tip is not None, entries, folder, message)
            except git.GitError:
                time.sleep(random.uniform(0, min(0.2 * 2 ** (races + failures), 3)))
                before, tip = tip, _tip(repository, "origin")
                if tip == before:
                    failures += 1
                else:
                    races += 1
                if races > _RACES or failures >= _FAILURES:
                    raise


def _tip(repository: git.Repository, remote: str) -> str | None:
    listed = map(str.split, repository.text("ls-remote", "--", remote, _REF).splitlines())
    return next((commit for commit, name in listed if name == _REF), None)


def _push(
    repository: git.Repository, exists: bool, entries: dict[str, str], folder: str, message: str
) -> int:
    parent = []
    if exists:
        repository.run("fetch", "--quiet", "--no-tags", "--depth=1", "origin", f"+{_REF}:{_REF}")
        present = repository.files(_REF, folder)
        entries = {name: blob for name, blob in entries.items() if name not in present}
        parent = ["-p", _REF]
    if not entries:
        return 0
    repository.run("read-tree", _REF if exists else "--empty")
    prefix = "" if folder == "." else f"{folder}/"
    listing = "".join(f"100644 {blob}\t{prefix}{name}\0" for name, blob in entries.items())
    repository.run("update-index", "--add", "-z", "--index-info", feed=os.fsencode(listing))
    tree = repository.text("write-tree", "--missing-ok")
    commit = repository.text("commit-tree", tree, *parent, "-m", message)
    repository.run("push", "--quiet", "--no-thin", "--no-verify", "origin", f"{commit}:{_REF}")
    return sum(name.endswith(".json") for name in entries)


@dataclass
class Pulled:
    new: dict[str, int] = field(default_factory=dict)  # case -> runs
    present: int = 0
    pruned: int = 0
    problems: list[str] = field(default_factory=list)


def pull(golden: Path, root: Path, remote: str) -> Pulled:
    """Copy the branch's runs into the golden folder. Goldens and branches stay as they are."""
    repository, folder = locate(golden, git.Repository(root))
    try:
        if _tip(repository, remote) is None:
            raise ReprodbError(
                f"{remote} has no branch {BRANCH}. Set `history: true` on the Action, and let it "
                "run once."
            )
        repository.run("fetch", "--quiet", "--no-tags", "--", remote, f"+{_REF}:{_PULLED}")
    except git.GitError as error:
        raise ReprodbError(f"{error} Check --remote and your access to it.") from None
    listed = {n: b for n, b in repository.files(_PULLED, folder).items() if RUN_FILE.fullmatch(n)}
    runs = [name for name in listed if name.endswith(".json")]
    if not runs:
        raise ReprodbError(f"{BRANCH} has no runs under {folder}/. Check --golden.")
    absent, dropped = [name for name in runs if not files.size(golden / name)], pruned.ids(golden)
    missing = [name for name in absent if manifest.id_of(name) not in dropped]
    result = Pulled(present=len(runs) - len(absent), pruned=len(absent) - len(missing))
    store = Store(golden)
    contents = repository.blobs([listed[name] for name in missing], manifest.MAX_BYTES)
    for name, content in zip(missing, contents, strict=True):
        try:
            if content is None:
                raise StoreError("it is too large")
            record = manifest.parse(Path(name), content)
            if folder_name(record.case) != name.split("/")[0]:
                raise StoreError("it is in another case's folder")
            data = None
            if record.data and not store.lasting_data_path(record.case, record.data).exists():
                blob = listed.get(f"{folder_name(record.case)}/data/{record.data.sha256[:20]}.h5")
                data = next(repository.blobs([blob], MAX_FILE_BYTES)) if blob else None
                if data is None or sha256(data).hexdigest() != record.data.sha256:
                    raise StoreError("its data file is missing, too large or damaged")
        except StoreError as error:
            result.problems.append(f"Skipped {name} of {BRANCH}: {error.reason}.")
            continue
        if record.data and data is not None:
            store.write_data(record.case, record.data, data)
        files.write(golden / name, content)
        result.new[record.case] = result.new.get(record.case, 0) + 1
    return result
