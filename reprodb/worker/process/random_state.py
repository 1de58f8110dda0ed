"""The state of the global generators: torch's, numpy's and Python's."""

from __future__ import annotations

import random
from typing import Any, Mapping

import numpy as np
import torch


def read(cuda: bool = True) -> dict[str, Any]:
    """By the generator's name. CUDA's are left out until it has been initialised."""
    found: dict[str, Any] = {"torch": torch.get_rng_state(), "numpy": np.random.get_state()}
    if cuda and torch.cuda.is_initialized():
        found["cuda"] = torch.cuda.get_rng_state_all()
    found["python"] = random.getstate()
    return found


def restore(state: Mapping[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    torch.cuda.set_rng_state_all(state.get("cuda", []))
    random.setstate(state["python"])


def draws_so_far() -> bytes:
    """Changes whenever torch or numpy draws from its global generator."""
    numpy_state: Any = np.random.get_state()
    return bytes(torch.get_rng_state().numpy()) + str(numpy_state[2]).encode()


def positions_outside_torch() -> dict[str, int]:
    """A number for each other generator, which changes whenever it draws."""
    numpy_state: Any = np.random.get_state()
    python_state = random.getstate()[1]
    return {
        "numpy": int(numpy_state[1][0]) + numpy_state[2],
        "python": python_state[0] + python_state[-1],
    }
