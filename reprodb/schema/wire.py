"""Messages between parent and worker: a line of JSON, then the raw bytes of its arrays."""

from __future__ import annotations

import json
from typing import IO, Any

from reprodb.schema.records import plain

# What a worker is given, once its pipe is closed, to let its case clean up.
CLEAN_UP_SECONDS = 3
# Start-up hooks can print before the worker takes over its standard output.
_MARK = b"\0reprodb\0"
_ARRAY = "\0array"


def send(stream: IO[bytes], message: Any) -> None:
    arrays = []

    def set_aside(array: Any) -> Any:
        arrays.append(array.ravel())
        return {_ARRAY: [array.dtype.name, list(array.shape)]}

    stream.write(_MARK + json.dumps(plain(message), default=set_aside).encode() + b"\n")
    for array in arrays:
        stream.write(array.view("uint8").data)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """The next message. Raises EOFError when the other side has gone."""

    def fetch(value: dict[str, Any]) -> Any:
        if _ARRAY not in value:
            return value
        import numpy as np

        dtype, shape = value[_ARRAY]
        array = np.empty(shape, dtype)
        if array.size and stream.readinto(array.reshape(-1).view("uint8")) != array.nbytes:  # type: ignore[attr-defined]
            raise EOFError
        return array

    for line in iter(stream.readline, b""):
        if _MARK in line and line.endswith(b"\n"):
            return json.loads(line.partition(_MARK)[2], object_hook=fetch)
    raise EOFError
