"""Sums, extremes, scans, sorting, softmax and losses."""

from __future__ import annotations

import torch
from torch.nn import functional as F

from .rows import EDGES, between, each, given, index, mask, op, real, whole

X, LONG, TIED = real(19, 301), real(40_000), whole(-3, 3, 19, 301)
FAR, NEAR_ONE = real(19, 301, shift=300), between(0.8, 1.2, 19, 41)
LOGITS, LABELS, SHARE = real(24, 101, scale=3), index(101, 24), between(0.02, 0.98, 24, 101)
HIDDEN_ROW = LOGITS.then(lambda x: x.index_fill(0, torch.tensor([1]), float("-inf")))
_SOFTMAX = "_softmax _log_softmax"

ROWS = [
    *each("amax amin logsumexp mean nansum std sum var std_mean var_mean", X, [1]),
    *each("mean sum var", X, [0], on="columns"),
    *each("max mean min sum var linalg_vector_norm", LONG, on="whole"),
    *each("mean sum", real(4, 24, 9, 9), [2, 3], on="images"),
    *each("mean sum", real(4, 24, 9, 9).channels_last, [2, 3], on="channels_last"),
    *each("logsumexp mean std sum var var_mean", FAR, [1], on="offset"),
    *each("amax amin", TIED, [1], on="ties"),
    *each("argmax argmin cummax cummin cumsum logcumsumexp max median min nanmedian sort", X, 1),
    *each("argmax cummax max median min mode sort", TIED, 1, on="ties"),
    *each("argmax cumsum logcumsumexp max sort", EDGES, 0, on="edges"),
    *each("cumprod prod", NEAR_ONE, 1),
    *each("cumprod prod", whole(0, 2, 19, 7), 1, on="edges"),
    *each("kthvalue topk", X, 5),
    *each("kthvalue topk", TIED, 5, on="ties"),
    *each("all any count_nonzero", TIED.fixed, 1),
    op("aminmax", X.fixed, dim=1),
    op("dist", X, X, 3),
    op("linalg_vector_norm", X, 2, [1]),
    op("linalg_vector_norm", X, 1, [0], on="columns"),
    op("linalg_vector_norm", X, 3.5, [1], on="power"),
    op("linalg_vector_norm", whole(0, 0, 3, 9), 2, [1], on="edges"),
    op("renorm", X, 2, 0, 5.0),
    op("trace", real(40, 40), bf16=False),
    op("histc", X.fixed, 16, -2, 2, bf16=False),
    op("histogram", X.fixed, 16, bf16=False),
    op("bincount", index(9, 300), real(300).fixed, bf16=False),
    op("bucketize", X.fixed, given([-1.0, 0.0, 0.5]).fixed),
    op("searchsorted", given([-2.0, 0.0, 0.0, 1.0]).fixed, TIED.fixed),
    op("isin", TIED.fixed, given([1.0, 2.0]).fixed, bf16=False),
    op("_unique2", TIED.fixed, True, True, True),
    op("unique_consecutive", TIED.fixed, True, True),
    op("unique_dim", whole(0, 1, 40, 3).fixed, 0),
    op("nonzero", mask(19, 31), bf16=False),
    *each(_SOFTMAX, LOGITS, 1, False),
    *each(_SOFTMAX, real(50, 7, scale=3), 1, False, on="short"),
    *each(_SOFTMAX, real(3, 5000, scale=3), 1, False, on="long"),
    *each(_SOFTMAX, LOGITS, 0, False, on="columns"),
    *each(_SOFTMAX, FAR, 1, False, on="offset"),
    *each(_SOFTMAX, HIDDEN_ROW, 1, False, on="empty_rows"),
    *(row.with_strided_gradient for row in each(_SOFTMAX, real(5, 13, 32), 2, False)),
    op("logsumexp", HIDDEN_ROW, [1], on="empty_rows"),
    # Losses.
    *each("huber_loss mse_loss smooth_l1_loss", LOGITS, LOGITS),
    *each("huber_loss smooth_l1_loss", TIED, TIED, on="bounds"),
    op("binary_cross_entropy", SHARE, SHARE.fixed),
    op("binary_cross_entropy", whole(0, 1, 99), whole(0, 1, 99).fixed, on="bounds"),
    op("binary_cross_entropy_with_logits", LOGITS, SHARE.fixed),
    op("soft_margin_loss", LOGITS, whole(-1, 1, 24, 101).fixed),
    op("multi_margin_loss", LOGITS, LABELS, bf16=False),
    op(
        "multilabel_margin_loss_forward",
        *(real(6, 9), index(9, 6, 9)),
        via=F.multilabel_margin_loss,
        bf16=False,
    ),
    op("nll_loss_forward", LOGITS, LABELS, via=F.nll_loss),
    op("nll_loss_forward", real(900, 5), index(5, 900), via=F.nll_loss, ignore_index=2, on="long"),
    op("nll_loss2d_forward", real(2, 5, 9, 9), index(5, 2, 9, 9), via=F.nll_loss),
    op(
        "_ctc_loss",
        *(between(-4, -0.5, 20, 2, 6), index(5, 2, 7).then(lambda x: x + 1), [20, 17], [7, 5]),
        via=F.ctc_loss,  # the operator also returns memory that it never wrote
        bf16=False,
    ),
]
