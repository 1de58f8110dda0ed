"""One golden folder with several writers: at the same moment, or on two branches."""

import json
import random
import subprocess
from collections import Counter
from pathlib import Path

import reprodb
from benchmarks.faults.scene import NAMES, Scene, baselines, code, finish, quick, start, stored


def writers(scene: Scene, chance: random.Random, count: int) -> Counter[str]:
    tally: Counter[str] = Counter()
    for _ in range(count):
        commands = [["record", "--accept"], ["check", "--save"], ["accept", scene.artifact]] * 2
        commands += [["record", "--accept"], ["prune", "--keep", 4]]
        chance.shuffle(commands)
        with scene.fresh():
            running = []
            for words in commands:
                with code(1e-3, threads=chance.randint(1, 2)):
                    running.append(start(*words, "--json"))
            for words, process in zip(commands, running, strict=True):
                status, output = finish(process)
                assert status == 0 or (status, words[0]) == (1, "check"), output
                saved = [case["saved"] for case in json.loads(output)["cases"] if "saved" in case]
                assert all(any(name in path.name for path in stored()) for name in saved)
                tally["records stored"] += len(saved)
            baselines()
            with code(1e-3):
                assert all(reprodb.check(f"cases.py:{name}") for name in NAMES)
            tally["writers"] += len(commands)
    return tally


def _git(*arguments: str) -> None:
    identity = ["-c", "user.name=faults", "-c", "user.email=faults@example.invalid"]
    done = subprocess.run(["git", *identity, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def _work(chance: random.Random, branch: str, eps: float) -> dict[Path, bytes]:
    _git("checkout", "-qb", branch, "main")
    for step in ["record", *chance.choices(["record", "save"], k=2)]:
        with code(eps, chance.randint(1, 3)):
            if step == "record":
                assert reprodb.record("cases.py:narrow", accept=True)
            else:
                assert reprodb.check("cases.py:narrow", save=True)
    _git("add", "golden")
    _git("commit", "-q", "--allow-empty", "-m", branch)
    return stored()


def merge(scene: Scene, chance: random.Random, count: int) -> Counter[str]:
    """Each branch keeps the model, or changes it and accepts that."""
    tally: Counter[str] = Counter()
    versions = (1e-5, 1e-3, 1e-2)
    for _ in range(count):
        with scene.fresh():
            _git("init", "-qb", "main")
            _git("add", "golden")
            _git("commit", "-qm", "start")
            chosen = chance.choices(versions, k=2)
            one, other = (_work(chance, f"b{i}", eps) for i, eps in enumerate(chosen))
            _git("merge", "-q", "--no-edit", "b0")
            assert stored() == one | other
            accepted = set(chosen) - {1e-5} or {1e-5}
            assert quick("verify")[0] == 2 * (len(accepted) > 1)
            for eps in versions:
                with code(eps, chance.randint(1, 3)):
                    result = reprodb.check("cases.py:narrow")
                assert result.passed == ({eps} == accepted), result
                assert (result.verdict == "error") == (len(accepted) > 1), result
            with code(chosen[0]):
                assert reprodb.record("cases.py:narrow", accept=True)
                assert reprodb.check("cases.py:narrow").verdict == "identical"
            baselines()
            tally["settled by --accept" if len(accepted) > 1 else "merged by themselves"] += 1
    return tally
