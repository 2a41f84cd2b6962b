"""How a model wants to be trained."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cvae_fast.nets.parts import Groups

# From images in 0..1, labels in their own units (NaN where unknown), standard normal noise `[B,noise_size]` and
# progress from 0 to 1, to the weighted terms as batch means. It must draw no random numbers, keep no batch
# statistics and never wait for the device: then a run can be resumed, shared out and captured.
Terms = Callable[[Tensor, Tensor, Tensor, Tensor], dict[str, Tensor]]
RowChooser = Callable[[NDArray[np.int64], NDArray[np.float32], np.random.Generator], NDArray[np.int64]]


@dataclass(frozen=True)
class Recipe:
    """A stretch of training with one objective, in which each of the `groups`' parameters takes part."""

    terms: Terms
    groups: Groups
    steps: int
    noise_size: int
    batch_size: int
    betas: tuple[float, float]
    ramps: tuple[float, float] | None = None  # the fractions of the steps over which the rates rise, and fall to zero
    # The error on some images. Training stops, and goes back to its best, once that on held-back ones suffers.
    error: Callable[[Tensor], Tensor] | None = None
    # A faster equivalent for one process on the CPU, where gradients need not be shared or captured.
    local_optimiser: Callable[[], torch.optim.Optimizer] | None = None
    choose_rows: RowChooser | None = None  # a batch's rows, given many random ones and the batch's noise
    later_terms: tuple[str, ...] = ()  # of the recipes that may follow this one
    later_steps: int = 0  # that are sure to follow
