"""Linear algebra that the fits share."""

import torch
from torch import Tensor


def ridged_cholesky(gram: Tensor, ridge: Tensor) -> Tensor:
    """The factor of `gram` `[...,K,K]` plus a diagonal. It was summed in float32, so it is positive only to that
    precision."""
    ridged = gram.clone()
    diagonal = ridged.diagonal(0, -2, -1).mul_(1 + 4e-6).add_(ridge)
    while (result := torch.linalg.cholesky_ex(ridged)).info.any() and ridged.isfinite().all():
        diagonal.mul_(1 + 1e-4 * (result.info > 0)[..., None])
    return result.L
