"""Prints, for each seed, what random file operations give on a real disk and under the overlay."""

import json
import os
import random
import shutil
import sys
from pathlib import Path

from reprodb.worker.guard import redirecting
from reprodb.worker.guard.overlay import Overlay

NAMES = ["a", "b", "new", "d", "d/a", "d/new", "d/e", "d/e/a", "new/a", "link/a", "link/new"]


def write(mode):
    def run(path, other):
        with open(path, mode) as file:
            file.write(other)

    return run


OPERATIONS = [
    *map(write, ["w", "a", "x", "r+"]),
    lambda path, other: Path(path).read_text(),
    lambda path, other: sorted(os.listdir(path)),
    lambda path, other: [os.path.isfile(path), os.path.isdir(path), Path(path).exists()],
    lambda path, other: os.remove(path),
    lambda path, other: os.rmdir(path),
    lambda path, other: os.mkdir(path),
    lambda path, other: os.makedirs(path, exist_ok=True),
    lambda path, other: shutil.rmtree(path),
    lambda path, other: os.replace(path, other),
    lambda path, other: shutil.copy2(path, other),
    lambda path, other: os.truncate(path, 1),
    lambda path, other: Path(path).touch(),
    lambda path, other: os.symlink(os.path.abspath("b"), path),
]


def contents():
    files = (
        os.path.join(top, name) for top, inner, names in os.walk(".") for name in inner + names
    )
    return {name: os.path.isfile(name) and Path(name).read_text() for name in sorted(files)}


def set_up(folder):
    (folder / "d/e").mkdir(parents=True)
    for name in ("a", "b", "d/a", "d/e/a"):
        (folder / name).write_text(f"mine {name}")
    (folder / "link").symlink_to("d")
    os.chdir(folder)
    return contents()


def operate(seed):
    draw, seen = random.Random(seed), []
    for _ in range(12):
        index, paths = draw.randrange(len(OPERATIONS)), draw.sample(NAMES, 2)
        try:
            seen.append([index, paths, OPERATIONS[index](*paths)])
        except OSError:
            seen.append([index, paths, "failed"])
    return [*seen, contents()]


top, seeds = Path(sys.argv[1]).resolve(), range(int(sys.argv[2]))
real = [set_up(top / f"real{seed}") and operate(seed) for seed in seeds]
before = [set_up(top / f"guarded{seed}") for seed in seeds]
(top / "scratch").mkdir()
redirecting.install(overlay := Overlay(str(top / "scratch"), [str(top / "scratch")]))
for seed in seeds:
    os.chdir(top / f"guarded{seed}")
    guarded = operate(seed)
    overlay.clear()
    print(json.dumps([real[seed], guarded, before[seed], contents()]))
