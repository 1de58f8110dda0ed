"""With this folder on PYTHONPATH, each Python keeps the rule's questions in CAPTURED_QUESTIONS."""

import importlib.machinery
import os
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).parent


class Finder:
    def find_spec(self, name, path=None, target=None):
        if name != "reprodb.verdict.rule":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            capturing = runpy.run_path(HERE.parent / "questions.py")["capturing"]
            module.judge = capturing(module.judge, Path(os.environ["CAPTURED_QUESTIONS"]))

        spec.loader.exec_module = exec_module
        return spec


if "CAPTURED_QUESTIONS" in os.environ:
    sys.meta_path.insert(0, Finder())
if "PRELOADED_TORCH" in os.environ:  # the tests' own sitecustomize, which this one hides
    exec((HERE.parents[2] / "tests" / "preloading" / "sitecustomize.py").read_text(), {})
