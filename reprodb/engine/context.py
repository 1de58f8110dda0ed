"""A case to run, and what all the cases of one command share."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reprodb import git
from reprodb.config import Project
from reprodb.runner import Runner
from reprodb.schema.calls import Arrangement
from reprodb.schema.case_names import split_target, variant
from reprodb.schema.records import Fact, Script
from reprodb.schema.terms import Terms
from reprodb.store.folder import Store


@dataclass
class Job:
    """A case to run: from its target, or in process from `case`, a function or a built case."""

    name: str
    target: str
    dtype: str | None = None
    named: bool = field(default=True, kw_only=True)  # asked for by name, not as one of many
    origin: str = "target"
    case: Any = None
    definition: tuple[str, int] | None = None  # file and line, where `case` cannot tell
    ranks: int | None = None  # the world size of its baseline
    arrangement: Arrangement | None = None
    script: Script | None = None

    @property
    def label(self) -> str:
        return variant(self.name, self.dtype)

    @property
    def word(self) -> str:
        """What names it in a command."""
        return self.name if self.script else self.target

    @property
    def file(self) -> str:
        """Or its module."""
        return self.script.file if self.script else split_target(self.target)[0]


@dataclass
class Context:
    """What all the cases of one command share."""

    project: Project
    runner: Runner
    device: str | None = None
    full: bool = False
    settings: dict[str, Fact] = field(default_factory=dict)  # switches to force

    def __post_init__(self) -> None:
        self.device = self.device or self.project.device

    @property
    def terms(self) -> Terms:
        return Terms(tuple(self.project.tensors))

    @functools.cached_property
    def store(self) -> Store:
        return Store(self.project.golden)

    @functools.cached_property
    def head(self) -> git.Head:
        return git.head(self.project.root, Path(self.project.golden))
