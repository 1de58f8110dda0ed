"""A script that shows a difference with torch alone."""

from __future__ import annotations

import json
import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from reprodb.diagnose.explain import torch_settings
from reprodb.engine.run import Run
from reprodb.errors import ReprodbError
from reprodb.schema import dtypes
from reprodb.schema.calls import Audit
from reprodb.schema.records import Environment
from reprodb.verdict import bounds
from reprodb.verdict.divergence import Location

_MAX_CANDIDATES = 100

_SCRIPT = '''\
"""A numerical difference in PyTorch, written by `reprodb explain`. It needs only torch.

    python THIS_FILE           run it, and compare the results with those recorded below
    python THIS_FILE golden    first apply the settings of the golden environment
    python THIS_FILE actual    first apply those of the environment in which it differed

The exit code is 0 if the results have the bits of the first recorded side, else 1.
"""

from __future__ import annotations

import sys

import torch

# {summary}
{source}

def apply_settings(side):
{settings}

ENVIRONMENTS = {environments}

{support}

INPUTS = {inputs}

RESULTS = {results}

if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["golden"], ["actual"]):
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    apply_settings("".join(sys.argv[1:]))
    sys.exit(report(results(run, INPUTS), RESULTS))
'''

_AUDIT_SCRIPT = '''\
"""One call of a PyTorch operator against float64, written by `reprodb probe`.

It needs only torch. The exit code is 1 if the error is above ALLOWED, else 0.
"""

from __future__ import annotations

import sys

import torch

# {summary}
def run(dtype, {names}):
    return {line}, {written}


ALLOWED, EPSILON = {allowed!r}, {epsilon!r}
ENVIRONMENT = {environment}

{support}

def flattened(value):
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in flattened(item)]
    return [value] if torch.is_tensor(value) and value.dtype != torch.uint8 else []


def wider(dtype):
    rounds = dtype.is_floating_point or dtype.is_complex
    return torch.promote_types(dtype, torch.float64) if rounds else dtype


INPUTS = {inputs}

if __name__ == "__main__":
{settings}
    given = [load(spec) for spec in INPUTS.values()]
    exact = flattened(run(wider, *(t.to(wider(t.dtype), copy=True) for t in given)))
    pairs = zip(flattened(run(lambda dtype: dtype, *given)), exact)
    errors = [worst_error(a, b) for a, b in pairs if a.dtype != b.dtype and a.shape == b.shape]
    error = max(errors) / EPSILON
    print(f"torch {{torch.__version__}}: off by {{error:,.1f}} epsilons, {{ALLOWED:,.1f}} allowed")
    sys.exit(int(error > ALLOWED))
'''


@dataclass
class Program:
    source: str
    inputs: dict[str, Any]
    scope: str  # "operator" or "module"
    results: dict[str, Any] = field(default_factory=dict)  # by side
    gap: float | None = None  # between the sides, if both ran it


def _program(steps: Sequence[dict[str, Any]], outputs: Sequence[str]) -> Program:
    inputs: dict[str, Any] = {}
    made: set[str] = set()
    for step in steps:
        for name, spec in step["reads"].items():
            if name not in made:
                inputs.setdefault(name, spec)
        made.update(step["outputs"])
    if len(steps) > 1:  # a write through a view reaches tensors that no step names as written
        writes = any(spec["written"] for step in steps for spec in step["reads"].values())
        inputs = {name: {**spec, "written": writes} for name, spec in inputs.items()}
    lines = [step["line"] for step in steps] + [f"return [{', '.join(outputs)}]"]
    source = f"def run({', '.join(inputs)}):\n" + "".join(f"    {line}\n" for line in lines)
    return Program(source, inputs, "operator" if len(steps) == 1 else "module")


def _evaluated(program: Program, actual: Run, golden: Run | None) -> str:
    """Fill in each side's results. Returns why the actual side has none."""
    ours = actual.call.evaluate(program.source, program.inputs)
    if "problem" in ours:
        return str(ours["problem"])
    program.results = {"actual": ours["results"]}
    theirs = golden.call.evaluate(program.source, program.inputs, ours["results"]) if golden else {}
    if "results" in theirs:
        program.results = {"golden": theirs["results"], **program.results}
        program.gap = max(theirs["gaps"].values(), default=0.0)
    return ""


