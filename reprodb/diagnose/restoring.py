"""The settings that a user can change, and the lines that change them."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping

from reprodb.engine.assignments import MAX_THREADS
from reprodb.environments import INSTRUCTION_SETS
from reprodb.schema.records import Environment, Fact

Settings = dict[str, Fact]

_BACKENDS = "torch.backends."
_CODE = {
    "threads": "torch.set_num_threads({})",
    "deterministic": "torch.use_deterministic_algorithms({})",
    "fill_uninitialized": "torch.utils.deterministic.fill_uninitialized_memory = {}",
    "flush_denormal": "torch.set_flush_denormal({})",
    "default_dtype": "torch.set_default_dtype(getattr(torch, {}))",
    "matmul_precision": "torch.set_float32_matmul_precision({})",
    "cudnn_tf32": _BACKENDS + "cudnn.allow_tf32 = {}",
    "cudnn_enabled": _BACKENDS + "cudnn.enabled = {}",
    "cudnn_benchmark": _BACKENDS + "cudnn.benchmark = {}",
    "cudnn_deterministic": _BACKENDS + "cudnn.deterministic = {}",
    "cudnn_depthwise_kernel": _BACKENDS + "cudnn.depthwise_kernel = {}",
    "fp16_reduction": _BACKENDS + "cuda.matmul.allow_fp16_reduced_precision_reduction = {}",
    "bf16_reduction": _BACKENDS + "cuda.matmul.allow_bf16_reduced_precision_reduction = {}",
    "fp16_accumulation": _BACKENDS + "cuda.matmul.allow_fp16_accumulation = {}",
    "blas_library": _BACKENDS + "cuda.preferred_blas_library({})",
    "sdp_flash": _BACKENDS + "cuda.enable_flash_sdp({})",
    "sdp_mem_efficient": _BACKENDS + "cuda.enable_mem_efficient_sdp({})",
    "sdp_math": _BACKENDS + "cuda.enable_math_sdp({})",
    "sdp_cudnn": _BACKENDS + "cuda.enable_cudnn_sdp({})",
    "sdp_math_reduction": _BACKENDS + "cuda.allow_fp16_bf16_reduction_math_sdp({})",
    "mha_fastpath": _BACKENDS + "mha.set_fastpath_enabled({})",
    "onednn_enabled": _BACKENDS + "mkldnn.enabled = {}",
    "onednn_deterministic": _BACKENDS + "mkldnn.deterministic = {}",
    "onednn_precision": _BACKENDS
    + "mkldnn.conv.fp32_precision = torch.backends.mkldnn.rnn.fp32_precision = {}",
}
# A golden may come from someone else, so it cannot name any variable it likes.
_VARIABLES = frozenset(
    """CUBLAS_WORKSPACE_CONFIG CUBLASLT_WORKSPACE_SIZE MKL_CBWR MKL_ENABLE_INSTRUCTIONS
    NVIDIA_TF32_OVERRIDE ONEDNN_DEFAULT_FPMATH_MODE ONEDNN_MAX_CPU_ISA PYTORCH_MPS_FAST_MATH
    PYTORCH_MPS_PREFER_METAL""".split()
)
_FLIPPED = ("onednn_enabled", "sdp_flash", "mha_fastpath", "deterministic")
_FLIPPED_ON_GPU = (
    "cudnn_tf32 cudnn_enabled cudnn_deterministic cudnn_benchmark sdp_mem_efficient sdp_cudnn "
    "fp16_reduction bf16_reduction"
).split()


def at_start(name: str) -> bool:
    """Whether torch reads this as it starts, so that changing it takes a new process."""
    return name == "cpu_capability" or name in _VARIABLES


def differing(golden: Environment, here: Environment) -> Settings:
    """The golden's values of the settings that are otherwise here, and can be set."""
    found: Settings = {}
    for name in dict.fromkeys([*golden, *here]):
        value = golden.get(name)
        if value == here.get(name):
            continue
        if name == "threads" and not (type(value) is int and 0 < value <= MAX_THREADS):
            continue
        switch = name in _CODE and None not in (value, here.get(name))
        if switch or name in _VARIABLES or (name == "cpu_capability" and value in _usable(here)):
            found[name] = value
    return found


def _usable(here: Environment) -> tuple[str, ...]:
    """Forcing an instruction set that the CPU lacks ends the process.

    So a higher one is tried only when a variable is what holds the present one down.
    """
    if os.environ.get("ATEN_CPU_CAPABILITY"):
        return INSTRUCTION_SETS
    present = str(here.get("cpu_capability"))
    return INSTRUCTION_SETS[: INSTRUCTION_SETS.index(present) if present in INSTRUCTION_SETS else 1]


def known(here: Environment) -> list[tuple[str, Fact]]:
    """Other values of the switches that are known to move results, the likeliest first."""
    found: list[tuple[str, Fact]] = []
    if here.get("device") == "cpu":
        found += [("threads", count) for count in (1, 2, 4)]
    else:
        found += [("matmul_precision", value) for value in ("highest", "high")]
    flipped = _FLIPPED if here.get("device") == "cpu" else (*_FLIPPED_ON_GPU, *_FLIPPED[1:])
    found += [(name, not here[name]) for name in flipped if here.get(name) is not None]
    if here.get("device") == "cpu" and here.get("cpu_capability") in INSTRUCTION_SETS[1:]:
        lower = INSTRUCTION_SETS[: INSTRUCTION_SETS.index(str(here["cpu_capability"]))]
        found += [("cpu_capability", name) for name in reversed(lower)]
        if "AVX2" in lower:
            found += [("ONEDNN_MAX_CPU_ISA", "AVX2"), ("MKL_ENABLE_INSTRUCTIONS", "AVX2")]
    return [(name, value) for name, value in found if here.get(name) != value]


def python_lines(settings: Mapping[str, Fact]) -> list[str]:
    warn = {"deterministic": "True, warn_only=True"}
    return [
        _CODE[name].format(warn[name] if name in warn and value == "warn" else ascii(value))
        for name, value in settings.items()
        if name in _CODE
    ]


def shell_lines(settings: Mapping[str, Fact]) -> list[str]:
    lines = []
    for name, value in settings.items():
        if name == "cpu_capability":
            name, value = "ATEN_CPU_CAPABILITY", str(value).lower()
        elif name not in _VARIABLES:
            continue
        unset = value is None
        lines.append(f"unset {name}" if unset else f"export {name}={shlex.quote(str(value))}")
    return lines
