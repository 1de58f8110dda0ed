"""The facts that tag a record, with a faked GPU and with a real one."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import reprodb
from reprodb import environments
from reprodb.schema.settings import SWITCHES
from reprodb.worker.process import environment, mkl, switches


@pytest.fixture
def fake_gpu(monkeypatch, tmp_path):
    smi = tmp_path / "nvidia-smi"
    smi.write_text("#!/bin/sh\necho 580.65.06; echo 580.65.06\n")
    smi.chmod(0o755)
    info = tmp_path / "nvidia_cublas_cu99-99.8.4.1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: nvidia-cublas-cu99\nVersion: 99.8.4.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    gpu = SimpleNamespace(name="Fake", major=9, minor=0, multi_processor_count=132)
    gpu.gcnArchName = "gfx942"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.setattr(torch.version, "cuda", "99.8")
    environment._driver.cache_clear()

    def facts(cudnn=lambda: 91002):
        monkeypatch.setattr(torch.backends.cudnn, "version", cudnn)
        return environment.platform_facts(environment.best_device())

    yield facts
    environment._driver.cache_clear()


def test_gpu_facts(fake_gpu):
    expected = {
        "device": "cuda",
        "gpu": "Fake",
        "gpu_capability": "9.0",
        "gpu_multiprocessors": 132,
        "driver": "580.65.06",
        "cuda": "99.8",
        "cudnn": "9.10.2",
        "cublas": "99.8.4.1",
        "rocm": None,
    }
    assert expected.items() <= fake_gpu().items()


def test_cudnn_versions_old_missing_and_broken(fake_gpu):
    def mismatch():
        raise RuntimeError("cuDNN version incompatibility")

    assert fake_gpu(lambda: 8902)["cudnn"] == "8.9.2"
    assert fake_gpu(lambda: None)["cudnn"] is fake_gpu(mismatch)["cudnn"] is None


def test_rocm_facts(fake_gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4.1")
    expected = {"rocm": "6.4.1", "gpu_capability": "gfx942", "cudnn": "3.4.0", "cublas": None}
    assert expected.items() <= fake_gpu(lambda: 3004000).items()


def test_an_idle_gpu_is_no_part_of_a_cpu_record(fake_gpu):
    assert environment.platform_facts(torch.device("cpu"))["gpu"] is None


def test_only_listed_variables_are_read(monkeypatch):
    for name in ("HF_TOKEN", "TORCH_SECRET", "CUDA_HOME"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("DNNL_MAX_CPU_ISA", "AVX2")
    facts = environment.settings()
    assert "private" not in facts.values() and facts["ONEDNN_MAX_CPU_ISA"] == "AVX2"


@pytest.fixture
def cudnn_written(own_switches):
    """How cuDNN's precision starts is the one thing that cannot be restored."""
    torch.backends.cudnn.allow_tf32 = True


def test_every_switch_can_be_set_read_and_restored(cudnn_written):
    before, snapshot = switches.read(), switches.Snapshot()
    other = {name: not value for name, value in before.items() if isinstance(value, bool)}
    other.update((name, row.values[-1]) for name, row in SWITCHES.items() if row.values)
    other.update(threads=before["threads"] + 1)
    assert set(before) - set(other) == {"blas_library"}  # which needs a CUDA build
    for name, value in other.items():
        if name.endswith("split_k"):
            switches.apply({name.removesuffix("_split_k"): False})
        switches.apply({name: value})
        assert switches.read()[name] == value
        assert snapshot.restore() and switches.read() == before


def test_new_style_precision_settings_are_read_and_restored(cudnn_written):
    before, snapshot = switches.read(), switches.Snapshot()
    torch.backends.fp32_precision = "tf32"
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    facts = switches.read()
    assert snapshot.restore() and switches.read() == before
    assert (facts["matmul_precision"], facts["cudnn_tf32"]) == ("high", "conv ieee, rnn tf32")


def test_versions_are_ordered_as_versions():
    ordered = ["2.9.1", "2.10.0.dev20250101", "2.10.0", "2.10.1"]
    assert sorted(set(ordered), key=environments.version) == ordered


def test_a_missing_device_is_a_clear_error(project):
    result = reprodb.record((torch.sin, torch.ones(2)), name="a", device="cuda:63")
    assert result.verdict == "error" and "no cuda:63 device" in result.to_json()["message"]


def convnet():
    model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 8, 3))
    return model, torch.randn(4, 16, 24, 24, requires_grad=True)


@pytest.mark.gpu
def test_a_real_gpu_is_tagged_and_witnessed(project):
    recorded = reprodb.record(convnet, device="cuda").to_json()
    facts = recorded["environment"]
    assert facts["gpu"] == torch.cuda.get_device_name() and facts["cuda"] == torch.version.cuda
    assert facts["cudnn"] and facts["cublas"] and facts["driver"]
    assert not [warning for warning in recorded["warnings"] if "witness" in warning]
    assert reprodb.check(convnet, device="cuda")


@pytest.mark.gpu
def test_a_cpu_golden_passes_on_a_real_gpu_despite_tf32(project):
    reprodb.record(convnet)
    result = reprodb.check(convnet, device="cuda").to_json()
    assert result["verdict"] == "rounding" and any("TF32" in note for note in result["notes"])


@pytest.mark.gpu
def test_dropout_is_replayed_on_a_real_gpu(project):
    recorded = reprodb.record(lambda: (nn.Dropout(), torch.randn(999)), name="a", device="cuda")
    assert [warning[:7] for warning in recorded.to_json()["warnings"]] == ["Dropout"]


def test_every_function_that_torch_takes_from_mkl_is_warmed_up():
    header = Path(torch.__file__).parent / "include/ATen/cpu/vml.h"
    routed = re.findall(r"^IMPLEMENT_VML_MKL\((\w+),", header.read_text(), re.MULTILINE)
    assert "tanh" in routed and set(routed) <= set(mkl.FUNCTIONS)


def test_the_warm_up_comes_before_a_case_is_built(project):
    project.write(
        "cases.py",
        """
        from reprodb.worker.process.mkl import warm_up

        def warmed():
            assert warm_up.cache_info().currsize == 1
            return abs, 1.5
        """,
    )
    assert project.cases("record", "cases.py")["warmed"]["action"] == "created"
