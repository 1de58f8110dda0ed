"""The settings that a user can change, and the lines that change them."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping

from reprodb.schema.records import Environment, Fact
from reprodb.schema.settings import (
    INSTRUCTION_SETS,
    MAX_THREADS,
    SWITCHES,
    VARIABLES,
    as_variables,
    at_start,
)

Settings = dict[str, Fact]


def differing(golden: Environment, here: Environment) -> Settings:
    """The golden's values of the settings that are otherwise here, and can be set.

    A golden may come from someone else, so it cannot name any variable it likes.
    """
    found: Settings = {}
    for name in dict.fromkeys([*golden, *here]):
        value = golden.get(name)
        if value == here.get(name):
            continue
        if name == "threads" and not (type(value) is int and 0 < value <= MAX_THREADS):
            continue
        switch = name in SWITCHES and None not in (value, here.get(name))
        if switch or name in VARIABLES or (name == "cpu_capability" and value in _usable(here)):
            found[name] = value
    return found


def _usable(here: Environment) -> tuple[str, ...]:
    """Forcing an instruction set that the CPU lacks ends the process.

    So a higher one is tried only when a variable is what holds the present one down.
    """
    if os.environ.get("ATEN_CPU_CAPABILITY"):
        return INSTRUCTION_SETS
    present = str(here.get("cpu_capability"))
    if present not in INSTRUCTION_SETS:
        return INSTRUCTION_SETS[:1]
    return INSTRUCTION_SETS[: INSTRUCTION_SETS.index(present)]


def known(here: Environment) -> list[tuple[str, Fact]]:
    """Other values of the switches that are known to move results, the likeliest first."""
    device = "cpu" if here.get("device") == "cpu" else "gpu"
    rows = [r for r in SWITCHES.values() if device in r.tried_on and here.get(r.name) is not None]
    rows = sorted(rows, key=lambda row: row.turn)
    found = [(row.name, value) for row in rows for value in row.others(here[row.name])]
    if device == "cpu" and here.get("cpu_capability") in INSTRUCTION_SETS[1:]:
        lower = INSTRUCTION_SETS[: INSTRUCTION_SETS.index(str(here["cpu_capability"]))]
        found += [("cpu_capability", name) for name in reversed(lower)]
        if "AVX2" in lower:
            found += [("ONEDNN_MAX_CPU_ISA", "AVX2"), ("MKL_ENABLE_INSTRUCTIONS", "AVX2")]
    return [(name, value) for name, value in found if here.get(name) != value]


def python_lines(settings: Mapping[str, Fact]) -> list[str]:
    return [SWITCHES[name].line(value) for name, value in settings.items() if name in SWITCHES]


def shell_lines(settings: Mapping[str, Fact]) -> list[str]:
    variables = as_variables({name: value for name, value in settings.items() if at_start(name)})
    return [
        f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
        for name, value in variables.items()
    ]
