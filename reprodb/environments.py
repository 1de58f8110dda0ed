"""Comparing environments: what differs, in which order versions come, and which is nearest."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from packaging.version import Version

from reprodb.schema.records import Fact
from reprodb.schema.settings import INSTRUCTION_SETS, SETTINGS, has_tf32, is_added

Changes = dict[str, tuple[Fact, Fact]]

# Facts that come with a build of torch. Changing the release changes them all in one step.
BUNDLED = frozenset("torch_build blas mkl onednn compiler cuda cudnn cublas rocm".split())

# Facts that describe another, and cannot stay as they were when it changes.
_PARTS = {
    "device": frozenset("gpu gpu_capability gpu_multiprocessors driver cudnn cublas".split()),
    "gpu": frozenset(["gpu_capability", "gpu_multiprocessors"]),
    "torch_build": BUNDLED - {"torch_build"},
}
_LEADING = "device gpu torch torch_build cuda cudnn cpu_capability threads world_size".split()


def _defaults(key: str) -> Sequence[Fact]:
    return SETTINGS[key].defaults if key in SETTINGS else ()


def identity(facts: Mapping[str, Fact]) -> dict[str, Fact]:
    """What tells one environment from another. A new switch at its default does not."""
    return {
        key: value
        for key, value in facts.items()
        if value is not None and not (is_added(key) and value in _defaults(key))
    }


def changes(old: Mapping[str, Fact], new: Mapping[str, Fact]) -> Changes:
    """Every fact that differs, the likeliest causes first."""
    before, after, keys = identity(old), identity(new), dict.fromkeys([*_LEADING, *old, *new])
    return {key: (old.get(key), new.get(key)) for key in keys if before.get(key) != after.get(key)}


def principal(differences: Changes) -> Changes:
    """The same, less what merely came along with another release of torch."""
    if "torch" not in differences:
        return differences
    return {
        key: pair
        for key, pair in differences.items()
        if key not in BUNDLED and not all(value in _defaults(key) for value in pair)
    }


def suspects(differences: Changes) -> Changes:
    """The independent facts among `differences`: each could have been changed without the rest."""
    found = dict(principal(differences))
    if "torch" in differences and "sdp_cudnn" in differences:
        sides = zip(differences["torch"], differences["sdp_cudnn"], strict=True)
        if not all(is_default("sdp_cudnn", value, release) for release, value in sides):
            found["sdp_cudnn"] = differences["sdp_cudnn"]
    if None in differences.get("world_size", ()):  # a lone process has no back end
        found.pop("backend", None)
    implied = {part for key in found for part in parts(key)}
    return {key: pair for key, pair in found.items() if key not in implied}


def parts(key: str) -> frozenset[str]:
    return _PARTS.get(key, frozenset())


def is_default(key: str, value: Fact, release: Fact) -> bool:
    """Whether a switch that varies between releases stands as this one left it."""
    if key == "sdp_cudnn" and value is not None:
        return value == (version(release).release >= (2, 5))
    return value in _defaults(key)


def order(value: Fact) -> tuple[object, ...]:
    """Sorts the values of any one fact: 2.9 before 2.10, 2 before 16, AVX2 before AVX512."""
    if value in INSTRUCTION_SETS:
        return 1, Version(str(INSTRUCTION_SETS.index(str(value)))), [], str(value)
    runs = re.split("([0-9]+)", str(value))
    natural = [run.zfill(20) if run.isdigit() else run for run in runs]
    return int(value is not None), version(value), natural, str(value)


def version(value: Fact) -> Version:
    """For ordering. What is no version sorts first."""
    try:
        return Version(str(value))
    except ValueError:
        return Version("0")


def distance(here: Mapping[str, Fact], other: Mapping[str, Fact]) -> tuple[object, ...]:
    """Smaller is nearer: by device type, world size, torch version, then GPU or instruction set."""
    ours, theirs = (version(facts.get("torch")) for facts in (here, other))
    differences = changes(here, other)
    return (
        "device" in differences,
        "world_size" in differences,
        abs(ours.major - theirs.major),
        abs(ours.minor - theirs.minor),
        abs(ours.micro - theirs.micro),
        "torch" in differences,
        "gpu" in differences,
        "gpu_capability" in differences,
        "cpu_capability" in differences,
        len(differences),
    )


def allowed_tf32(facts: Mapping[str, Fact]) -> list[str]:
    """The switches that are on, for a record that does not say which of them applied."""
    on = {"cudnn": facts.get("cudnn_tf32"), "matmul": facts.get("matmul_precision") != "highest"}
    return [switch for switch in on if on[switch] and has_tf32(facts)]


def label(facts: Mapping[str, Fact]) -> str:
    """A few words to tell an environment by."""
    threads = facts.get("threads")
    noun = "thread" if threads == 1 else "threads"
    hardware = facts.get("gpu") or f"{facts.get('cpu_capability')}, {threads} {noun}"
    size = facts.get("world_size")
    ranks = ""
    if size:
        ranks = f", {size} rank" if size == 1 else f", {size} ranks"
    return f"torch {facts.get('torch')}, {hardware}{ranks}"
