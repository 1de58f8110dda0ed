"""The ranks' own channel, apart from the process group that the case uses.

With one process, every function here is trivial.
"""

from __future__ import annotations

import contextlib
import datetime
import pickle
from typing import Any, Callable, Iterator

import torch

from reprodb.errors import CaseError, ReprodbError
from reprodb.worker import tensors

# How long a rank that has failed waits for the others, which may be waiting for it.
_GRACE_SECONDS = 5


class Failed(CaseError):
    """Some rank failed, and every rank knows: they are still in step."""


class Stranded(CaseError):
    """The ranks are out of step, and cannot be used together again."""


class Channel:
    def __init__(self, store: Any, rank: int, size: int, arrival: float) -> None:
        """Waits `arrival` seconds for the others to get here."""
        self.rank, self.size = rank, size
        self.broken = False
        limit = datetime.timedelta(seconds=arrival)
        self._gloo: Any = torch._C._distributed_c10d.ProcessGroupGloo(store, rank, size, limit)

    def gather(self, payload: bytes, seconds: float) -> list[bytes]:
        with tensors.unobserved():
            length = torch.tensor([len(payload)], device="cpu")
            lengths = [int(each) for each in self._gather(length, seconds)]
            padded = bytearray(payload.ljust(max(lengths), b"\0"))
            parts = self._gather(torch.frombuffer(padded, dtype=torch.uint8), seconds)
            return [part.numpy()[:count].tobytes() for part, count in zip(parts, lengths)]

    def _gather(self, tensor: torch.Tensor, seconds: float) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        options = torch._C._distributed_c10d.AllgatherOptions()
        options.timeout = datetime.timedelta(seconds=seconds)
        self._gloo.allgather([parts], [tensor], options).wait()
        return parts


_channel: Channel | None = None


@contextlib.contextmanager
def using(channel: Channel) -> Iterator[None]:
    global _channel
    _channel = channel
    try:
        yield
    finally:
        _channel = None


def joined() -> bool:
    return _channel is not None


def size() -> int:
    return _channel.size if _channel else 1


def rank() -> int:
    return _channel.rank if _channel else 0


def exchange(value: Any, seconds: float = 86400) -> list[Any]:
    """Every rank's `value`, in order. Raises Failed if one of them has failed instead."""
    return _exchange(value, None, seconds) if _channel else [value]


def _exchange(value: Any, failure: ReprodbError | None, seconds: float) -> list[Any]:
    assert _channel is not None
    raised_at = getattr(failure, "raised_at", ())
    note = failure and (f"On rank {_channel.rank}: {failure}", failure.details, raised_at)
    try:
        if _channel.broken:
            raise RuntimeError
        # Pickle stays between the ranks of one job, as it does in torch.distributed itself.
        answers = [pickle.loads(p) for p in _channel.gather(pickle.dumps((value, note)), seconds)]
    except RuntimeError:
        _channel.broken = True
        lost = "Another rank died or did not come. Its own output says why.", ""
        raise Stranded(*(note or lost)) from None
    for _, other in answers:
        if other:
            raise Failed(*other)
    return [answer for answer, _ in answers]


def anyone(flag: bool) -> bool:
    return any(exchange(flag))


@contextlib.contextmanager
def together(explain: Callable[[BaseException], ReprodbError]) -> Iterator[None]:
    """If the block fails on any rank, it fails on all, and none waits for ever."""
    if _channel is None:
        yield
        return
    try:
        yield
    except (Failed, Stranded):
        raise
    except (Exception, SystemExit) as error:
        known = error if isinstance(error, ReprodbError) else explain(error)
        _exchange(None, known, _GRACE_SECONDS)
    exchange(None)
