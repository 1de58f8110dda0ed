"""The command line under torchrun. Rank 0 runs the command, with a worker process for each rank.

Only their parent can replace the ranks when one dies, and carry on with the next case.
"""

from __future__ import annotations

import os

from reprodb.errors import ReprodbError

MAX_RANKS = 64


def world_size() -> int | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    size = os.environ.get("WORLD_SIZE", "1")
    if size != os.environ.get("LOCAL_WORLD_SIZE", size):
        raise ReprodbError(
            "The command line runs its ranks on one machine. Across several, call reprodb.record "
            "or reprodb.check from the script that torchrun starts."
        )
    return valid(size)


def is_idle() -> bool:
    return world_size() is not None and os.environ.get("RANK", "0") != "0"


def valid(size: object) -> int:
    if str(size) not in map(str, range(1, MAX_RANKS + 1)):
        raise ReprodbError(f"world_size must be from 1 to {MAX_RANKS}, not {size!r}.")
    return int(str(size))
