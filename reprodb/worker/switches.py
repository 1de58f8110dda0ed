"""Torch's global settings: read as facts, set by name, saved and restored."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import sys
import warnings
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import numpy as np
import torch

from reprodb.errors import ReprodbError, suggest
from reprodb.schema.records import Environment, Fact


class _Switch(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def _at(path: str) -> Any:
    return functools.reduce(getattr, filter(None, path.split(".")), torch)


def _attribute(path: str) -> _Switch:
    owner, _, name = path.rpartition(".")
    return _Switch(lambda: _at(path), lambda value: setattr(_at(owner), name, value))


def _functions(getter: str, setter: str) -> _Switch:
    return _Switch(lambda: _at(getter)(), lambda value: _at(setter)(value))


def _attention(kind: str) -> _Switch:
    return _functions(f"backends.cuda.{kind}_sdp_enabled", f"backends.cuda.enable_{kind}_sdp")


def _reduction(dtype: str, split_k: bool) -> _Switch:
    path = f"backends.cuda.matmul.allow_{dtype}_reduced_precision_reduction"
    if not split_k:
        return _attribute(path)
    return _Switch(lambda: _at(f"{path}_split_k"), lambda v: _attribute(path).set((_at(path), v)))


def _read(switch: _Switch) -> Any:
    # A release without the switch raises anything from AttributeError to AssertionError.
    try:
        return switch.get()
    except Exception:
        return None


def _fp32(path: str) -> str | None:
    """A precision in the style of torch 2.9, which leaves the older getters raising."""
    value = _read(_attribute(f"backends.{path}.fp32_precision"))
    return "ieee" if value == "none" else value


def _matmul_precision() -> str:
    cuda, onednn = _fp32("cuda.matmul"), _fp32("mkldnn.matmul")
    if cuda is None:
        return torch.get_float32_matmul_precision()
    if cuda == "tf32":
        return "medium" if onednn == "bf16" else "high"
    return "highest" if onednn == "ieee" else f"onednn {onednn}"


def _cudnn_tf32() -> Fact:
    conv, rnn = _fp32("cudnn.conv"), _fp32("cudnn.rnn")
    if conv is None:
        return bool(torch.backends.cudnn.allow_tf32)
    return conv == "tf32" if conv == rnn else f"conv {conv}, rnn {rnn}"


def _onednn_precision() -> Fact:
    conv, rnn = _fp32("mkldnn.conv"), _fp32("mkldnn.rnn")
    return conv if conv == rnn else f"conv {conv}, rnn {rnn}"


def _set_onednn_precision(value: str) -> None:
    for operator in ("conv", "rnn"):
        _attribute(f"backends.mkldnn.{operator}.fp32_precision").set(value)


def _set_deterministic(value: Fact) -> None:
    torch.use_deterministic_algorithms(bool(value), warn_only=value == "warn")


def _deterministic() -> Fact:
    if not torch.are_deterministic_algorithms_enabled():
        return False
    return "warn" if torch.is_deterministic_algorithms_warn_only_enabled() else True


def _flushes_denormals(denormal: float = 5e-324) -> bool:
    return denormal * 1.0 == 0  # torch has a setter but no getter


_SWITCHES = {
    "threads": _functions("get_num_threads", "set_num_threads"),
    "deterministic": _Switch(_deterministic, _set_deterministic),
    "fill_uninitialized": _attribute("utils.deterministic.fill_uninitialized_memory"),
    "flush_denormal": _Switch(_flushes_denormals, torch.set_flush_denormal),
    "default_dtype": _Switch(
        lambda: str(torch.get_default_dtype())[len("torch.") :],
        lambda name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "matmul_precision": _Switch(_matmul_precision, torch.set_float32_matmul_precision),
    "cudnn_tf32": _Switch(_cudnn_tf32, _attribute("backends.cudnn.allow_tf32").set),
    "cudnn_enabled": _attribute("backends.cudnn.enabled"),
    "cudnn_benchmark": _attribute("backends.cudnn.benchmark"),
    "cudnn_deterministic": _attribute("backends.cudnn.deterministic"),
    "cudnn_depthwise_kernel": _attribute("backends.cudnn.depthwise_kernel"),
    "fp16_reduction": _reduction("fp16", split_k=False),
    "bf16_reduction": _reduction("bf16", split_k=False),
    "fp16_reduction_split_k": _reduction("fp16", split_k=True),
    "bf16_reduction_split_k": _reduction("bf16", split_k=True),
    "fp16_accumulation": _attribute("backends.cuda.matmul.allow_fp16_accumulation"),
    "blas_library": _Switch(
        lambda: _at("backends.cuda.preferred_blas_library")().name.lower(),
        lambda name: _at("backends.cuda.preferred_blas_library")(name),
    ),
    "sdp_flash": _attention("flash"),
    "sdp_mem_efficient": _attention("mem_efficient"),
    "sdp_math": _attention("math"),
    "sdp_cudnn": _attention("cudnn"),
    "sdp_math_reduction": _functions(
        "backends.cuda.fp16_bf16_reduction_math_sdp_allowed",
        "backends.cuda.allow_fp16_bf16_reduction_math_sdp",
    ),
    "mha_fastpath": _functions(
        "backends.mha.get_fastpath_enabled", "backends.mha.set_fastpath_enabled"
    ),
    "onednn_enabled": _attribute("backends.mkldnn.enabled"),
    "onednn_deterministic": _attribute("backends.mkldnn.deterministic"),
    "onednn_precision": _Switch(_onednn_precision, _set_onednn_precision),
}

# Each of these writes the ones after it, so they are restored in this order.
_PRECISIONS = [
    _attribute("backends.fp32_precision"),
    _attribute("backends.cudnn.fp32_precision"),
    _attribute("backends.mkldnn.fp32_precision"),
    _functions("get_float32_matmul_precision", "set_float32_matmul_precision"),
    _attribute("backends.cudnn.allow_tf32"),
    *(
        _attribute(f"backends.{path}.fp32_precision")
        for path in "cuda.matmul cudnn.conv cudnn.rnn mkldnn.matmul mkldnn.conv mkldnn.rnn".split()
    ),
]


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)


def _autocast(device: str) -> _Switch:
    return _Switch(
        lambda: torch.is_autocast_enabled(device), lambda on: torch.set_autocast_enabled(device, on)
    )


_RESTORED = [
    *_PRECISIONS,
    *_SWITCHES.values(),
    _functions("is_grad_enabled", "set_grad_enabled"),
    _functions("is_anomaly_enabled", "set_anomaly_enabled"),
    _Switch(lambda: torch.empty(0).device, _set_default_device),
    _autocast("cpu"),
    _autocast("cuda"),
    _Switch(os.getcwd, os.chdir),
]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some releases deprecate one style or the other
        yield


def read() -> Environment:
    with _quietly():
        return {name: _read(switch) for name, switch in _SWITCHES.items()}


def apply(settings: Mapping[str, Fact]) -> None:
    for name, value in settings.items():
        if name not in _SWITCHES:
            raise ReprodbError(f"There is no setting {name!r}. {suggest(name, _SWITCHES)}")
        switch = _SWITCHES[name]
        with _quietly(), contextlib.suppress(Exception):
            if _read(switch) not in (value, None):
                switch.set(value)
        if _read(switch) != value:
            raise ReprodbError(f"torch {torch.__version__} cannot set {name} to {value!r}.")


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def draws_so_far() -> bytes:
    """Changes whenever torch or numpy draws from its global generator."""
    numpy_state: Any = np.random.get_state()
    return bytes(torch.get_rng_state().numpy()) + str(numpy_state[2]).encode()


class Snapshot:
    """The process-wide state that a case can change."""

    def __init__(self) -> None:
        self._values = self._current()
        self._variables = dict(os.environ)
        self._path = list(sys.path)
        self._random = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._cuda_random = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    @staticmethod
    def _current() -> list[Any]:
        with _quietly():
            modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
            return [*map(_read, _RESTORED), modes, torch.is_inference_mode_enabled()]

    def restore(self) -> bool:
        """Put it back, and say whether all of it could be."""
        with _quietly():
            for switch, value in zip(_RESTORED, self._values):
                if value is not None and _read(switch) != value:
                    with contextlib.suppress(Exception):
                        switch.set(value)
        for name in set(os.environ) - set(self._variables):
            del os.environ[name]
        os.environ.update({k: v for k, v in self._variables.items() if os.environ.get(k) != v})
        sys.path[:] = self._path
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])
        torch.set_rng_state(self._random[2])
        torch.cuda.set_rng_state_all(self._cuda_random)
        return self._current() == self._values
