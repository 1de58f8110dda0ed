"""The `backend` probe on hand-made records: TF32 excuses only what it can explain."""

from types import SimpleNamespace

import pytest
from verdict.by_hand import record

from reprodb.engine.side import Side
from reprodb.probes import backend
from reprodb.probes.prober import Prober
from reprodb.schema.settings import has_tf32
from reprodb.verdict.probes.backend import backend_row

CUDNN_OFF = {"cudnn_enabled": False}
TF32_OFF = {"cudnn_tf32": False, "matmul_precision": "highest"}
TF32_ON = {"cudnn_tf32": True, "matmul_precision": "high"}


def run(error, tf32=(), dtype="float32", capability="9.0"):
    """A result that is `error` from its witness, on a GPU with cuDNN's TF32 switch on."""
    gpu = {"device": "cuda", "gpu_capability": capability, "cudnn_tf32": True}
    facts = {"tf32": list(tf32) if has_tf32(gpu) else []}
    made = record(dtype=dtype, moved=error, floor=error, peak=error / 10, facts=facts)
    made.environment = gpu
    return made


class Given(Prober):
    def __init__(self, default, other):
        self.record, self.other = default, other
        self.job = SimpleNamespace(label="case")
        self.context = SimpleNamespace(project=SimpleNamespace(tolerances=lambda label: ()))

    def measured(self, side, *steps):
        return self.other if side.place.settings else self.record


@pytest.fixture
def row(monkeypatch):
    monkeypatch.setattr(backend, "_across_sizes", lambda *arguments: None)
    return lambda chosen, *sides: backend_row(
        backend._tried(Given(*sides), Side(None), "other", chosen)
    )


@pytest.mark.parametrize(
    ("error", "verdict"),
    [(5e-4, "rounding"), (9e-3, "rounding"), (1.1e-2, "changed"), (0.5, "changed")],
)
def test_tf32_explains_an_error_up_to_its_tolerance(row, error, verdict):
    found = [
        row(CUDNN_OFF, run(error, ["cudnn"]), run(1e-7)),
        row(TF32_OFF, run(error, ["cudnn"]), run(1e-7)),
        row(TF32_ON, run(1e-7), run(error, ["matmul"])),
        row(TF32_ON, run(3e-4, ["cudnn"]), run(error, ["cudnn", "matmul"])),
        row(CUDNN_OFF, run(3e-4, ["cudnn"]), run(error, ["matmul"])),
        row({"sdp_mem_efficient": False}, run(1e-7), run(error, ["matmul"])),
    ]
    assert [each["verdict"] for each in found] == [verdict] * len(found)
    assert {"TF32" in each.get("message", "") for each in found} == {verdict == "rounding"}


@pytest.mark.parametrize("chosen", [CUDNN_OFF, TF32_OFF, TF32_ON])
def test_nothing_is_excused_where_tf32_did_not_apply(row, chosen):
    for faulty, sound in (
        (run(5e-4, ["cudnn"], capability="7.5"), run(1e-7, capability="7.5")),
        (run(0.5, dtype="bfloat16"), run(3e-3, dtype="bfloat16")),
    ):
        assert row(chosen, faulty, sound)["cause"] == "precision"
        assert row(chosen, sound, faulty)["cause"] == "precision"
