"""Run by path to start a worker in an interpreter that does not have reprodb installed."""

import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    # Only the package is exposed: the folder above it may hold another torch.
    spec = importlib.util.spec_from_file_location(
        "reprodb", os.path.join(os.path.dirname(here), "__init__.py")
    )
    assert spec is not None and spec.loader is not None
    sys.modules["reprodb"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    importlib.import_module("reprodb.worker.loop").serve()


if __name__ == "__main__":
    _start()
