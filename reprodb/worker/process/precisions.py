"""Torch's float32 precision switches, read and written as it holds them.

From torch 2.9 they form a tree, beside the two older flags. A getter gives the parent's value
where a switch has none of its own, and raises where the old and new styles disagree. So to write
back what the getters said would change what the user's later writes do.
"""

from __future__ import annotations

import contextlib
from typing import Iterator, NamedTuple, Tuple

import torch

_Key = Tuple[str, str]  # the back end and the operator

_ROOT, _CUDA = ("generic", "all"), ("cuda", "all")
_PARENTS = [_ROOT, _CUDA, ("mkldnn", "all")]
_CUDNN = [("cuda", "conv"), ("cuda", "rnn")]
_MATMUL = [("cuda", "matmul"), ("mkldnn", "matmul")]
_LEAVES = [*_CUDNN, *_MATMUL, ("mkldnn", "conv"), ("mkldnn", "rnn")]
# How cuDNN's two start in later releases: TF32, unless a parent has a value. No write gives it.
_UNTOUCHED = "untouched"


class Precisions(NamedTuple):
    matmul: str
    cudnn_tf32: bool
    tree: dict[_Key, str]  # each switch's own value; empty before torch 2.9


def _get(key: _Key) -> str:
    return str(torch._C._get_fp32_precision_getter(*key))


def _set(key: _Key, value: str) -> None:
    torch._C._set_fp32_precision_setter(*key, value)


@contextlib.contextmanager
def _holding(keys: list[_Key], value: str) -> Iterator[dict[_Key, str]]:
    """Give these a value for a moment, and yield what they had. Their parents must have none."""
    had = {}
    try:
        for key in keys:
            had[key] = _get(key)
            _set(key, value)
        yield had
    finally:
        for key in had:
            _set(key, had[key])


def read() -> Precisions:
    if not hasattr(torch._C, "_get_fp32_precision_getter"):
        return Precisions(
            torch.get_float32_matmul_precision(), torch._C._get_cudnn_allow_tf32(), {}
        )
    with _holding(_PARENTS, "none") as parents:
        tree = {**parents, **{key: _get(key) for key in _LEAVES}}
        with _holding([_ROOT], "ieee"):
            for key in _CUDNN:
                if tree[key] == "tf32" and _get(key) == "ieee":
                    tree[key] = _UNTOUCHED
        with _holding(_MATMUL, "ieee"):
            matmul = torch.get_float32_matmul_precision()
        with _holding([key for key in _CUDNN if tree[key] != _UNTOUCHED], "tf32"):
            try:
                cudnn_tf32 = torch._C._get_cudnn_allow_tf32()
            except RuntimeError:  # the old flag disagrees with the two that are now on
                cudnn_tf32 = False
    return Precisions(matmul, cudnn_tf32, tree)


def write(wanted: Precisions) -> None:
    """Exact, but for a switch that was untouched and no longer is. `read` then shows that."""
    now = read()
    # The old flags come first, since they write to the tree too.
    if now.matmul != wanted.matmul:
        torch.set_float32_matmul_precision(wanted.matmul)
    if now.cudnn_tf32 != wanted.cudnn_tf32:
        torch._C._set_cudnn_allow_tf32(wanted.cudnn_tf32)
    for key, value in read().tree.items():
        if value == wanted.tree[key]:
            continue
        if wanted.tree[key] != _UNTOUCHED:
            _set(key, wanted.tree[key])
        else:
            inherits = any(wanted.tree[parent] != "none" for parent in (_ROOT, _CUDA))
            _set(key, "none" if inherits else "tf32")  # the same until a parent is written


def alike_for_now(one: Precisions, other: Precisions) -> bool:
    """Whether the two behave alike for as long as no one `has_set_a_parent`."""
    first, second = (
        each._replace(tree={k: "tf32" if v == _UNTOUCHED else v for k, v in each.tree.items()})
        for each in (one, other)
    )
    return first == second


def has_set_a_parent() -> bool:
    tree = read().tree
    return any(tree.get(parent, "none") != "none" for parent in (_ROOT, _CUDA))
