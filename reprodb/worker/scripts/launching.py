"""Running a script as Python would, again and again in one process."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import runpy
import sys
from pathlib import Path
from typing import Any, Callable, Iterator
from unittest.mock import patch

from reprodb.errors import CaseError
from reprodb.schema.records import Script
from reprodb.worker import memory, reads, switches
from reprodb.worker.guard import importing
from reprodb.worker.guard.guarding import Guard
from reprodb.worker.loaded_case import BUILD_SEED
from reprodb.worker.loading import Loader
from reprodb.worker.ranks import group

Function = Callable[..., Any]

OWN_RANKS = (
    "The script starts its own training processes, which reprodb cannot watch. Have it take its "
    'rank from the environment, and give --script "torchrun --nproc-per-node 2 train.py".'
)


def _forced(keyword: str) -> Callable[[Function], Function]:
    return lambda function: functools.partial(function, **{keyword: True})


def _quietly(function: Function, *args: Any) -> None:
    with contextlib.suppress(RuntimeError):
        function(*args)


def _refusing(function: Function) -> Function:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise CaseError(OWN_RANKS)

    return refuse


_LIGHTNING_LAUNCHER = "strategies.launchers.subprocess_script"
_CHANGES: list[tuple[str, str, Callable[[Function], Function]]] = [
    # What a process may do only once.
    ("multiprocessing", "set_start_method", _forced("force")),
    ("torch.multiprocessing", "set_start_method", _forced("force")),
    ("torch", "set_num_interop_threads", lambda set_up: functools.partial(_quietly, set_up)),
    ("omegaconf", "OmegaConf.register_new_resolver", _forced("replace")),
    # What would train, out of sight, to the very end.
    ("torch.multiprocessing", "spawn", _refusing),
    ("torch.multiprocessing", "start_processes", _refusing),
    *(
        (
            f"{package}.{_LIGHTNING_LAUNCHER}",
            "_SubprocessScriptLauncher._call_children_scripts",
            _refusing,
        )
        for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning")
    ),
]


class Launcher:
    """One for each process, which it puts under guard for good."""

    def __init__(self, loader: Loader, scratch: str) -> None:
        with memory.importing():
            importlib.import_module("torch._dynamo")  # as any optimizer will, but before any patch
        self.loader = loader
        self.guard = Guard(scratch, loader.root)
        self.file = ""  # of the script that ran last
        self._used = self.finished = False  # whether any run has started, and any has got through
        for module, path, change in _CHANGES:
            importing.replace(module, path, change)
        self.saves = 0  # of tensors, by any run
        for module, path in (("torch.serialization", "_save"), ("safetensors", "serialize_file")):
            importing.replace(module, path, self._counted)

    def _counted(self, save: Function) -> Function:
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.saves += 1
            return save(*args, **kwargs)

        return counted

    @contextlib.contextmanager
    def prepared(self, script: Script) -> Iterator[None]:
        """Afterwards nothing is left of the files that the script wrote."""
        if self._used:
            self.loader.unload()
            _forget_accelerate()
            memory.release()  # which also ends the last run's DataLoader processes
        self._used = True
        folder = self.loader.root / script.folder
        if not folder.is_dir():
            raise CaseError(f"There is no folder {script.folder} to run the script in.")
        kept = {name: getattr(sys, name) for name in ("stdout", "stderr", "argv", "excepthook")}
        os.chdir(folder)
        switches.seed(BUILD_SEED)
        try:
            with patch.multiple(sys, **kept), reads.noted(self.loader.opened):
                yield
            group.exchange(None)
            self.finished = True
        finally:
            # Such as a configuration that it passes to `exec`.
            read = filter(self.loader.owns, sorted(self.loader.opened))
            self.loader.executed += [
                file for file in read if self.loader.root in Path(file).parents
            ]
            os.chdir(self.loader.root)
            if not group.rank():
                self.guard.overlay.clear()
        group.exchange(None)

    def launch(self, script: Script) -> None:
        first, *arguments = script.command
        if first == "-m":
            sys.path.insert(0, os.getcwd())
            sys.argv, self.file = list(arguments), _module_file(arguments[0])
            run = functools.partial(runpy.run_module, arguments[0], alter_sys=True)
        else:
            sys.argv, self.file = list(script.command), os.path.abspath(first)
            if not os.path.isfile(self.file):
                raise CaseError(
                    f"There is no file {first}. If it moved, record the script again with the "
                    "same --name; if it is gone, run `reprodb forget` on it."
                )
            sys.path.insert(0, os.path.dirname(self.file))
            run = functools.partial(runpy.run_path, self.file)
        self.loader.executed.append(self.file)
        run(run_name="__main__")


def _module_file(name: str) -> str:
    try:
        spec = importlib.util.find_spec(name)
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec is None or not spec.origin:
        raise CaseError(f"There is no module {name} to run. Check its name, and the folder.")
    return spec.origin


def _forget_accelerate() -> None:
    """Its objects share one state for the life of a process."""
    if state := sys.modules.get("accelerate.state"):
        for kind in (state.PartialState, state.AcceleratorState, state.GradientState):
            kind._shared_state.clear()
