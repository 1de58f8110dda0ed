"""Python's file functions, sent through the overlay. A write that gets past them is refused."""

from __future__ import annotations

import builtins
import errno
import functools
import glob
import os
import pathlib
import shutil
import sys
from typing import Any, Callable, Iterable, Iterator

from reprodb.worker.guard import importing
from reprodb.worker.guard.overlay import Overlay

Function = Callable[..., Any]

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Compiled code that opens a file by name: module, function, the name's position and keyword, mode.
_COMPILED = [
    ("torch.serialization", "_open_zipfile_writer_file.__init__", 1, "name", "w"),
    ("torch", "UntypedStorage.from_file", 0, "filename", "r"),
    ("torch.jit", "RecursiveScriptModule.save", 1, "f", "w"),
    ("safetensors", "serialize_file", 1, "filename", "w"),
    ("safetensors", "safe_open", 0, "filename", "r"),
    ("tokenizers", "Tokenizer.save", 1, "path", "w"),
    ("tokenizers", "Tokenizer.from_file", 0, "path", "r"),
    ("h5py", "File.__init__", 1, "name", ""),  # its mode comes next
    ("sqlite3.dbapi2", "connect", 0, "database", "a"),
    ("sqlite3", "connect", 0, "database", "a"),
    ("tempfile", "_mkstemp_inner", 0, "dir", "a"),  # which removes its files behind our back
]
# Python's audit events that change a file: the positions of its paths, and of any dir_fd.
_EVENTS = {
    "open": ((0,), ()),
    "os.truncate": ((0,), ()),
    "os.remove": ((0,), (1,)),
    "os.rmdir": ((0,), (1,)),
    "os.mkdir": ((0,), (2,)),
    "os.chmod": ((0,), (2,)),
    "os.chown": ((0,), (3,)),
    "os.utime": ((0,), (3,)),
    "os.rename": ((0, 1), (2, 3)),
}


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, bytes, os.PathLike)) and bool(os.fspath(value))


def _mode(flags: int) -> str:
    if flags & os.O_EXCL:
        return "x"
    return "r" if not flags & _WRITES else "w" if flags & os.O_TRUNC else "a"


class _Entry:
    """As os.DirEntry, for a file that lies elsewhere than its path says."""

    def __init__(self, folder: Any, name: str, place: str) -> None:
        self.name, self.path, self._place = name, os.path.join(os.fsdecode(folder), name), place

    def __fspath__(self) -> str:
        return self.path

    def is_symlink(self) -> bool:
        return os.path.islink(self._place)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._place) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._place) and (follow_symlinks or not self.is_symlink())

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._place, follow_symlinks=follow_symlinks)


