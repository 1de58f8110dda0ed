"""Explaining case functions in this process."""

import itertools

import pytest
import torch

from reprodb.config import Project
from reprodb.diagnose.explain.explainer import Explainer
from reprodb.engine.context import Context
from reprodb.engine.side import Job
from reprodb.goldens.record import record_case
from reprodb.runner import InProcess


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny models gain nothing from threads, and on a busy machine they lose a great deal."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def context(tmp_path):
    return Context(Project(tmp_path, tmp_path / "golden"), InProcess(tmp_path))


@pytest.fixture
def explainer(context):
    """Record one case function, and return an Explainer of another that has located."""
    names = (f"case{index}" for index in itertools.count())

    def run(golden, actual, dtype=None):
        name = next(names)
        recorded = record_case(context, Job(name, "", dtype, "python", golden))
        assert recorded.saved, recorded.comparison.message
        made = Explainer(context, Job(name, "", dtype, "python", actual))
        made.locate()
        return made

    return run
