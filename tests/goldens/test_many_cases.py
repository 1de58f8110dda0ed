"""What one case costs does not grow with the number of cases beside it."""

import inspect
import sys
from unittest.mock import patch

from reprodb.worker.process.imports import Loader


def test_loading_one_case_looks_at_no_other(project, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    project.write("src/empty.py", "")
    project.write("hundred.py", "".join(f"def case{i}():\n    pass\n" for i in range(100)))
    loader = Loader(str(project.path), isolated=False)
    with patch.dict(sys.modules), patch("inspect.signature", wraps=inspect.signature) as signature:
        for name in ("case7", "case8"):
            assert list(loader.cases(f"hundred.py:{name}")) == [name]
    assert signature.call_count == 2
    assert sys.path.count(str(project.path / "src")) == 1
