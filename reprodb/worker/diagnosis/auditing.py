"""Each operator of a run, made again in float64 on the very inputs that it got.

Errors then do not add up from layer to layer. A kernel that is launched past the dispatcher, as
Triton's are, is no operator, so the forward of each innermost module is audited too.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import Counter
from typing import Any, Callable, Iterator
from unittest.mock import patch

import torch
from torch.optim import optimizer as optimizers

from reprodb.schema import dtypes
from reprodb.schema.calls import Accuracy, Audit
from reprodb.verdict import bounds, thresholds
from reprodb.worker import switches, tensors
from reprodb.worker.diagnosis import excerpt
from reprodb.worker.diagnosis.accuracy import worst_error
from reprodb.worker.diagnosis.operators import Watcher, computes, is_random
from reprodb.worker.diagnosis.reruns import ModuleRerun, OperatorRerun, Rerun, items, written
from reprodb.worker.loaded_case import LoadedCase
from reprodb.worker.ranks import group
from reprodb.worker.tracing import in_backward
from reprodb.worker.witness import lowered, promotion
from reprodb.worker.witness.call import Call, is_real

# Calls of one kind are audited until there were this many, or they held this many elements.
_ENOUGH_CALLS, _ENOUGH_ELEMENTS = 8, 2**18
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)
# These have no one answer in float64: it follows the dtype or the storage, or signs are free.
_OWN_ANSWER = ("as_strided_scatter", "as_strided_copy", "_linalg_svd", "_linalg_eigh", "linalg_eig")


class _Unaudited(Exception):
    """With the reason."""


def _is_narrow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in promotion.WIDER and not value.is_meta


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _rounds(value: Any) -> bool:
    return _is_narrow(value) and _is_dense(value) and value.numel() > 0


def _kind(value: Any) -> Any:
    """What can choose a kernel. A float cannot, and an optimizer's change with every step."""
    if isinstance(value, (tuple, list)):
        return tuple(map(_kind, value))
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, *((value.shape, value.stride()) if _rounds(value) else ())
    return value if isinstance(value, _PLAIN) and not isinstance(value, float) else type(value)


