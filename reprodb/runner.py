"""Running cases: in a worker process, or in this one for the Python API."""

from __future__ import annotations

import contextlib
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from reprodb import wire
from reprodb.decoding import decode
from reprodb.errors import CaseError, ReprodbError, WorkerDied
from reprodb.records import Fact, Record

_BOOT = Path(__file__).parent / "capture" / "boot.py"
_START_SECONDS = 600


class Runner:
    """Calls methods of a capture Session, wherever that lives."""

    def call(self, method: str, **arguments: Any) -> Any:
        raise NotImplementedError

    def record(self, method: str, **arguments: Any) -> Record:
        answer = self.call(method, **arguments)
        return answer if isinstance(answer, Record) else decode(Record, answer)

    @contextlib.contextmanager
    def case(self) -> Iterator[None]:
        """The span of one case. Nothing that it changes in the process outlasts this."""
        try:
            yield
        finally:
            self.call("close")


class InProcess(Runner):
    def __init__(self, root: Path) -> None:
        try:
            from reprodb.capture.session import Session
        except ImportError as error:
            raise ReprodbError(f"Running a case needs torch ({error}). Install it.") from None
        self._session = Session(str(root), isolated=False)

    def call(self, method: str, **arguments: Any) -> Any:
        return self._session.call(method, **arguments)


def interpreter(python: str | None) -> str:
    """An absolute path. Links stay unresolved, since a virtual environment is one."""
    if python is None:
        return sys.executable
    python = os.path.expanduser(python)
    inside = [os.path.join(python, *part) for part in (("bin", "python"), ("Scripts", "python"))]
    found = next(filter(None, map(shutil.which, [python, *inside])), None)
    if found is None:
        raise ReprodbError(f"There is no Python at {python}. Give --python an interpreter's path.")
    return os.path.abspath(found)


def _variables(settings: Mapping[str, Fact]) -> tuple[dict[str, str], dict[str, Fact]]:
    """Settings split into those that torch reads as it starts, and switches set afterwards."""
    variables, switches = {}, {}
    for name, value in settings.items():
        if name == "cpu_capability":
            variables["ATEN_CPU_CAPABILITY"] = str(value).lower()
        elif name.isupper():
            variables[name] = "" if value is None else str(value)
        else:
            switches[name] = value
    if "threads" in switches:
        variables.update(
            dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(switches["threads"]))
        )
    return variables, switches


