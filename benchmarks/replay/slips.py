"""Small mistakes that someone could make in a refactor, as edits to the model's source."""

from __future__ import annotations

import re
from collections.abc import Iterator

from benchmarks.replay.clones import Files
from benchmarks.replay.repositories import Repository

_EPSILON = (
    (r"nn\.LayerNorm\(([\w.]+)\)", r"nn.LayerNorm(\1, eps=1e-4)"),
    (r"(norm_class = .*)nn\.LayerNorm\b", r"\1partial(nn.LayerNorm, eps=1e-4)"),
    (r"(F\.layer_norm\(.*)1e-5\)", r"\g<1>1e-4)"),
)


def planted(repository: Repository, files: Files) -> Iterator[tuple[str, Files]]:
    """Each slip's name, and the files with it. It may miss the code that a case runs."""
    slips = {
        "feed-forward times 1.001": ((repository.feed_forward, r"\g<0> * 1.001"),),
        "epsilon times 10": _EPSILON,
    }
    for name, edits in slips.items():
        edited = dict(files)
        for path in files.keys() & repository.models:
            for pattern, replacement in edits:
                edited[path] = re.sub(pattern, replacement, edited[path])
        yield name, edited
