"""What CUDA's libraries remember from one case, and could change the next one's bits with."""

from __future__ import annotations

import os
from typing import Any

import torch

from reprodb.errors import CaseError

_READ_ONCE = ("CUBLAS", "CUDNN", "CUDA_", "NVIDIA_")  # in the names of such variables
# Older releases set the first as they start CUDA. The guard sets the second.
_NOT_THE_CASES = ("CUDA_MODULE_LOADING", "CUDA_CACHE_PATH")


class CudaCaches:
    """For a worker, whose process can be replaced.

    cuDNN keeps each convolution's plan for good, whether or not benchmarking chose it. So a case
    that benchmarks, or sets a variable that is read once, needs a process to itself.
    """

    def __init__(self) -> None:
        self._variables = _variables()
        self._benchmarked = self._inherited = self.tainted = False
        switch = torch._C._set_cudnn_benchmark

        def noted(on: bool) -> None:
            self._benchmarked |= bool(on)
            switch(on)

        bindings: Any = torch._C
        bindings._set_cudnn_benchmark = noted  # which cudnn.flags() calls
        vars(type(torch.backends.cudnn))["benchmark"].setter = noted

    def require_own(self) -> None:
        """After a run. The worker is replaced on this error, and the case runs again."""
        if torch.cuda.is_initialized() and (self._benchmarked or _variables() != self._variables):
            self.tainted = True
            if self._inherited:
                raise CaseError("The case needs cuDNN and cuBLAS as they are in a new process.")

    def end_case(self) -> None:
        self._inherited = torch.cuda.is_initialized()
        self.tainted |= self._inherited and self._benchmarked
        self._benchmarked = False
        if self._inherited:  # free memory and workspaces decide which algorithms can be chosen
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()


def _variables() -> dict[str, str]:
    names = (name for name in os.environ if any(word in name for word in _READ_ONCE))
    return {name: os.environ[name] for name in names if name not in _NOT_THE_CASES}
