"""What keeps the package readable, beyond the import contracts in pyproject.toml."""

import ast
from collections import Counter

from conftest import REPOSITORY

FILES = sorted((REPOSITORY / "reprodb").rglob("*.py"))


def test_no_two_modules_share_a_name():
    counts = Counter(path.name for path in FILES if path.name != "__init__.py")
    assert [name for name, count in counts.items() if count > 1] == []


def test_only_the_rule_makes_a_verdict():
    def makes_one(node):
        return isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Comparison")

    makers = [p for p in FILES if any(map(makes_one, ast.walk(ast.parse(p.read_bytes()))))]
    assert {path.relative_to(REPOSITORY).parts[1] for path in makers} == {"verdict"}
