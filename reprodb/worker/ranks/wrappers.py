"""DDP and FSDP2, which keep buffers of their own beside a model's parameters."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from reprodb.errors import CaseError


def is_fsdp(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def namer(root: nn.Module) -> Callable[[str], str]:
    """Takes DDP's `module.` out of names, so that wrapping a model renames nothing."""
    paths = [n for n, module in root.named_modules() if isinstance(module, DistributedDataParallel)]
    prefixes = [f"{path}." if path else "" for path in reversed(paths)]

    def name(path: str) -> str:
        for prefix in prefixes:
            if f"{path}.".startswith(f"{prefix}module."):
                path = prefix + path[len(prefix) + len("module.") :]
        return path

    return name


def reshard(modules: Iterable[Any]) -> None:
    """After a forward pass alone, FSDP leaves whole parameters in place of its shards."""
    for module in filter(is_fsdp, modules):
        module.reshard()


def require_unused(modules: Iterable[Any], borrowed: bool) -> None:
    """FSDP looks at its shards once, as it first runs."""
    for module in filter(is_fsdp, modules):
        if borrowed or module._get_fsdp_state()._is_root is not None:
            raise CaseError("FSDP's shards are fixed: call fully_shard inside the case function.")


def rebuild_reducer(ddp: Any) -> None:
    """DDP's buckets have the dtype and device that its parameters had when it wrapped them."""
    hooks = list(getattr(ddp, "_comm_hooks", ()))
    if ddp._get_ddp_logging_data().get("comm_hook") and not hooks:
        raise CaseError("This DDP communication hook cannot be carried over to another dtype.")
    parameters, sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
    if ddp.static_graph:
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()
    ddp._comm_hooks = []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
