"""A hash of a case's file without the functions that the case cannot reach, such as other cases.

An edit must never pass for none. So a function is left out only if defining it runs nothing and no
code that stays names it. Where code could find it without naming it, there is no such hash.
"""

from __future__ import annotations

import ast
import codecs
import contextlib
import functools
import os
import re
from pathlib import Path
from typing import Iterable, Iterator, Mapping, NamedTuple

from reprodb.schema.records import digest, source_hash
from reprodb.worker.process.imports import Loader
from reprodb.worker.process.sources import MAX_DATA_BYTES

# By these, code finds the functions of its own module.
_OWN_MODULE = frozenset("globals locals vars eval exec __name__ __spec__".split())
# And by these, those of any module.
_ANY_MODULE = frozenset(
    """__globals__ f_globals f_locals __module__ getmodule import_module __import__
    sys.modules""".split()
)


class _Part(NamedTuple):
    """One statement at the top level, with the comments above it."""

    place: int  # how many that always stay come before it
    text: str  # a hash
    names: set[str]
    looks_up: bool


def reached_by(loader: Loader, case: object, sources: Mapping[str, str]) -> dict[str, str]:
    """For `Record.reached`. `sources` are the hashes of all the whole files that the case uses."""
    function, module = getattr(case, "__name__", ""), Path(loader.home).stem
    # In the caller's process any function may have run, as setup_module has under pytest.
    if not (loader.isolated and function) or module in ("__init__", "__main__"):
        return {}
    home = loader.label(loader.home)
    with contextlib.suppress(OSError, KeyError, SyntaxError, ValueError):
        others = ((loader.root / name, text) for name, text in sources.items() if name != home)
        unhashed = (file for file in loader.opened.copy() if loader.label(file) not in sources)
        if any(_may_name(loader, file, module) for file in unhashed):
            return {}
        if not any(_may_look_up(path, text, module) for path, text in others):
            found = _outline(Path(loader.home), sources[home]).hash_for(function)
            return {home: found} if found else {}
    return {}


def _may_name(loader: Loader, file: str, module: str) -> bool:
    """For a file that the case read, and that is hidden, large or outside the project."""
    if file.endswith((".py", ".pyc")) or "-packages" in file or not os.path.isfile(file):
        return False
    if os.path.getsize(file) > MAX_DATA_BYTES:
        return loader.holds(file)
    return module.encode() in Path(file).read_bytes()


def _read(path: Path, expected: str) -> bytes:
    text = path.read_bytes()
    if source_hash(text) != expected:
        raise ValueError("it is not the file that was hashed")
    return text


@functools.lru_cache(maxsize=4096)
def _may_look_up(path: Path, expected: str, module: str) -> bool:
    """Whether another file could lead to a function of `module`, as a configuration can."""
    text = _read(path, expected)
    if path.suffix.lower() != ".py":
        return module.encode() in text  # in a pickle, a letter comes right before it
    return not _ANY_MODULE.union([module]).isdisjoint(_words(ast.parse(text)))


@functools.lru_cache(maxsize=4)
def _outline(path: Path, expected: str) -> _Outline:
    return _Outline(_read(path, expected), path.stem)


class _Outline:
    """Made once for a file, so that each of its cases costs only what it reaches."""

    def __init__(self, text: bytes, module: str) -> None:
        lines = re.sub(b"^" + codecs.BOM_UTF8, b"", text).splitlines()
        self._functions: dict[str, list[_Part]] = {}
        fixed: list[_Part] = []
        end = 0
        for node in ast.parse(text).body:
            start = min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))) - 1
            above = filter(bytes.strip, lines[end:start])
            own, end = lines[start : node.end_lineno], node.end_lineno or 0
            names = set(_names(node))
            looks_up = bool(names & _OWN_MODULE or _ANY_MODULE.union([module]) & set(_words(node)))
            part = _Part(len(fixed), source_hash(b"\n".join([*above, *own])), names, looks_up)
            if isinstance(node, ast.FunctionDef) and _is_inert(node):
                self._functions.setdefault(node.name, []).append(part)
            else:
                fixed.append(part)
        encoding = [line for line in lines[:2] if re.match(rb"\s*#.*coding[:=]", line)]
        rest = source_hash(b"\n".join([*encoding, *filter(bytes.strip, lines[end:])]))
        always = [*fixed, *self._reached(name for part in fixed for name in part.names)]
        self._always = _hash(rest, always)

    def _reached(self, names: Iterable[str]) -> list[_Part]:
        pending, seen = list(names), set()
        while pending:
            if (name := pending.pop()) in self._functions and name not in seen:
                seen.add(name)
                pending += [other for part in self._functions[name] for other in part.names]
        return [part for name in sorted(seen) for part in self._functions[name]]

    def hash_for(self, function: str) -> str:
        return self._always and _hash(self._always, self._reached([function]))


def _hash(start: str, parts: list[_Part]) -> str:
    if any(part.looks_up for part in parts):
        return ""
    return digest([start, *((part.place, part.text) for part in parts)])[:16]


def _is_inert(function: ast.FunctionDef) -> bool:
    """Whether defining it does no more than bind a name that Python itself never looks for."""
    header = (node for part in (function.args, function.returns) if part for node in ast.walk(part))
    runs = any(isinstance(node, (ast.Call, ast.NamedExpr)) for node in header)
    return not (runs or function.decorator_list or function.name.startswith("__"))


def _names(statement: ast.AST) -> Iterator[str]:
    """Comparing `__name__`, as with "__main__", finds nothing by it."""
    compared = {id(node.left) for node in ast.walk(statement) if isinstance(node, ast.Compare)}
    for node in ast.walk(statement):
        if isinstance(node, ast.Name) and not (node.id == "__name__" and id(node) in compared):
            yield node.id


def _words(tree: ast.AST) -> Iterator[str]:
    """Those that can stand for a module or a way into one. Text with spaces in it is prose."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.alias, ast.ImportFrom)):
            yield from (getattr(node, "module", None) or getattr(node, "name", "")).split(".")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"\w+", node.value) if len(node.value.split()) == 1 else ()
        elif isinstance(node, ast.Attribute):
            yield from (node.attr, f"{getattr(node.value, 'id', '')}.{node.attr}")
        elif isinstance(node, ast.Name) and node.id in _ANY_MODULE:
            yield node.id
