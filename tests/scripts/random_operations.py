"""Prints, for each seed, what random file operations give on a real disk and under the guard.

python random_operations.py FOLDER SEEDS COPIED WRITERS...
COPIED is "all", or "none" to leave every file and folder of the project a stand-in.
"""

import ctypes
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

from reprodb.guard import throwaway
from reprodb.guard.guarding import Guard
from reprodb.guard.supervisor import Supervisor
from reprodb.runner import temporary

NAMES = """a b new d d/a d/new d/e d/e/a new/a link/a link/new to_a far/a far/new ../beside/a
    ../beside/new d/../b""".split()
LIBC = ctypes.CDLL(None)


def write(mode):
    def run(path, other):
        with open(path, mode) as file:
            file.write("python")

    return run


def entries(path, other):
    return sorted((e.name, e.is_symlink(), e.is_dir(), e.is_file()) for e in os.scandir(path))


def compiled_open(flags):
    def run(path, other):
        if (descriptor := LIBC.open(path.encode(), flags, 0o644)) < 0:
            return "failed"
        done = os.write(descriptor, b"compiled") if flags else os.read(descriptor, 99).decode()
        os.close(descriptor)
        return done

    return run


def program(command):
    def run(path, other):
        done = subprocess.run(command.format(path, other), shell=True, capture_output=True)
        return [done.returncode == 0, done.stdout.decode()]

    return run


def child_python(path, other):
    text = "import sys; open(sys.stdin.read(), 'a').write('child')"
    command = [sys.executable, "-c", text]
    return subprocess.run(command, input=path.encode(), capture_output=True).returncode


PYTHON = [
    *map(write, ["w", "a", "x", "r+"]),
    entries,
    lambda path, other: Path(path).read_text(),
    lambda path, other: sorted(os.listdir(path)),
    lambda path, other: [os.path.isfile(path), os.path.isdir(path), os.path.islink(path)],
    lambda path, other: os.remove(path),
    lambda path, other: os.rmdir(path),
    lambda path, other: os.mkdir(path),
    lambda path, other: os.makedirs(path, exist_ok=True),
    lambda path, other: shutil.rmtree(path),
    lambda path, other: os.replace(path, other),
    lambda path, other: bool(shutil.copy2(path, other)),
    lambda path, other: os.truncate(path, 1),
    lambda path, other: os.chmod(path, 0o700),
    lambda path, other: Path(path).touch(),
    lambda path, other: os.symlink(os.path.abspath("b"), path),
    lambda path, other: os.path.isfile(path) and os.link(os.path.realpath(path), other),
]
COMPILED = [
    compiled_open(os.O_RDONLY),
    compiled_open(os.O_WRONLY | os.O_CREAT | os.O_TRUNC),
    compiled_open(os.O_WRONLY | os.O_APPEND),
    compiled_open(os.O_RDWR),
    lambda path, other: LIBC.remove(path.encode()),
    lambda path, other: LIBC.mkdir(path.encode(), 0o755),
    lambda path, other: LIBC.rename(path.encode(), other.encode()),
    lambda path, other: LIBC.truncate(path.encode(), ctypes.c_long(2)),
    lambda path, other: LIBC.chmod(path.encode(), 0o700),
    lambda path, other: LIBC.utime(path.encode(), None),
]
PROGRAMS = [
    *map(program, ["cat {}", "echo shell >> {}", "rm -rf {}", "mkdir -p {}", "touch {}"]),
    *map(program, ["mv -T {} {}", "cp {} {}", "chmod 700 {}"]),
]
# Each kind of writer's operations, and whether it names files by their absolute paths.
WRITERS = {
    "python": (PYTHON, False),
    "absolute-python": ([*PYTHON, child_python], True),
    "compiled": (COMPILED, False),
    "absolute-compiled": (COMPILED, True),
    "programs": (PROGRAMS, False),
    "absolute-programs": (PROGRAMS, True),
}


def contents(home, exactly=False):
    found = {}
    for top, folders, files in os.walk(home):
        for path in (Path(top, name) for name in folders + files):
            status = path.lstat()
            seen = [path.is_symlink(), path.is_file() and path.read_text(), status.st_mode & 0o100]
            found[str(path.relative_to(home))] = [*seen, status.st_ctime_ns] if exactly else seen
    return found


def set_up(home):
    for name in "project/a project/b project/d/a project/d/e/a beside/a elsewhere/a".split():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(f"mine {name}")
    (home / "project/link").symlink_to("d")
    (home / "project/to_a").symlink_to("d/a")
    (home / "project/far").symlink_to(home / "elsewhere")


def operate(seed, home, writers):
    draw, seen = random.Random(seed), []
    for _ in range(12):
        operations, is_absolute = WRITERS[writer := draw.choice(writers)]
        index, names = draw.randrange(len(operations)), draw.sample(NAMES, 2)
        paths = [f"{home}/project/{name}" if is_absolute else name for name in names]
        try:
            seen.append([writer, index, names, operations[index](*paths)])
        except OSError:
            seen.append([writer, index, names, "failed"])
    return [*seen, contents(home)]


def guarded(scratch, home, seeds, copied, writers):
    guard = Guard(scratch, str(home), [], is_first_rank=True)
    if copied == "none":
        guard.copy.limits = throwaway.Limits(0, 0, 0)
    for seed in seeds:
        with guard.run(str(home / "project"), meet=lambda: None):
            yield operate(seed, home, writers)


def main(top, count, copied, *writers):
    top, seeds = Path(top).resolve(), range(int(count))
    if scratch := os.environ.get("SCRATCH"):
        print(json.dumps(list(guarded(scratch, top / "guarded", seeds, copied, writers))))
        return
    real = []
    for seed in seeds:
        set_up(top / f"real/{seed}")
        os.chdir(top / f"real/{seed}/project")
        real.append(operate(seed, top / f"real/{seed}", writers))
    set_up(top / "guarded")
    before = contents(top / "guarded", exactly=True)
    with temporary.scratch() as scratch:
        supervisor = Supervisor(scratch)
        variables = {**os.environ, "SCRATCH": scratch.short}
        printed = subprocess.check_output([sys.executable, *sys.argv], env=variables)
        supervisor.close()
    after = contents(top / "guarded", exactly=True)
    print(json.dumps([real, json.loads(printed), before, after]))


main(*sys.argv[1:])
