"""What grows as a project does: its cases, and the goldens that years of accepts leave."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.meter import Cost, cost
from benchmarks.speed.models import REPRODB, size
from benchmarks.speed.scaling import small_cases

_ACCEPTED = """
def net():
    layers = torch.nn.Linear(256, 512), torch.nn.LeakyReLU({0} / 100), torch.nn.Linear(512, 256)
    return torch.nn.Sequential(*layers), (torch.randn(16, 256),)
"""


def _reprodb(folder: Path, *words: str, source: str = "") -> Cost:
    if source:
        folder.mkdir(exist_ok=True)
        (folder / "cases.py").write_text(f"import torch\n{source}")
    found = cost((*REPRODB, *words), folder)
    if found.code:
        raise SystemExit(f"reprodb {' '.join(words)} exited with {found.code}:\n{found.output}")
    return found


def _many_cases(folder: Path) -> str:
    """Each suite is the start of the one before, so one recording serves them all."""
    _reprodb(folder, "record", "cases.py", source=small_cases(2000))
    found = []
    for count in (2000, 1000, 500):
        for case in folder.glob("golden/case*"):
            if int(case.name.removeprefix("case")) >= count:
                shutil.rmtree(case)
        taken = _reprodb(folder, "check", source=small_cases(count))
        found.append(f"{count:,} in {taken.seconds:.1f} s ({taken.cpu:.1f} s of CPU)")
    return ", ".join(found)


def _one_more_case(folder: Path) -> str:
    _reprodb(folder, "record", "cases.py", source=small_cases(20))
    before = set(folder.glob("golden/*/*.json"))
    _reprodb(folder, "record", "cases.py", source=small_cases(21))
    written = set(folder.glob("golden/*/*.json")) - before
    checked = _reprodb(folder, "check", "--json", source=small_cases(21).replace(" 3 / ", " 3. / "))
    edited = [c["name"] for c in json.loads(checked.output)["cases"] if c["source_changes"]]
    return f"{len(written)} written; an edit to case3 shows in {', '.join(edited) or 'no case'}"


def _many_accepts(folder: Path) -> str:
    golden = folder / "golden"

    def breaks() -> object:
        shutil.rmtree(golden / ".cache", ignore_errors=True)  # which would remember the answers
        return json.loads(_reprodb(folder, "breaks", "--json").output)

    def stored() -> str:
        return f"{size(golden / 'net') / 1e6:.1f} MB"

    for version in range(1, 51):
        _reprodb(folder, "record", "cases.py", "--accept", source=_ACCEPTED.format(version))
    before, found = breaks(), [stored()]
    for words in (("prune",), ("prune", "--drop-data")):
        _reprodb(folder, *words)
        found.append(f"{stored()} after `{' '.join(words)}`")
    _reprodb(folder, "verify")
    return f"{', '.join(found)}; `breaks` says {'the same' if breaks() == before else 'OTHERWISE'}"


# With what each cost before it was tuned, and its goal.
_ROWS = (
    ("`check` of tiny cases", "2,000 in 99 s, growing as the square", "linear", _many_cases),
    ("manifests, for one more case in a file of 20", "21 written", "1", _one_more_case),
    ("50 accepts of one case", "111 MB, after `prune` too", "under 10 MB", _many_accepts),
)


def measure(folder: Path) -> Iterator[str]:
    yield "| cost | before | goal | now |\n|---|---|---|---|"
    for label, before, goal, now in _ROWS:
        yield f"| {label} | {before} | {goal} | {now(folder / now.__name__)} |"
