"""Python runs this as it starts. It puts a script's child process under the same guard."""

import contextlib
import importlib
import os
import runpy
import sys


def _start() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    # The environment may have a sitecustomize of its own, which this one has hidden.
    own = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, own)
    if "REPRODB_GUARD" in os.environ:
        start = os.path.join(os.path.dirname(os.path.dirname(here)), "worker", "start.py")
        runpy.run_path(start)["load"]("reprodb.guard.interpreter").install_in_child()


if __name__ == "sitecustomize":
    _start()
