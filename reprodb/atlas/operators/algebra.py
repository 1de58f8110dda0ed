"""Products of matrices, decompositions, distances and Fourier transforms."""

from __future__ import annotations

import torch

from .rows import Input, each, op, real

A, B, BIAS = real(37, 70), real(70, 45), real(45)
BATCH_A, BATCH_B = real(6, 21, 40), real(6, 40, 19)
TALL, SIDE = real(16, 9), real(12, 3)


def _dominant(square: torch.Tensor) -> torch.Tensor:
    return square + torch.arange(4.0, len(square) + 4).diag().to(square)


SQUARE = real(12, 12, scale=0.25).then(_dominant)
SYMMETRIC = SQUARE.then(lambda x: x + x.T)
LOWER = SQUARE.then(torch.tril)
COMPLEX = real(5, 60, 2).then(torch.view_as_complex)
PIVOTS = Input(lambda key, dtype: torch.arange(1, 13, dtype=torch.int32))

_FLOAT32_ONLY = [
    *each("_linalg_det _linalg_slogdet linalg_inv_ex linalg_lu linalg_lu_factor_ex", SQUARE),
    *each("linalg_cholesky_ex _linalg_eigh", SYMMETRIC),
    op("linalg_eig", SQUARE.fixed),
    op("linalg_ldl_factor_ex", SYMMETRIC.fixed),
    op("linalg_matrix_exp", real(8, 8, scale=0.25)),
    op("linalg_qr", TALL),
    op("geqrf", TALL.fixed),
    op("linalg_pinv", TALL, via=torch.linalg.pinv),
    op("linalg_householder_product", real(16, 9, scale=0.3), real(9, scale=0.3)),
    op("ormqr", real(12, 9, scale=0.3), real(9, scale=0.3), SIDE),
    op("_linalg_svd", TALL, via=torch.linalg.svdvals),
    op("_linalg_svd", TALL, on="vectors"),
    op("_linalg_solve_ex", SQUARE, SIDE, via=torch.linalg.solve),
    op("linalg_lstsq", TALL, real(16, 2), driver="gels"),
    op("linalg_lu_solve", SQUARE, PIVOTS, SIDE),
    op("lu_unpack", SQUARE, PIVOTS),
    op("linalg_solve_triangular", LOWER, SIDE, upper=False),
    op("cholesky_solve", SIDE, LOWER),
    op("cholesky_inverse", LOWER),
    op("_cdist_forward", real(9, 20), real(7, 20), 1.0, None),
    op("_euclidean_dist", real(30, 20), real(40, 20)),
    op("_pdist_forward", real(9, 20)),
    op("_fft_r2c", real(5, 100), via=torch.fft.rfft),
    op("_fft_r2c", real(2, 32, 32), via=torch.fft.rfft2, on="images"),
    op("_fft_c2r", COMPLEX, via=torch.fft.irfft),
    op("_fft_c2c", COMPLEX, via=torch.fft.fft),
]

ROWS = [
    op("mm", A, B),
    op("mm", A, B.strided, on="transposed"),
    op("mm", real(96, 520), real(520, 130), on="large"),
    op("mm", real(5, 12), real(12, 7), on="tiny"),
    op("addmm", BIAS, A, B),
    op("addmm", BIAS, A, B.strided, on="linear"),
    op("addmm", real(130), real(96, 520), real(520, 130).strided, on="large"),
    op("addmm", real(7), real(5, 12), real(12, 7).strided, on="tiny"),
    op("addmm", BIAS, real(1, 70), B.strided, on="one_row"),
    op("_addmm_activation", BIAS.fixed, A.fixed, B.fixed, use_gelu=True),
    op("bmm", BATCH_A, BATCH_B),
    op("bmm", real(3, 4, 6), real(3, 6, 5), on="tiny"),
    op("bmm", BATCH_A.strided, BATCH_B, on="strided"),
    op("bmm", BATCH_A, BATCH_B).with_strided_gradient,
    op("addmm", BIAS, A, B).with_strided_gradient,
    op("baddbmm", real(6, 21, 19), BATCH_A, BATCH_B, alpha=0.3),
    op("addbmm", real(21, 19), BATCH_A, BATCH_B),
    op("mv", A, real(70)),
    op("addmv", real(37), A, real(70)),
    op("addr", A, real(37), real(70)),
    *each("dot vdot", real(3001), real(3001)),
    op("linalg_cross", real(40, 3), real(40, 3)),
    op("_trilinear", real(6, 9), real(6, 7), real(5, 9, 7), via=torch.nn.functional.bilinear),
    *(row._replace(dtypes=(torch.float32,)) for row in _FLOAT32_ONLY),
]
