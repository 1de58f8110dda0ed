"""Commands that write, stopped part-way: by SIGKILL, or by a disk with no room."""

import contextlib
import random
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.faults.scene import Scene, baselines, breaks, code, finish, start, stored

VICTIM = Path(__file__).with_name("victim.py")


class Command:
    """What an undisturbed run does, to hold a disturbed one against."""

    def __init__(self, scene: Scene, name: str) -> None:
        options = {"record": ["--accept"], "accept": [scene.artifact], "prune": ["--keep", 0]}
        self.name, self.words = name, [name, *options[name]]
        with scene.fresh(), code(1e-3):
            self._old, before = baselines(), stored()
            started = time.monotonic()
            status, output = finish(start(*self.words, launcher=(VICTIM, "kill", 0)))
            assert status == 0, output
            self.seconds, self.changes = time.monotonic() - started, int(output.split()[-1])
            self._new, after, self._breaks = baselines(), stored(), breaks()
        assert after != before
        self._kept = {path: content for path, content in before.items() if path in after}

    def require_recovery(self) -> None:
        assert self._kept.items() <= stored().items(), "a stored file was lost or changed"
        found = baselines()
        assert all(found[case] in (old, self._new[case]) for case, old in self._old.items())
        assert self.name != "prune" or breaks() == self._breaks
        status, output = finish(start(*self.words))
        assert status == 0 and baselines() == self._new, output


def kill(scene: Scene, chance: random.Random, count: int) -> Counter[str]:
    """Most kills come just before a random write, since a random moment is rarely near one."""
    commands = [Command(scene, name) for name in ("record", "accept", "prune")]
    tally: Counter[str] = Counter()
    while tally.total() < count:
        command = commands[tally.total() % 3]
        with scene.fresh(), code(1e-3):
            if chance.random() < 0.75:
                point = chance.randint(1, command.changes)
                process = start(*command.words, launcher=(VICTIM, "kill", point))
            else:
                process = start(*command.words)
                time.sleep(chance.uniform(0, command.seconds))
                process.kill()
            if finish(process)[0] == -9:
                tally[f"kills of {command.name}"] += 1
            command.require_recovery()
    return tally


@contextlib.contextmanager
def _filled(disk: Path, room: int) -> Iterator[None]:
    free = shutil.disk_usage(disk).free
    assert free <= 2**26, f"{disk} has over 64 MB free. Give a small file system of its own."
    filler = disk / "filler"
    try:
        filler.write_bytes(bytes(max(free - room, 0)))
        yield
    finally:
        filler.unlink()


def fill_disk(scene: Scene, chance: random.Random, count: int) -> Counter[str]:
    """Without a small disk to fill, the kernel's limit on a file's size fails the same writes."""
    commands = [Command(scene, name) for name in ("record", "accept", "prune")[:count]]
    tally: Counter[str] = Counter()
    for trial in range(count):
        command, room = commands[trial % 3], int(2 ** chance.uniform(10, 17))
        with scene.fresh(scene.small_disk), code(1e-3):
            if scene.small_disk:
                with _filled(scene.small_disk, room):
                    status, output = finish(start(*command.words))
            else:
                status, output = finish(start(*command.words, launcher=(VICTIM, "limit", room)))
            assert status == 0 or (status == 2 and "Cannot write" in output), output
            assert not list(Path("golden").rglob("*.tmp"))
            tally["refused" if status else "completed"] += 1
            command.require_recovery()
    return tally
