"""Refusing to run older code than the project's files hold, which would pass falsely."""

from __future__ import annotations

import sys
from pathlib import Path

from reprodb.errors import CaseError
from reprodb.schema.records import source_hash
from reprodb.worker.loading import Loader

_AS_IMPORTED: dict[str, tuple[object, str]] = {}  # file -> the spec of its module, and its hash


def require_current_install(loader: Loader) -> None:
    """With a src layout, Python may import an installed copy that is older than the checkout."""
    for package in (path.parent for path in loader.root.glob("src/*/__init__.py")):
        file = getattr(sys.modules.get(package.name), "__dict__", {}).get("__file__")
        if not file or "-packages" not in file:
            continue
        installed = Path(file).parent
        twins = {path: package / path.relative_to(installed) for path in installed.rglob("*.py")}
        shared = {path: own for path, own in twins.items() if own.is_file()}
        if 2 * len(shared) <= len(twins):
            continue  # another package of the same name, as `datasets` often is
        for path, own in shared.items():
            if source_hash(path.read_bytes()) != source_hash(own.read_bytes()):
                raise CaseError(
                    f"{package.name} is imported from an installed copy that differs from "
                    f"{loader.label(str(own))}, so the old code would run. Install the project "
                    "again, or with `pip install --editable .`."
                )


def require_loaded(loader: Loader, file: str, digest: str, spec: object) -> None:
    """In a notebook, a module goes on running the code that it was imported with."""
    earlier_spec, earlier = _AS_IMPORTED.get(file, (None, digest))
    if spec is not None and spec is earlier_spec and digest != earlier:
        raise CaseError(
            f"{loader.label(file)} was edited after this process imported it, so the old code "
            "would run. Reload the module, or start Python again."
        )
    _AS_IMPORTED[file] = spec, digest