class _Listing:
    def __init__(self, entries: Iterable[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> _Listing:
        return self

    def close(self, *exception: object) -> None:
        pass

    __exit__ = close


class _Builtin:
    """Unlike a function, and like what it stands in for, this takes no `self` inside a class."""

    def __init__(self, original: Function, function: Function) -> None:
        functools.update_wrapper(self, original)
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


class _Redirects:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def place(self, path: Any, mode: str, follow: bool = True) -> Any:
        """`mode` is as for `open`."""
        overlay, reads = self._overlay, not set(mode) & set("wax+")
        if overlay.thread.raw or not _is_path(path) or (reads and overlay.is_empty):
            return path
        with overlay.raw():
            if reads:
                return overlay.for_reading(path, follow)
            return overlay.for_writing(path, follow and "x" not in mode, content="w" not in mode)

    def one_path(
        self, original: Function, at: int, keyword: str, mode: Any, follow: bool = True
    ) -> Function:
        """`mode` may be a function of the arguments."""

        def redirected(*args: Any, **kwargs: Any) -> Any:
            how = mode if isinstance(mode, str) else mode(args, kwargs)
            follows = follow and kwargs.get("follow_symlinks", True)
            if len(args) > at and kwargs.get("dir_fd") is None:
                args = (*args[:at], self.place(args[at], how, follows), *args[at + 1 :])
            elif keyword in kwargs:
                kwargs[keyword] = self.place(kwargs[keyword], how, follows)
            return original(*args, **kwargs)

        return redirected

    def compiled(self, original: Function, at: int, keyword: str, mode: str) -> Function:
        redirected = self.one_path(original, at, keyword, mode or _given(at + 1, "mode"))

        def chosen(*args: Any, **kwargs: Any) -> Any:
            name = args[at] if len(args) > at else kwargs.get(keyword)
            unnamed = isinstance(name, str) and name.startswith((":memory:", "file:"))
            return (original if unnamed else redirected)(*args, **kwargs)

        return chosen

    def whole(self, original: Function, own: Function, *keywords: str) -> Function:
        """One that the overlay does itself."""

        def redirected(*args: Any, **kwargs: Any) -> Any:
            paths = [*args, *(kwargs.get(name) for name in keywords[len(args) :])]
            relative = any(value is not None for key, value in kwargs.items() if "dir_fd" in key)
            if self._overlay.thread.raw or relative or not all(map(_is_path, paths)):
                return original(*args, **kwargs)
            with self._overlay.raw():
                return own(*paths)

        return redirected

    def listing(self, original: Function, made: Function) -> Function:
        def redirected(path: Any = ".") -> Any:
            overlay = self._overlay
            if overlay.thread.raw or overlay.is_empty or not _is_path(path):
                return original(path)
            with overlay.raw():
                found = overlay.merged(path)
                if found is None and (place := overlay.for_reading(path)) != os.path.realpath(path):
                    found = {name: os.path.join(place, name) for name in os.listdir(place)}
            return original(path) if found is None else made(path, found)

        return redirected

    def linking(self, original: Function, hard: bool) -> Function:
        def redirected(src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
            if hard:  # a second name for a user's file would be a way to write to it
                src = self.place(src, "a")
            if (own := self.place(dst, "x")) is not dst and not hard:
                with self._overlay.raw():
                    src = self._overlay.for_linking(os.path.join(os.path.dirname(dst), src))
            return original(src, own, *args, **kwargs)

        return redirected

    def functions(self) -> dict[Function, Function]:
        overlay, flags = self._overlay, _given(1, "flags")
        table: list[tuple[Function, Any, bool]] = [
            (os.open, lambda *arguments: _mode(flags(*arguments)), True),
            (os.mkdir, "x", False),
            *((function, "r", True) for function in (os.stat, os.access, os.chdir)),
            *((function, "r", False) for function in (os.lstat, os.readlink)),
            *((function, "a", True) for function in (os.chmod, os.utime, os.truncate)),
        ]
        for mode, names in (
            ("r", "listxattr getxattr"),
            ("a", "setxattr removexattr chown lchown"),
        ):
            table += [(vars(os)[n], mode, n != "lchown") for n in names.split() if n in vars(os)]
        found = {f: self.one_path(f, 0, "path", mode, follow) for f, mode, follow in table}
        found[builtins.open] = self.one_path(builtins.open, 0, "file", _given(1, "mode"))
        for function in (os.remove, os.unlink, os.rmdir):
            own = functools.partial(overlay.remove, folder=function is os.rmdir)
            found[function] = self.whole(function, own, "path")
        for move in (os.rename, os.replace):
            found[move] = self.whole(move, overlay.move, "src", "dst")
        found[os.link] = self.linking(os.link, hard=True)
        found[os.symlink] = self.linking(os.symlink, hard=False)
        found[os.listdir] = self.listing(os.listdir, lambda folder, places: list(places))
        found[os.scandir] = self.listing(
            os.scandir, lambda folder, places: _Listing(_Entry(folder, *e) for e in places.items())
        )
        return found

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or self._overlay.thread.raw:
            return
        if event == "open" and not arguments[2] & _WRITES:
            return
        paths, descriptors = ([arguments[at] for at in places] for places in _EVENTS[event])
        relative = any(descriptor not in (None, -1) for descriptor in descriptors)
        with self._overlay.raw():
            for path in filter(_is_path, paths):
                if relative or not self._overlay.is_free(os.path.realpath(os.fsdecode(path))):
                    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)


def _given(at: int, keyword: str) -> Function:
    return lambda args, kwargs: args[at] if len(args) > at else kwargs.get(keyword, "r")


def install(overlay: Overlay) -> None:
    redirects = _Redirects(overlay)
    new = {id(old): _Builtin(old, own) for old, own in redirects.functions().items()}
    # Wherever they have been imported to. Python's import system keeps the real ones.
    spared = {os.name, "_io"}
    holders = [module for name, module in sys.modules.copy().items() if name not in spared]
    classes = getattr(pathlib, "_NormalAccessor", None), getattr(glob, "_StringGlobber", None)
    for holder in (*holders, *classes):
        for name, value in list(getattr(holder, "__dict__", {}).items()):
            value = value.__func__ if type(value) is staticmethod else value
            if id(value) in new:
                setattr(holder, name, new[id(value)])
    # By default it removes files through descriptors of their folders, which name no path.
    vars(shutil).update(_use_fd_functions=False, _rmtree_impl=vars(shutil)["_rmtree_unsafe"])
    for module, path, at, keyword, mode in _COMPILED:
        change = functools.partial(redirects.compiled, at=at, keyword=keyword, mode=mode)
        importing.replace(module, path, change)
    sys.addaudithook(redirects.audit)
