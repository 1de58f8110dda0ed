"""victim.py kill|limit N ARGUMENT...: the command line, with a fault.

It is killed just before its N-th change to golden/, or can write no file of over N bytes.
"""

import atexit
import os
import resource
import signal
import sys

from reprodb.cli import main

fault, number = sys.argv[1], int(sys.argv[2])
golden, changes = os.path.realpath("golden"), 0


def count(event: str, arguments: tuple[object, ...]) -> None:
    global changes
    writes = event == "open" and "w" in str(arguments[1])
    changing = writes or event in ("os.mkdir", "os.rename", "os.remove", "sqlite3.connect")
    if changing and str(arguments[0]).startswith(golden):
        changes += 1
        if changes == number:
            os.kill(os.getpid(), signal.SIGKILL)


if fault == "kill":
    sys.addaudithook(count)
    atexit.register(lambda: print(changes))
else:
    resource.setrlimit(resource.RLIMIT_FSIZE, (number, number))
main(sys.argv[3:])