def _mover(precision: str, trial: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """By as much as rounding can. Every second trial goes the other way, to cross any step."""
    generator = torch.Generator().manual_seed(trial // 2)
    share = (-1) ** trial * dtypes.epsilon(precision) / 2

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        if not (is_real(tensor) or tensor.is_complex()):
            return tensor
        signs = torch.randint(2, tensor.shape, generator=generator, device="cpu") * 2 - 1
        return tensors.with_strides(tensor + tensor * signs.to(tensor) * share, tensor)

    return moved


def _errors(results: list[Any], exact: list[Any], wanted: list[int]) -> list[float]:
    return [worst_error(results[at], exact[at]) for at in wanted]


def _measure(rerun: Rerun, results: list[Any], precision: str) -> tuple[float, float]:
    """The error of the result that fares worst, and the most that is allowed it."""
    for device in rerun.places:
        with contextlib.suppress(Exception):
            exact = rerun.wide(device)
            break
    else:
        raise _Unaudited("it does not run in float64")
    # Statistics and gradients that were not asked for depend on the kernel.
    pairs = enumerate(zip(results, exact) if len(results) == len(exact) else ())
    wanted = [at for at, (t, wide) in pairs if _rounds(t) and t.shape == getattr(wide, "shape", 0)]
    if not wanted:
        raise _Unaudited("it returns other tensors in float64")
    errors, moves = _errors(results, exact, wanted), [0.0] * len(wanted)

    def worst() -> tuple[float, float]:
        allowed = (bounds.operator_allowance(precision, move) for move in moves)
        return max(zip(errors, allowed), key=lambda pair: pair[0] / pair[1])

    for trial in range(thresholds.CONDITIONING_RUNS):
        if operator.le(*worst()):
            return worst()
        with contextlib.suppress(Exception):  # it may insist on probabilities, say
            moved = rerun.wide(device, _mover(precision, trial))
            for at in wanted:  # an input may have left the operator's domain
                moved[at] = moved[at].where(moved[at].isfinite(), exact[at])
            moves = list(map(max, moves, _errors(moved, exact, wanted)))
    if operator.gt(*worst()):
        again = _errors(rerun.native(), [_widened(t, device) for t in results], wanted)
        if max(again) > worst()[1]:
            raise _Unaudited("it gives another result at each call")
    return worst()


def _widened(value: Any, device: torch.device | None) -> Any:
    return promotion.widened(value, device) if _rounds(value) else value


def _draws() -> list[bytes]:
    generators = (torch.default_generator, *torch.cuda.default_generators)
    with tensors.unobserved():
        return [generator.get_state().numpy().tobytes() for generator in generators]


class _Auditor(Watcher):
    def __init__(self, keeps_call: bool) -> None:
        super().__init__()
        self.found: dict[tuple[str, str], Accuracy] = {}  # the worst of each name and dtype
        self.unaudited: dict[str, str] = {}
        self.calls = self.audited = 0
        self.worst_call: dict[str, Any] | None = None
        self._keeps_call = keeps_call
        self._spent: Counter[Any] = Counter()
        self._stepping = 0
        self._rounding: set[str] = set()  # the precisions of the present module's operators
        self._faults = 0

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        def stepping(by: int, *arguments: Any) -> None:
            self._stepping += by

        call = torch.nn.Module.__call__

        def module_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._module(module, functools.partial(call, module), args, kwargs)

        before = optimizers.register_optimizer_step_pre_hook(functools.partial(stepping, 1))
        after = optimizers.register_optimizer_step_post_hook(functools.partial(stepping, -1))
        with before, after, patch.object(torch.nn.Module, "__call__", module_call):
            yield

    def _due(self, kind: Any) -> bool:
        self.calls += 1
        return self._spent[kind] < _ENOUGH_ELEMENTS

    def handle(self, call: Call) -> Any:
        arguments = [*call.args, *call.kwargs.values()]
        given = [value for value in items(arguments) if isinstance(value, torch.Tensor)]
        own = call.func.namespace == "aten"
        if not (computes(call) and any(map(_is_narrow, given))):
            return call.run()
        self._rounding.update(_precisions(call, given))
        kind = call.func, _kind(arguments)
        if not self._due(kind):
            return call.run()
        problem = ""
        if is_random(call):
            problem = "it draws random numbers"
        elif call.name in _OWN_ANSWER:
            problem = "float64 may rightly give another answer"
        elif not own and (group.joined() or "c10d" in call.func.namespace):
            problem = "it may talk to other ranks"
        elif written(call) and not all(map(_is_dense, given)):
            problem = "it writes with a sparse or nested tensor"
        if problem:
            self.unaudited[str(call.func)] = problem
            return call.run()
        rerun, draws = OperatorRerun(call), None if own else _draws()
        returned = call.run()
        results = rerun.results(returned)
        precisions = _precisions(call, [*given, *results])
        self._rounding.update(precisions)
        self._audit(str(call.func), kind, rerun, results, precisions, draws)
        return returned

    def _module(self, module: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Torch's own modules only call operators."""
        home = getattr(module.forward, "__module__", None) or "torch"
        given = items([*args, *kwargs.values()])
        plain = all(isinstance(value, (torch.Tensor, *_PLAIN)) for value in given)
        skipped = module._modules or home.partition(".")[0] == "torch" or group.joined()
        if skipped or not plain or in_backward() or torch._C._are_functorch_transforms_active():
            return run(*args, **kwargs)
        with tensors.unobserved():
            code = getattr(module.forward, "__code__", None)
            kind = type(module), code, _kind([*given, *module._parameters.values()])
            rerun = ModuleRerun(module, args, kwargs) if self._due(kind) else None
        if rerun is None:
            return run(*args, **kwargs)
        draws, faults, outer = _draws(), self._faults, self._rounding
        inner = self._rounding = {"float64"}
        with rerun.watching():
            returned = run(*args, **kwargs)
        self._rounding = outer | inner
        if faults == self._faults:  # or one of its operators has been named already
            with tensors.unobserved():
                results = [tensor.detach() for tensor in rerun.results(returned)]
                precisions = inner | _precisions(None, results)
                self._audit(
                    f"{type(module).__name__}.forward", kind, rerun, results, precisions, draws
                )
        return returned

    def _audit(
        self,
        name: str,
        kind: Any,
        rerun: Rerun,
        results: list[Any],
        precisions: set[str],
        draws: Any,
    ) -> None:
        size = sum(t.numel() for t in (*rerun.given, *results) if _rounds(t))
        self._spent[kind] += max(size, _ENOUGH_ELEMENTS // _ENOUGH_CALLS)
        try:
            if not any(map(_rounds, results)):
                if any(_is_narrow(t) and not _is_dense(t) for t in results):
                    raise _Unaudited("its result is sparse or nested")
                return
            if draws and draws != _draws():
                raise _Unaudited("it draws random numbers")
            precision = dtypes.coarsest(*precisions)
            error, allowed = _measure(rerun, results, precision)
        except _Unaudited as reason:
            self.unaudited[name] = str(reason)
            return
        self.audited += 1
        self._faults += error > allowed
        call, phase = self.tracer.running()
        place = self.tracer.calls[call] if call >= 0 else None
        found: Accuracy = {
            "name": name,
            "module": place.name if place else None,
            "type": (place and place.kind) or None,
            "phase": "optimizer" if self._stepping and not place and phase == "forward" else phase,
            "dtype": precision,
            "shapes": [list(tensor.shape) for tensor in rerun.given[:4] if not tensor.is_nested],
            "epsilons": min(error / dtypes.epsilon(precision), 1e300),
            "allowed": min(allowed / dtypes.epsilon(precision), 1e299),
            "passed": error <= allowed,
        }
        if self._keeps_call and all(_badness(found) > _badness(f) for f in self.found.values()):
            self.worst_call = (
                excerpt.one_operator(rerun.call) if isinstance(rerun, OperatorRerun) else None
            )
        self.found[name, precision] = max(
            self.found.get((name, precision), found), found, key=_badness
        )


def _badness(found: Accuracy) -> float:
    """Against its allowance, or a sum that is truly zero would always come first."""
    return found["epsilons"] / found["allowed"]


def _precisions(call: Call | None, involved: list[Any]) -> set[str]:
    """The dtypes whose rounding a call may show. TF32 keeps as many bits as float16."""
    names = (tensors.dtype_name(tensor) for tensor in involved if torch.is_tensor(tensor))
    found = {dtypes.real(name) for name in names if dtypes.is_float(name)}
    if call and lowered.tf32_in(call):
        found.add("float16")
    product = call and (call.name.endswith("mm") or "attention" in call.name)
    if product and switches.value("matmul_precision") == "medium":
        found.add("bfloat16")
    return found


def audit(loaded: LoadedCase, keep_call: bool = False) -> Audit:
    """With `keep_call`, the answer has the least accurate call, for a script."""
    auditor = _Auditor(keep_call)
    with auditor.hooked():
        auditor.watch(loaded)
    found = [each for ranks in group.exchange(list(auditor.found.values())) for each in ranks]
    return {
        "calls": auditor.calls,
        "audited": auditor.audited,
        "operators": sorted(found, key=_badness, reverse=True),
        "not_audited": auditor.unaudited,
        "worst_call": auditor.worst_call,
    }
