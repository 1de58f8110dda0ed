"""Gathering, scattering, padding and rearranging. Their gradients add values up."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.nn import functional as F

from .rows import Input, each, given, index, mask, op, real, whole

X, TABLE, NEW = real(19, 33), real(12, 33), real(200, 33)
ROWS_AT, CELLS_AT, ONCE = index(12, 200), index(12, 200, 33), given([7, 2, 9])
LINE, IMAGE, VOLUME = real(2, 3, 17), real(2, 8, 10, 12), real(1, 2, 5, 6, 7)
LIKE = Input(lambda key, dtype: torch.zeros(1, dtype=dtype)).fixed


def _like(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(like: torch.Tensor, *args: Any) -> torch.Tensor:
        return factory(*args, dtype=like.dtype, device=like.device)

    return make


ROWS = [
    op("embedding", TABLE, ROWS_AT),
    op("embedding", TABLE, ROWS_AT, 3, True, on="scaled"),
    op("embedding_renorm", TABLE.fixed, ONCE, 1.0, 2.0, via=torch.embedding_renorm_),
    *(
        op("_embedding_bag", index(12, 8, 25), TABLE, via=F.embedding_bag, mode=mode, on=mode)
        for mode in ("sum", "mean", "max")
    ),
    op("index", TABLE, [ROWS_AT]),
    op("index_select", TABLE, 0, ROWS_AT),
    op("gather", TABLE, 0, CELLS_AT),
    op("take", TABLE, CELLS_AT),
    op("index_put", TABLE, [ONCE], real(3, 33)),
    op("index_put", TABLE, [ROWS_AT], NEW, True, on="accumulate"),
    op("index_add", TABLE, 0, ROWS_AT, NEW),
    op("index_add", X, 1, index(33, 90), real(19, 90), on="columns"),
    op("index_copy", TABLE, 0, ONCE, real(3, 33)),
    op("index_fill", TABLE, 0, ONCE, 0.3),
    op("index_reduce", TABLE, 0, ROWS_AT, NEW, "mean"),
    op("put", TABLE, CELLS_AT, NEW, True),
    op("scatter", TABLE, 0, index(12, 1, 33), real(1, 33)),
    op("scatter", TABLE, 0, CELLS_AT, NEW, on="repeats"),
    op("scatter_add", TABLE, 0, CELLS_AT, NEW),
    *(
        op("scatter_reduce", TABLE, 0, CELLS_AT, NEW, how, on=how)
        for how in ("sum", "mean", "amax")
    ),
    op("scatter_reduce", whole(0, 3, 12, 33), 0, CELLS_AT, whole(0, 3, 200, 33), "amax", on="ties"),
    op(
        "segment_reduce",
        NEW,
        "mean",
        given([50, 0, 150]),
        via=lambda x, how, lengths: torch.ops.aten.segment_reduce(
            x, how, lengths=lengths, initial=0
        ),
    ),
    op("masked_fill", X, mask(19, 33), -0.3),
    op("masked_select", X, mask(19, 33)),
    op("masked_scatter", X, mask(19, 33), X),
    op("repeat_interleave", TABLE, index(4, 12), 0, via=torch.repeat_interleave),
    *each("cat stack", [X, X.strided, X], 1),
    op("block_diag", [X, TABLE]),
    op("repeat", X, [5, 3]),
    op("flip", X, [1]),
    op("roll", X, [4], [1]),
    op("rot90", X),
    *each("tril triu", X, 1),
    op("diag_embed", TABLE),
    op("diagonal_scatter", X, real(19)),
    op("select_scatter", X, real(33), 0, 4),
    op("slice_scatter", X, real(4, 33), 0, 2, 6),
    op("constant_pad_nd", IMAGE, [1, 2, 3, -1], 0.3),
    *each("reflection_pad1d replication_pad1d", LINE, [3, 4]),
    *each("reflection_pad2d replication_pad2d", IMAGE, [3, 4, 2, 1]),
    *each("reflection_pad3d replication_pad3d", VOLUME, [2, 1, 2, 1, 1, 2]),
    *each("pixel_shuffle pixel_unshuffle", IMAGE, 2),
    op("channel_shuffle", IMAGE.fixed, 2),
    op("im2col", IMAGE, [3, 3], [1, 1], [1, 1], [1, 1]),
    op("col2im", real(2, 18, 30), [5, 6], [3, 3], [1, 1], [1, 1], [1, 1]),
    # Views are not noted, but their gradients are.
    op("unfold_backward", X, 1, 5, 2, via=torch.Tensor.unfold),
    op("slice_backward", X, via=lambda x: x[2:9, ::2]),
    op("select_backward", X, via=lambda x: x[:, 3]),
    op("diagonal_backward", X, via=torch.diagonal),
    op("arange", LIKE, -3, 40, 0.1, via=_like(torch.arange)),
    op("linspace", LIKE, -3, 40, 333, via=_like(torch.linspace)),
    op("logspace", LIKE, -3, 2, 333, via=_like(torch.logspace)),
    op("eye", LIKE, 9, via=_like(torch.eye)),
    op("hann_window", LIKE, 400, via=_like(torch.hann_window)),
    op("hamming_window", LIKE, 400, via=_like(torch.hamming_window)),
]
