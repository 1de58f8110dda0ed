"""A script that was given as a file of cases. Importing it would train it, with no guard."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import Iterator

from reprodb.errors import CaseError

_FUNCTIONS = (ast.FunctionDef, ast.Lambda)


def require_no_script(path: Path, typed: str) -> None:
    """Only a file that plainly has no case is refused: one that has may train a model first."""
    try:
        module = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return  # importing it will say what is wrong
    calls = (node.func for node in _on_import(module) if isinstance(node, ast.Call))
    trains = any(getattr(call, "attr", "") in ("backward", "fit", "train") for call in calls)
    if trains and not any(map(_may_be_a_case, ast.walk(module))):
        raise CaseError(
            f"{typed} defines no case, and would train if it were imported. To guard it as it is, "
            f'run `reprodb record --script "{typed} ARGUMENTS"`.'
        )


def _on_import(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _FUNCTIONS):
            yield child
            yield from _on_import(child)


def _may_be_a_case(node: ast.AST) -> bool:
    if not isinstance(node, _FUNCTIONS):
        return False
    if len(node.args.args) > len(node.args.defaults):
        return False
    parts = list(ast.walk(node))
    returned = [part.value for part in parts if isinstance(part, ast.Return) and part.value]
    if isinstance(node, ast.Lambda) or not all(isinstance(value, ast.Name) for value in returned):
        return True
    return bool(returned) and any(map(_builds_a_case, parts))


def _builds_a_case(node: ast.AST) -> bool:
    named = "model" in (getattr(node, "value", ""), getattr(node, "arg", ""))
    pair = isinstance(node, ast.Tuple) and isinstance(node.ctx, ast.Load) and len(node.elts) == 2
    return named or pair or "Case" in (getattr(node, "id", ""), getattr(node, "attr", ""))
