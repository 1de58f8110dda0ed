"""Run by path to start a worker in an interpreter that does not have reprodb installed."""

import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.realpath(__file__))


def load(module: str) -> Any:
    """Only the package is exposed: the folder above it may hold another torch."""
    spec = importlib.util.spec_from_file_location(
        "reprodb", os.path.join(os.path.dirname(_HERE), "__init__.py")
    )
    assert spec is not None and spec.loader is not None
    sys.modules["reprodb"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return importlib.import_module(module)


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != _HERE]
    load("reprodb.worker.pipe").serve()
