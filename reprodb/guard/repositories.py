"""The project's git repository in a copy that has placeholders, which git cannot read."""

from __future__ import annotations

import os
from pathlib import Path

from reprodb.guard import small_files
from reprodb.guard.throwaway import Copy

_POINTER = "gitdir: "


def copy(into: Copy, root: str) -> None:
    """All but its objects, which one repository can borrow from another."""
    marks = (folder / ".git" for folder in (Path(root), *Path(root).parents))
    if (folder := next(filter(Path.exists, marks), None)) is None:
        return
    if folder.is_file():  # of a worktree or a submodule
        pointer, text = folder, os.fsdecode(folder.read_bytes()).strip()
        folder = (pointer.parent / text[len(_POINTER) :]).resolve()
        own = os.fsencode(_POINTER + into.inside(str(folder)))
        Path(into.for_writing(str(pointer))).write_bytes(own)
        if (folder / "commondir").is_file():
            folder = (folder / os.fsdecode((folder / "commondir").read_bytes()).strip()).resolve()
    if not (objects := (folder / "objects").resolve()).is_dir():
        return
    large = [str(objects), str(folder.resolve() / "lfs")]
    small_files.copy(into, str(folder), into.limits, but=large)
    place = Path(into.for_renaming(str(folder / "objects")))
    place.unlink()
    (place / "info").mkdir(parents=True)
    (place / "info" / "alternates").write_bytes(os.fsencode(objects) + b"\n")
