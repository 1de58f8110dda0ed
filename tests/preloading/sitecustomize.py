"""Spares the tests' workers the import of torch, which would be most of their time.

conftest.py puts this folder on PYTHONPATH. A process that is started as a worker hands its pipes to
a fork of one that has imported torch already, and then stands in for that fork: killing either ends
the other. There is one such server for each interpreter and each choice of the variables that torch
reads as it loads. All of reprodb's own code is imported and run as usual. So too for a pytest
that a test starts with PRELOADED_PYTEST set. PYTHON_PRELOADS_DYNAMO adds what an optimizer imports.
"""

import os
import sys

READ_ON_IMPORT = (
    "ATEN CU DNNL KMP LD_ MKL NVIDIA OMP ONEDNN OPENBLAS PYTHON PYTORCH SIMULATED TORCH"
)
IDLE_SECONDS = 90


def stand_in(folder):
    """Returns only in the fork, which then goes on to run the worker's script."""
    names = (n for n in os.environ if n.startswith(tuple(READ_ON_IMPORT.split())))
    variables = sorted((name, os.environ[name]) for name in names if name != "PYTHONPATH")
    places = [getattr(find_spec(package), "origin", None) for package in ("torch", "numpy")]
    if None in places:
        return
    key = repr([sys.executable, sys.argv[0], variables, places, os.sched_getaffinity(0)])
    address = os.path.join(folder, hashlib.sha256(key.encode()).hexdigest()[:16])
    line = socket.socket(socket.AF_UNIX)
    with open(address + ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        server = None if line.connect_ex(address) == 0 else listening(address)
    if server and os.fork() == 0:
        line.close()
        return serve(server, address)
    if server:
        server.close()
        line.connect(address)
    request = json.dumps([os.getcwd(), sys.argv, sys.path, dict(os.environ)]).encode() + b"\n"
    socket.send_fds(line, [b"."], [0, 1, 2])
    line.sendall(request)
    code = int(line.recv(16) or 1)
    if code < 0:
        os.kill(os.getpid(), -code)
    os._exit(code)


def listening(address):
    with contextlib.suppress(FileNotFoundError):
        os.unlink(address)
    server = socket.create_server(address, family=socket.AF_UNIX)
    server.settimeout(1)
    return server


def serve(server, address):
    os.setsid()
    os.chdir("/")
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    gc.disable()
    with contextlib.suppress(Exception):  # the worker will meet that too, and report it
        __import__("torch")
        if os.environ.get("PYTHON_PRELOADS_DYNAMO"):
            __import__("torch._dynamo")
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    idle = 0
    while idle < IDLE_SECONDS and os.path.exists(address):
        try:
            line, idle = server.accept()[0], 0
        except TimeoutError:
            idle += 1
            continue
        if os.fork() == 0:
            server.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return become_worker(line)
        line.close()
    os._exit(0)


def become_worker(line):
    pipes = socket.recv_fds(line, 1, 3)[1]
    request = line.makefile("rb").readline()
    if not request.endswith(b"\n"):
        os._exit(0)
    if worker := os.fork():
        list(map(os.close, pipes))
        watch(worker, line)
    line.close()
    os.setsid()
    for descriptor, pipe in enumerate(pipes):
        os.dup2(pipe, descriptor)
        os.close(pipe)
    folder, sys.argv[:], sys.path[:], variables = json.loads(request)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.path_importer_cache.clear()


def watch(worker, line):
    def report():
        with contextlib.suppress(OSError):
            line.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))

    (reporter := threading.Thread(target=report)).start()
    with contextlib.suppress(OSError):
        line.recv(1)
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(OSError):
            kill(worker, signal.SIGKILL)
    reporter.join()
    os._exit(0)


is_worker = getattr(sys, "argv", [""])[0].endswith("/worker/start.py")
is_pytest = os.environ.pop("PRELOADED_PYTEST", "")
if (is_worker or is_pytest) and sys.version_info >= (3, 10) and os.environ.get("PRELOADED_TORCH"):
    import contextlib
    import fcntl
    import gc
    import hashlib
    import json
    import signal
    import socket
    import threading
    from importlib.util import find_spec

    stand_in(os.environ["PRELOADED_TORCH"])
