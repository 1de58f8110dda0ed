"""The source line to open for a module."""

from __future__ import annotations

import inspect
import sys
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch

from reprodb.worker.process.imports import Loader
from reprodb.worker.subject import Subject


def find(loaded: Subject, loader: Loader, names: list[str]) -> dict[str, list[Any]]:
    """Its `forward` if the project wrote that, else where it built it, else the library's."""
    made_at: dict[int, tuple[Any, str, int]] = {}
    initialise = torch.nn.Module.__init__

    def noting(module: Any, /, *args: Any, **kwargs: Any) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_locals.get("self") is module:
            frame = frame.f_back
        if frame is not None and loader.owns(frame.f_code.co_filename):
            made_at[id(module)] = module, frame.f_code.co_filename, frame.f_lineno
        initialise(module, *args, **kwargs)

    found = {}
    with patch.object(torch.nn.Module, "__init__", noting), loaded.build() as built:
        case = built.case
        known: dict[str, Any] = {"": case.model, "loss": case.loss, **built.contents.modules()}
        for name in names:
            owner: Any = known.get(name)
            code = getattr(inspect.unwrap(getattr(owner, "forward", owner)), "__code__", None)
            if code is not None and loader.owns(code.co_filename):
                found[name] = [loader.label(code.co_filename), code.co_firstlineno]
            elif id(owner) in made_at:
                found[name] = [loader.label(made_at[id(owner)][1]), made_at[id(owner)][2]]
            elif code is not None:
                file = code.co_filename.replace("\\", "/").rpartition("-packages/")[2]
                found[name] = [file, code.co_firstlineno]
    return found
