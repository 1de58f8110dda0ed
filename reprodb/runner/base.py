"""What the workflows need of whatever runs a case."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from reprodb.schema.decoding import decode
from reprodb.schema.records import Record


class Runner:
    """Calls methods of a capture Session, wherever that lives."""

    def call(self, method: str, **arguments: Any) -> Any:
        raise NotImplementedError

    def record(self, method: str, **arguments: Any) -> Record:
        answer = self.call(method, **arguments)
        return answer if isinstance(answer, Record) else decode(Record, answer)

    @contextlib.contextmanager
    def case(self, ranks: int | None = None) -> Iterator[None]:
        """The span of one case. Nothing that it changes in the process outlasts this.

        `ranks` is the world size to use, if the caller of reprodb chose none.
        """
        try:
            yield
        finally:
            self.call("close")
