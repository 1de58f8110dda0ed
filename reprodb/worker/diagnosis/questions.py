"""The questions that the parent can ask about a case that has run."""

from __future__ import annotations

from typing import Any, Callable

from reprodb.worker.diagnosis import batching, excerpt, leaks, operators, repeating, source_lines
from reprodb.worker.loaded_case import LoadedCase
from reprodb.worker.loading import Loader

_QUESTIONS: dict[str, Callable[..., Any]] = {
    "layout": batching.layout,
    "leak": leaks.locate,
    "repeats": repeating.repeats,
    "witness_spread": repeating.witness_spread,
    "rounding_spread": repeating.rounding_spread,
    "jittered_losses": repeating.jittered_losses,
    "operators": operators.log,
    "unstable_operator": operators.unstable,
    "excerpt": excerpt.take,
    "evaluate": excerpt.evaluate,
}


def answer(question: str, loaded: LoadedCase, loader: Loader, arguments: dict[str, Any]) -> Any:
    if question == "places":
        return source_lines.find(loaded, loader, **arguments)
    return _QUESTIONS[question](loaded, **arguments)
