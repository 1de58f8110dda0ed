"""Running cases: in worker processes, or in this one for the Python API."""

from reprodb.runner.base import Runner
from reprodb.runner.inprocess import InProcess
from reprodb.runner.worker import Worker, interpreter

__all__ = ["InProcess", "Runner", "Worker", "interpreter"]
