"""`explain` holds the tensors inside a model to the allowances that `check` has for results."""

import json

import numpy as np
import pytest
from by_hand import record

from reprodb.verdict.divergence import locate
from reprodb.verdict.results import Comparison
from reprodb.verdict.rule import compare

UNIT = np.full(32, 32**-0.5)


def traced(*modules):
    """Each module has an output of norm 1, given by its `floor` and how far its `witness` moved."""
    made = record()
    table = {
        "complete": True,
        "calls": [["", "Model", -1], *([f"m{at}", "Layer", 0] for at in range(len(modules)))],
        "tensors": [["float32", [100], str(module), 1.0, 0] for module in modules],
        "points": [[at + 1, "out", "0", -1, at, False] for at in range(len(modules))],
    }
    witnesses = [UNIT * (1 + module.get("witness", 0.0)) for module in modules]
    natives = [own + UNIT * module["floor"] for own, module in zip(witnesses, modules, strict=True)]
    made.arrays["trace/table"] = np.frombuffer(json.dumps(table).encode(), np.uint8)
    made.arrays["trace/native"] = np.concatenate(natives)
    made.arrays["trace/witness"] = np.concatenate(witnesses)
    return made


def blamed(golden, actual, cause):
    place = locate(traced(*golden), traced(*actual), Comparison("changed", cause)).tolerance
    return place.module if place else None


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ({"floor": 1e-3}, {"floor": 1e-3, "witness": 1e-3}, "math"),
        ({"floor": 1e-3}, {"floor": 1e-3, "witness": 3e-4}, None),
        ({"floor": 1e-7}, {"floor": 5e-6}, None),
        ({"floor": 1e-7}, {"floor": 3e-5}, "precision"),
        ({"floor": 3e-5}, {"floor": 1e-7}, "precision"),
        ({"floor": 1e-3}, {"floor": 2e-3}, None),
    ],
)
def test_a_module_is_blamed_for_what_would_fail_as_a_result(old, new, cause):
    golden, actual = (record(**side, jitter=side["floor"]) for side in (old, new))
    assert compare(golden, actual).cause == cause
    for asked in ("math", "precision"):
        assert blamed([old], [new], asked) == ("m0" if asked == cause else None)


def test_a_harmless_kernel_is_not_blamed_before_a_faulty_one():
    golden = [{"floor": 1e-7}, {"floor": 1e-7}]
    assert blamed(golden, [{"floor": 5e-6}, {"floor": 1e-3}], "precision") == "m1"