class Worker(Runner):
    """A process that imports torch once, and is replaced when a case kills or spoils it.

    `settings` are environment facts to force, by the names that `reprodb env` shows.
    """

    def __init__(
        self,
        root: Path,
        python: str | None = None,
        *,
        timeout: float = 0,
        settings: Mapping[str, Fact] | None = None,
    ) -> None:
        self.python = interpreter(python)
        self._root = root
        self._timeout = timeout
        self._variables, self._switches = _variables(settings or {})
        self._process: subprocess.Popen[bytes] | None = None
        self._deadline: float | None = None
        self._ready = self._spoiled = False
        self._served = 0

    def __enter__(self) -> Worker:
        self._launch()  # torch loads while the parent does its own work
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def _launch(self) -> None:
        environment = {"PYTHONHASHSEED": "0", **os.environ, **self._variables}
        self._log: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 - closed by _stop
        self._replies: queue.Queue[Any] = queue.Queue()
        self._ready, self._spoiled, self._served, self._log_start = False, False, 0, 0
        try:
            self._process = subprocess.Popen(
                [self.python, "-u", str(_BOOT), str(self._root)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if os.environ.get("REPRODB_DEBUG") else self._log,
                cwd=self._root,
                env={k: v for k, v in environment.items() if v or k not in self._variables},
                start_new_session=True,
            )
        except OSError as error:
            raise ReprodbError(f"Cannot start {self.python}: {error}. Check --python.") from None
        threading.Thread(
            target=_read, args=(self._process.stdout, self._replies), daemon=True
        ).start()

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        with contextlib.suppress(OSError):
            if hasattr(os, "killpg"):
                os.killpg(process.pid, signal.SIGKILL)  # data loaders and compilers too
            else:
                process.kill()
        with contextlib.suppress(OSError):
            assert process.stdin is not None
            process.stdin.close()
        process.wait()
        self._log.close()

    def start(self) -> None:
        """Wait for torch. A failure here is no case's fault, and is not a CaseError."""
        if self._process is None:
            self._launch()
        if self._ready:
            return
        try:
            self._reply(time.monotonic() + _START_SECONDS)
        except WorkerDied as error:
            raise ReprodbError(
                f"{self.python} stopped while importing torch. Check that it is Python 3.8 or "
                "later, and that `import torch` works there.",
                error.details,
            ) from None
        except CaseError as error:
            self._stop()
            raise ReprodbError(str(error)) from None
        self._ready = True
        self._deadline = time.monotonic() + self._timeout if self._timeout else None

    @contextlib.contextmanager
    def case(self) -> Iterator[None]:
        self.start()
        self._log_start = self._log.seek(0, os.SEEK_END)
        self._deadline = time.monotonic() + self._timeout if self._timeout else None
        try:
            yield
        except KeyboardInterrupt:
            self._stop()
            raise
        finally:
            self._served += 1
            self._deadline = time.monotonic() + 60
            with contextlib.suppress(ReprodbError):
                if self._process is not None:
                    self.call("close")
            if self._spoiled:
                self._stop()

    def call(self, method: str, **arguments: Any) -> Any:
        self.start()
        assert self._process is not None and self._process.stdin is not None
        if method == "run":
            arguments["settings"] = {**self._switches, **arguments["settings"]}
        with contextlib.suppress(OSError):  # if it has died, waiting for the reply says how
            wire.send(self._process.stdin, {"method": method, "arguments": arguments})
        try:
            return self._reply(self._deadline)
        except CaseError:
            if not (self._spoiled and self._served and method in ("run", "discover")):
                raise
        self._stop()  # an earlier case may be to blame, so this one gets a clean process
        return self.call(method, **arguments)

    def _reply(self, deadline: float | None) -> Any:
        assert self._process is not None
        while True:
            try:
                reply = self._replies.get(timeout=0.2)
                break
            except queue.Empty:
                # A child that it forked can hold the pipe open after it has died.
                if self._process.poll() is not None and self._replies.empty():
                    reply = None
                    break
                if deadline is not None and time.monotonic() > deadline:
                    printed = self._printed()
                    self._stop()
                    raise CaseError(
                        f"The case did not finish in {self._timeout:g} seconds. Make it smaller, "
                        "or raise --timeout.",
                        printed,
                    ) from None
        if reply is None:
            raise self._death()
        self._spoiled = reply.get("spoiled", False)
        if "error" in reply:
            raise CaseError(reply["error"], reply.get("details") or self._printed())
        return reply["result"]

    def _death(self) -> WorkerDied:
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code, printed = self._process.returncode or 0, self._printed()
        self._stop()
        how = f"exited with code {code}" if code >= 0 else f"died ({signal.strsignal(-code)})"
        hint = {
            -9: "It may have run out of memory: make the case smaller.",
            -4: "Check that cpu_capability is not forced above what this CPU has.",
        }.get(code, "Run again with REPRODB_DEBUG=1 to see all that it printed.")
        return WorkerDied(f"The process running the case {how}. {hint}", printed)

    def _printed(self) -> str:
        """The last lines that the current case wrote."""
        self._log.seek(max(self._log_start, self._log.seek(0, os.SEEK_END) - 65536))
        text = self._log.read().decode(errors="replace")
        before, fatal, dump = text.partition("Fatal Python error")
        own = [line for line in dump.splitlines() if f'File "{self._root}' in line]
        lines = [*before.splitlines()[-6:], *(fatal + dump).splitlines()[:1], *own[:3]]
        return "\n".join(line[:200] for line in lines if line.strip())


def _read(stream: IO[bytes], replies: queue.Queue[Any]) -> None:
    with stream, contextlib.suppress(EOFError, OSError, ValueError):
        while True:
            replies.put(wire.receive(stream))
    replies.put(None)
