"""The shapes of what passes between parent and worker, beyond records and plain values."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

# What can be measured after a case's first run. Any step brings the "values" and sketches along.
Step = Literal["values", "witness", "jitter", "repeat"]


class Discovered(TypedDict):
    name: str
    target: str
    identity: str  # the same for two targets exactly when they name one function


class Permissions(TypedDict):
    """What the user lets a script do."""

    trusts_script: bool  # to run where the kernel cannot confine every writer
    hosts: list[str]  # to send to


class Arrangement(TypedDict, total=False):
    """How a probe splits, pads or compiles a case: the arguments of `arranging.arrange`."""

    size: int
    outputs: dict[str, list[int]]
    reduction: str
    pad_to: dict[str, list[int]]
    compiled: bool


class Usage(TypedDict):
    """In which order a run came to a model's parts."""

    calls: list[list[str]]  # the name and class of each module, at each call
    parameters: list[str]  # those that got a gradient, the last to get it first


class BatchLayout(TypedDict):
    size: int
    inputs: list[str]  # those that hold samples
    outputs: dict[str, list[int]]  # the batch dimension of each, and its number of dimensions
    smallest: int  # the fewest samples that the model runs on; 0 if it needs them all
    problem: str  # what it raised on fewer
    loss: bool
    pad: bool
    random: bool


class Departure(TypedDict):
    """A place where the gradient is not the derivative, or cannot be shown to be."""

    kind: str  # a key of the tables in diagnose/probes/gradients.py
    module: str
    type: str | None
    function: str
    difference: float | None  # as a fraction of the larger slope
    ratio: float | None  # of the gradient to the derivative, if that is one number


class GradientCheck(TypedDict):
    problem: str  # why there is no answer
    functions: int  # that were checked
    difference: float  # for the run as a whole
    departures: list[Departure]
    no_gradient: dict[str, str]  # parameters, each "dropped", "cut off" or "unused"


class CompiledFault(TypedDict):
    operators: list[str]  # that have to be compiled together for it to show
    phase: str
    file: str | None  # of the first
    line: int | None


class Accuracy(TypedDict):
    """Of one call of an operator, against the same call in float64."""

    name: str
    module: str | None
    type: str | None
    phase: str
    dtype: str  # the narrowest that it uses
    shapes: list[list[int]]  # of its first arguments
    epsilons: float  # the worst element's error
    allowed: float
    passed: bool


class Audit(TypedDict):
    calls: int
    audited: int
    operators: list[Accuracy]  # the worst call of each, the least accurate first
    not_audited: dict[str, str]  # with the reason
    worst_call: dict[str, Any] | None


class Lost(TypedDict):
    kind: str  # weight, buffer, average, attribute, optimizer, scheduler, scaler, generator or data
    name: str


class Resumption(TypedDict):
    """A resumed run against an unbroken one."""

    stop: int  # the steps before it
    steps: int  # and those compared after it
    first_step: int | None  # whose results have other bits
    lost: list[Lost]
    rate_moved: bool  # whether the learning rate was not the same in all those steps
    difference: float  # of the weight that is furthest off at the end, as a share of its norm
