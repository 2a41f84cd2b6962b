"""Arithmetic that the fits share."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def standardised[Array: (Tensor, NDArray[np.float64])](values: Array) -> Array:
    """With mean 0 and standard deviation 1 along the first axis. NaN stays, and a constant becomes exactly 0."""
    x = values if isinstance(values, Tensor) else torch.from_numpy(values.copy())
    x = x - x.nan_to_num(-torch.inf).amax(0)
    x = x - x.nanmean(0)
    x = x / x.square().nanmean(0).sqrt().clamp(min=torch.finfo(x.dtype).tiny)
    return x if isinstance(values, Tensor) else x.numpy()


def ridged_cholesky(gram: Tensor, ridge: Tensor) -> Tensor:
    """The factor of `gram` `[...,K,K]` plus a diagonal. It was summed in float32, so it is positive only to that
    precision."""
    ridged = gram.clone()
    diagonal = ridged.diagonal(0, -2, -1).mul_(1 + 4e-6).add_(ridge)
    while (result := torch.linalg.cholesky_ex(ridged)).info.any() and ridged.isfinite().all():
        diagonal.mul_(1 + 1e-4 * (result.info > 0)[..., None])
    return result.L
