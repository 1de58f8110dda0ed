"""Our own readers, given mangled input. Each must answer or refuse, and never crash."""

import contextlib
import copy
import json
import random
import shutil
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import reprodb
from benchmarks.faults.scene import Scene, baselines, code, quick, stored
from reprodb import config
from reprodb.schema.records import digest

TEXTS = ["", " ", ".", "..", "../x", "a\0b", "\ud800", "é" * 300, "\n::x", "float32", "int64", "*"]
NUMBERS = [0, 1, -1, 2, 257, 2**31, 2**70, 10**400, 0.5, -0.5, 1e308, 1e-320]
VALUES = [*TEXTS, *NUMBERS, None, True, False, [], {}, [0], [-1, 3], [[]], {"a": 1}, ["a", 0, 1]]
CONFIG = """[tool.reprodb]
targets = ["cases.py"]
golden = "golden"
budget_mb = 4
timeout = 60
rtol = 1e-5
[tool.reprodb.cases.narrow]
atol = 0.1
tolerances = { "grad.*" = { rtol = 1e-3, atol = 0 } }
"""
TOML = [*map(json.dumps, [*TEXTS, *NUMBERS, True, [], [0], [[]]]), "nan", "inf", "{}", "2026-01-01"]
WORDS = [
    *TEXTS,
    "cases",
    ".py",
    ".PY",
    ":",
    "::",
    "narrow",
    "@",
    "bfloat16",
    "/",
    "\\",
    "C:",
    "[",
    "-",
]


@contextlib.contextmanager
def _noting(given: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"after {given!a:.400}: {error!a:.400}") from error


def _mangled(chance: random.Random, content: bytes) -> bytes:
    data = bytearray(content)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data) + 1)
        data[at : at + chance.choice([0, 1, 1, 2, 4, 50])] = chance.randbytes(chance.randint(0, 4))
    return bytes(data)


def _edit(chance: random.Random, document: Any) -> list[Any]:
    """Drop, rename or replace one entry, mostly by a value of its own type."""
    place: list[Any] = []
    while True:
        key = chance.choice(list(document) if isinstance(document, dict) else range(len(document)))
        place.append(key)
        value = document[key]
        if not (value and isinstance(value, dict | list)) or chance.random() < 0.1:
            break
        document = value
    alike = [v for v in VALUES if type(v) is type(value)] or VALUES
    kind = chance.choice(["drop", "rename", "any", "alike", "alike", "alike"])
    if kind == "drop":
        del document[key]
    elif kind == "rename" and isinstance(document, dict):
        document[chance.choice(TEXTS)] = document.pop(key)
    else:
        document[key] = copy.deepcopy(chance.choice(VALUES if kind == "any" else alike))
        place.append(document[key])
    return [kind, *place]


def manifests(scene: Scene, chance: random.Random, count: int) -> Counter[str]:
    """The checksum is made to fit, as another program's manifest would have it."""
    tally: Counter[str] = Counter()
    with scene.fresh():
        shutil.rmtree("golden/wide")
        sound = {path: content for path, content in stored().items() if path.suffix == ".json"}
        for trial in range(count):
            kind = "golden" if trial % 2 else "run"
            path = chance.choice(sorted(p for p in sound if p.name.startswith(kind)))
            document, name = json.loads(sound[path]), path.name.split("-")[1]
            part = chance.choice([document, document["tensors"], document["data"]["arrays"]])
            edit = _edit(chance, part)
            forged = path.with_name(f"{kind}-{name}-{digest(document)[:8]}.json")
            path.unlink()
            forged.write_text(json.dumps(document))
            with _noting(edit), code(1e-3):
                tally["refused" if quick("verify")[0] else "read"] += 1
                for words in (["show", name], ["diff", name, "narrow"], ["breaks"], ["list"]):
                    quick(*words, *["--json"] * chance.randint(0, 1))
                quick(*chance.choice([["report"], ["prune", "--dry-run"], ["show", "narrow"]]))
                if kind == "run":
                    quick("accept", "golden", "--dry-run")
                else:
                    repr(reprodb.check("cases.py:narrow"))
            forged.unlink()
            path.write_bytes(sound[path])
    return tally


def configs(scene: Scene, chance: random.Random, count: int) -> Counter[str]:
    tally: Counter[str] = Counter()
    with scene.fresh():
        for trial in range(count):
            words = CONFIG.replace("\n", " \n").split(" ")
            words[chance.choice([i + 1 for i, w in enumerate(words) if w == "="])] = chance.choice(
                TOML
            )
            content = " ".join(words).encode() if trial % 2 else _mangled(chance, CONFIG.encode())
            Path("pyproject.toml").write_bytes(content)
            with _noting(content):
                tally["refused" if quick("list")[0] else "read"] += 1
    return tally


def targets(scene: Scene, chance: random.Random, count: int) -> Counter[str]:
    tally: Counter[str] = Counter()
    with scene.fresh():
        for _ in range(count):
            parts = ["cases", ".py", ":", "narrow"]
            at = chance.randrange(5)
            parts[at : at + chance.randint(0, 2)] = chance.choices(WORDS, k=chance.randint(0, 3))
            word = "".join(parts)
            with _noting(word):
                for command in ("show", "breaks"):
                    quick(command, "--", word)
                try:
                    config.load().target(word)
                    result = reprodb.check(word)
                    tally["ran" if result.verdict != "error" else "refused"] += bool(repr(result))
                except reprodb.ReprodbError:
                    tally["refused"] += 1
    return tally


def zips(scene: Scene, chance: random.Random, count: int) -> Counter[str]:
    tally: Counter[str] = Counter()
    with scene.fresh() as folder:
        with zipfile.ZipFile("sound.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted((scene.artifact / "narrow").rglob("*.*")):
                archive.write(path, path.relative_to(scene.artifact))
        sound, before = Path("sound.zip").read_bytes(), stored()
        for _ in range(count):
            content = bytearray(sound)
            for _ in range(chance.randint(1, 3)):  # mostly in the headers and the directory
                at = chance.choice([chance.randrange(100), -chance.randrange(1, 400)])
                content[at] = chance.choice([0, 255, chance.randrange(256)])
            mangled = _mangled(chance, sound) if chance.random() < 0.2 else content
            (folder / "a.zip").write_bytes(mangled)
            with _noting("a mangled zip"):
                tally["refused" if quick("accept", "a.zip", "--dry-run")[0] else "read"] += 1
        assert stored() == before and baselines()
    return tally