def extract(
    location: Location, actual: Run, golden: Run | None, changed: bool
) -> tuple[Program, list[str]]:
    """The one call that differs for the same inputs if there is one, else the whole module."""
    key = location.calls[1]
    if key is None:
        raise ReprodbError("the difference lies in no single call of a module, as with an update")
    taken = actual.call.take_excerpt(module=key[0], occurrence=key[1])
    best, widest = None, 0.0
    for step in taken["steps"][:_MAX_CANDIDATES] if golden else ():
        program = _program([step], step["outputs"])
        _evaluated(program, actual, golden)
        if program.gap and program.gap > widest:
            best, widest = program, program.gap
            if not changed or widest > bounds.tolerance("float32"):
                break
    if best is not None:
        return best, []
    if taken["problem"] or not taken["outputs"]:
        raise ReprodbError(taken["problem"] or "the module calls no torch function of its own")
    program = _program(taken["steps"], taken["outputs"])
    if problem := _evaluated(program, actual, golden):
        raise ReprodbError(f"the module does not run on its own ({problem})")
    notes = []
    if program.gap == 0:
        notes.append(
            "The script gives the same bits on both sides, so torch's functions are not the cause: "
            "look at the code that calls them."
        )
    if taken["custom"]:
        notes.append("The script lacks the backward pass of the module's own autograd.Function.")
    return program, notes


def _literal(value: Any, indent: str = "") -> str:
    """Python source. Text stays inside quotes, whatever it holds."""
    if isinstance(value, dict):
        inner = indent + "    "
        items = "".join(f"{inner}{_literal(k)}: {_literal(v, inner)},\n" for k, v in value.items())
        return f"{{\n{items}{indent}}}"
    return ascii(value)


def _settings_code(
    golden: Environment, actual: Environment, restores: torch_settings.Settings
) -> str:
    wanted = {**torch_settings.differing(golden, actual), **restores}
    code = []
    for side, chosen in (("golden", wanted), ("actual", {k: actual.get(k) for k in wanted})):
        chosen = {"threads": (golden if side == "golden" else actual).get("threads"), **chosen}
        shell = [
            f"print({'Set before starting: ' + s!a})" for s in torch_settings.shell_lines(chosen)
        ]
        lines = [*torch_settings.python_lines(chosen), *shell]
        code += [f'if side == "{side}":', *(f"    {line}" for line in lines)]
    return textwrap.indent("\n".join(code), "    ") + "\n"


def _support(name: str) -> str:
    """The source of one of the worker's modules that import only torch."""
    source = resources.files("reprodb").joinpath(f"worker/{name}.py").read_text("utf-8")
    source = source.partition("from __future__ import annotations\n")[2]
    return source.replace("import torch\n\n", "").strip() + "\n"


def script(
    program: Program,
    location: Location,
    golden: Environment,
    actual: Environment,
    restores: torch_settings.Settings,
) -> str:
    where = json.dumps(location.module) if location.module else "the model"
    size = "" if not program.gap or math.isinf(program.gap) else f", by {program.gap:.1e}"
    return _SCRIPT.format(
        summary=f"From {where}, whose {location.phase} pass differs{size}.",
        source=program.source,
        settings=_settings_code(golden, actual, restores),
        environments=_literal({"golden": golden, "actual": actual}),
        support=_support("explain/standalone"),
        inputs=_literal(program.inputs),
        results=_literal(program.results),
    )


def of_audit(audit: Audit, environment: Environment) -> tuple[str, str]:
    """A script of the least accurate call, or else why there is none."""
    call = audit["worst_call"]
    if call is None or call["problem"]:
        return "", call["problem"] if call else "the least accurate call is a module's own code"
    worst = audit["operators"][0]
    summary = f"In {worst['dtype']}, from a run's {worst['phase']} phase."
    if not worst["name"].startswith("aten."):
        summary += " First import the library that defines this operator."
    kept = ("threads", "onednn_enabled", "cudnn_enabled", "cudnn_tf32", "matmul_precision")
    settings = {name: environment[name] for name in kept if environment.get(name) is not None}
    return _AUDIT_SCRIPT.format(
        summary=summary,
        names=", ".join(call["reads"]),
        line=re.sub(r"torch\.(b?float|complex)\d+\b", r"dtype(\g<0>)", call["line"]),
        written=call["written"],
        allowed=worst["allowed"],
        epsilon=dtypes.epsilon(worst["dtype"]),
        environment=_literal(environment),
        support=f"{_support('explain/standalone')}\n\n{_support('probes/operators/accuracy')}",
        inputs=_literal(call["reads"]),
        settings=textwrap.indent("\n".join(torch_settings.python_lines(settings)), "    "),
    ), ""
