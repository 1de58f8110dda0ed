"""Python's own file functions are given the place that a path has in the copy.

A relative path leads there by itself. This is for absolute ones, and to see through stand-ins.
A write that gets past it is refused.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import glob
import importlib.machinery
import os
import pathlib
import sys
import threading
from typing import Any, Callable, Iterator, Literal, NamedTuple, Sequence

from reprodb.guard import listings
from reprodb.guard.importing import Function
from reprodb.guard.throwaway import Copy

# "name" is for a call that acts on the last name itself, even if that is a link.
Use = Literal["read", "read name", "write", "empty", "write name", "rename", "link to"]

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_OF_ONE_PATH: dict[Use, str] = {
    "read": "stat access statvfs pathconf getxattr listxattr",
    "read name": "lstat readlink",
    "write": "chdir chmod chown chflags utime truncate setxattr removexattr",
    "write name": "mkdir mkfifo mknod rmdir remove unlink lchmod lchown lchflags",
}
_NOT_FOLLOWING: dict[Use, Use] = {"read": "read name", "write": "write name"}
# The audit events of a change: the positions of their paths, and whether links are followed.
_CHANGES = {
    "os.truncate": ((0,), True),
    "os.chmod": ((0,), True),
    "os.chown": ((0,), True),
    "os.utime": ((0,), True),
    "os.remove": ((0,), False),
    "os.rmdir": ((0,), False),
    "os.mkdir": ((0,), False),
    "os.rename": ((0, 1), False),
}


class Argument(NamedTuple):
    position: int
    keyword: str
    use: Use | Callable[[Sequence[Any], dict[str, Any]], Use]


class _Thread(threading.local):
    untranslated = False


_thread = _Thread()


@contextlib.contextmanager
def untranslated() -> Iterator[None]:
    before, _thread.untranslated = _thread.untranslated, True
    try:
        yield
    finally:
        _thread.untranslated = before


def is_translating() -> bool:
    return not _thread.untranslated


def is_path(value: Any) -> bool:
    return isinstance(value, (str, bytes, os.PathLike)) and bool(os.fspath(value))


def absolute(path: Any) -> str:
    """Unlike `abspath` it keeps each "..", whose meaning depends on links. Not so on Windows."""
    name = os.fsdecode(path)
    if os.name == "nt":
        return os.path.abspath(name)
    return name if os.path.isabs(name) else os.path.join(os.getcwd(), name)


def by_mode(position: int, default: str = "r") -> Callable[[Sequence[Any], dict[str, Any]], Use]:
    """For a function that takes a `mode` as `open` does."""

    def use(args: Sequence[Any], kwargs: dict[str, Any]) -> Use:
        mode = str(args[position] if len(args) > position else kwargs.get("mode", default))
        if "x" in mode or mode == "w-":
            return "write name"
        if "w" in mode:
            return "empty"
        return "write" if "a" in mode or "+" in mode else "read"

    return use


def _by_flags(args: Sequence[Any], kwargs: dict[str, Any]) -> Use:
    flags = args[1] if len(args) > 1 else kwargs.get("flags", 0)
    if flags & os.O_EXCL:
        return "write name"
    if flags & os.O_TRUNC:
        return "empty"
    # A folder's descriptor may be given as a `dir_fd`, so it must be the copy's.
    is_folder = os.path.isdir(args[0] if args else kwargs["path"])
    return "write" if flags & WRITING_FLAGS or is_folder else "read"


class _Builtin:
    """Like what it replaces, this takes no `self` inside a class, and is pickled by its name."""

    def __init__(self, original: Function, function: Function, module: str) -> None:
        functools.update_wrapper(self, original)
        self._function, self.__module__ = function, module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return str(vars(self)["__name__"])


class Paths:
    def __init__(self, copy: Copy) -> None:
        self.copy = copy
        self.is_running = True  # between runs, reading finds the real files

    def place(self, path: Any, use: Use) -> Any:
        """What to hand to the operating system in place of `path`."""
        if _thread.untranslated or not is_path(path):
            return path
        if use == "link to":
            return self.copy.link_target(os.fsdecode(path))
        _thread.untranslated = True
        try:
            name = absolute(self._with_drive(os.fsdecode(path)))
            if name.endswith(os.sep) and use == "read name":
                use = "read"
            place = self._find(name, use)
        finally:
            _thread.untranslated = False
        if place == absolute(path).rstrip(os.sep):
            return path
        if name.endswith(os.sep):
            place += os.sep
        return os.fsencode(place) if isinstance(os.fspath(path), bytes) else place

    def _with_drive(self, path: str) -> str:
        """On Windows "/data" is on the current drive, and the copy may lie on another."""
        if os.name == "nt" and path[0] in "/\\" and not os.path.splitdrive(path)[0]:
            return os.path.splitdrive(self.copy.outside(os.getcwd()))[0] + path
        return path

    def _find(self, name: str, use: Use) -> str:
        if use in ("read", "read name"):
            if not self.is_running:
                return self.copy.outside(name)
            return self.copy.for_reading(name, follow=use == "read")
        if use == "rename" and not os.path.isdir(self.copy.for_reading(name, follow=False)):
            return self.copy.for_renaming(name)
        return self.copy.for_writing(name, follow=use in ("write", "empty"), content=use != "empty")

    def translating(self, original: Function, *arguments: Argument) -> Function:
        def translated(*args: Any, **kwargs: Any) -> Any:
            if _thread.untranslated:
                return original(*args, **kwargs)
            given, typed = list(args), {}
            for position, keyword, use in arguments:
                path = args[position] if len(args) > position else kwargs.get(keyword)
                if not is_path(path) or _is_in_open_folder(path, keyword, kwargs):
                    continue
                how = use(args, kwargs) if callable(use) else use
                if kwargs.get("follow_symlinks") is False:
                    how = _NOT_FOLLOWING.get(how, how)
                if (place := self.place(path, how)) is path:
                    continue
                typed[place] = os.fspath(path)  # type: ignore[arg-type]
                if len(args) > position:
                    given[position] = place
                else:
                    kwargs[keyword] = place
            while True:
                try:
                    return original(*given, **kwargs)
                except InterruptedError:  # by a signal, while it waited for the supervisor
                    continue
                except OSError as error:
                    if error.filename in typed:
                        error.filename = typed[error.filename]
                    raise

        return translated

    def _functions(self) -> Iterator[tuple[Any, str, Function]]:
        """Each function's module and name, and what is to replace it."""
        table: list[tuple[Any, str, list[Argument]]] = [
            (builtins, "open", [Argument(0, "file", by_mode(1))]),
            (os, "open", [Argument(0, "path", _by_flags)]),
            (os, "rename", [Argument(0, "src", "rename"), Argument(1, "dst", "rename")]),
            (os, "replace", [Argument(0, "src", "rename"), Argument(1, "dst", "rename")]),
            # A second name for a user's file would be a way to write to it.
            (os, "link", [Argument(0, "src", "write"), Argument(1, "dst", "write name")]),
            (os, "symlink", [Argument(0, "src", "link to"), Argument(1, "dst", "write name")]),
        ]
        for use, names in _OF_ONE_PATH.items():
            table += [(os, name, [Argument(0, "path", use)]) for name in names.split()]
        if os.name == "nt":  # where these do not go through the functions above
            copying = [Argument(0, "existing_file_name", "read"), Argument(1, "", "empty")]
            table.append((sys.modules["_winapi"], "CopyFile2", copying))
            table.append((sys.modules["nt"], "_getdiskusage", [Argument(0, "path", "read")]))
            for name in ("exists", "isdir", "isfile"):
                table.append((os.path, name, [Argument(0, "path", "read")]))
            for name in ("lexists", "islink", "isjunction"):
                table.append((os.path, name, [Argument(0, "path", "read name")]))
        for module, name, arguments in table:
            if hasattr(module, name):
                yield module, name, self.translating(getattr(module, name), *arguments)
        yield os, "listdir", self._listing(os.listdir, listings.names)
        yield os, "scandir", self._listing(os.scandir, listings.entries)

    def _listing(self, original: Function, own: Function) -> Function:
        def listed(path: Any = None) -> Any:
            if _thread.untranslated or isinstance(path, int):
                return original(path)
            place = self.place(path or os.curdir, "read")
            if place is path and not self.copy.holds(absolute(path)):
                return original(path)
            with untranslated():
                return own(self.copy, os.curdir if path is None else path, absolute(place))

        return listed

    def install(self) -> None:
        replacements = {}
        for module, name, function in list(self._functions()):
            original = getattr(module, name)
            own = replacements[id(original)] = _Builtin(original, function, module.__name__)
            setattr(module, name, own)
            for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in able:
                    able.add(own)
        # And wherever they have been imported to. Python's import system keeps the real ones.
        holders = [m for name, m in sys.modules.copy().items() if name not in (os.name, "_io")]
        classes = getattr(pathlib, "_NormalAccessor", None), getattr(glob, "_StringGlobber", None)
        for holder in (*holders, *classes):
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                value = value.__func__ if type(value) is staticmethod else value
                if id(value) in replacements:
                    setattr(holder, name, replacements[id(value)])
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)
        sys.addaudithook(self._audit)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> Any:
        """Imports find the copy's modules too: those that the script wrote, and stand-ins."""
        if _thread.untranslated or not self.is_running:
            return None
        folders = [entry for entry in (sys.path if path is None else path) if type(entry) is str]
        if path is None:
            folders += _editable_folders(name)
        places = [self._to_import_from(each, name.rpartition(".")[2]) for each in folders]
        if places == folders:
            return None
        return importlib.machinery.PathFinder.find_spec(name, places, target)

    def _to_import_from(self, folder: str, name: str) -> str:
        if "-packages" in folder or folder.startswith(sys.base_prefix + os.sep + "lib"):
            return folder
        found = absolute(self.place(folder or os.curdir, "read"))
        if not (self.copy.holds(found) or self.copy.holds(absolute(folder))):
            return folder
        if not self.copy.has_links:
            files = [name + suffix for suffix in importlib.machinery.all_suffixes()]
            for file in (*files, os.path.join(name, "__init__.py")):
                if os.path.isfile(os.path.join(folder, file)):
                    self.place(os.path.join(folder, file), "write")
            if os.path.isdir(os.path.join(folder, name)):
                self.place(os.path.join(folder, name), "write")
        return folder if self.copy.holds(absolute(folder)) else found

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and is_path(arguments[0]) and not _thread.untranslated:
            if arguments[2] & WRITING_FLAGS:
                self._require_writable(arguments[0], follow=True)
            elif not self.copy.has_links and self.is_running:
                self._uncover(arguments[0])
        elif event in _CHANGES and not _thread.untranslated:
            positions, follow = _CHANGES[event]
            for path in filter(is_path, (arguments[at] for at in positions)):
                self._require_writable(path, follow)
        elif event == "shutil.rmtree":  # which wants `lstat` and `open` to find the same folder
            self.place(arguments[0], "rename")

    def _uncover(self, path: Any) -> None:
        """Something that is not translated, such as `io.FileIO`, must not meet a stand-in."""
        if self.copy.holds(absolute(path)) and os.path.isfile(path):
            self.place(path, "write")

    def _require_writable(self, path: Any, follow: bool) -> None:
        if follow:
            self._uncover(path)
        with untranslated():
            folder, name = os.path.split(absolute(path))
            real = os.path.join(os.path.realpath(folder), name)
            real = os.path.realpath(real) if follow else real
            scratch, typed = self.copy.scratch, os.path.abspath(os.fsdecode(path))
            if not (scratch.is_writable(real) or scratch.is_writable(typed)):
                scratch.note("paths", real)
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)


def _editable_folders(package: str) -> list[str]:
    """Where setuptools' finder for an editable install would look, after sys.path."""
    names = (getattr(finder, "__module__", "") for finder in sys.meta_path)
    modules = (sys.modules.get(name) for name in names if name.startswith("__editable__"))
    found = (getattr(module, "MAPPING", {}).get(package) for module in modules)
    return [os.path.dirname(folder) for folder in found if folder]


def _is_in_open_folder(path: Any, keyword: str, kwargs: dict[str, Any]) -> bool:
    descriptor = kwargs.get("dir_fd", kwargs.get(f"{keyword}_dir_fd"))
    return descriptor is not None and not os.path.isabs(path)
