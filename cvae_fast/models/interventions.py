"""What a user asks to set, and what of a picture survives it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad

from cvae_fast.errors import InputError, position_of

Settings = Mapping[str, ArrayLike | Tensor]

# A pixel whose drawing moves by this much, of 0..1, shows something else now.
_REDRAWN = 0.1
_FLAT = 0.02  # a picture with less contrast says nothing of a gain


class Pictures(NamedTuple):
    images: Tensor  # [B,C,H,W] in 0..1
    values: Tensor  # [B,n] in the labels' units


def settings_table(do: Settings, concepts: Sequence[str], count: int) -> Tensor:
    """`[count,n]` with the values to set, and NaN elsewhere."""
    table = torch.full((count, len(concepts)), torch.nan)
    for name, value in do.items():
        column = position_of(name, concepts)
        try:
            values = torch.as_tensor(value, dtype=torch.float32).flatten()
        except (TypeError, ValueError):
            raise InputError(f"the value for {name!r} must be a number or one for each image, got {value!r}") from None
        if len(values) not in (1, count):
            raise InputError(f"{name!r} needs one value or {count}, one for each image; got {len(values)}")
        if not values.isfinite().all():
            raise InputError(f"the value for {name!r} is not a finite number")
        table[:, column] = values
    return table


def retoned(images: Tensor, before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """`images` and their drawing `before`, with the gain and offset in each channel that bring it nearest to `after`.

    A photograph that is only dimmed or tinted then keeps its texture.
    """
    centres = [x.mean((2, 3), keepdim=True) for x in (before, after)]
    centred = before - centres[0]
    change = (centred * (after - before)).mean((2, 3), keepdim=True)
    gain = 1 + change / (centred.square().mean((2, 3), keepdim=True) + _FLAT**2)
    offset = centres[1] - gain * centres[0]
    return torch.addcmul(offset, gain, images), torch.addcmul(offset, gain, before)


def with_own_detail(images: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """`after`, plus what the decoder's drawing `before` missed of `images`, wherever the drawing has not changed.

    That residue is the picture's own noise, which a counterfactual keeps. Beside a change it is dropped,
    since it would be the ghost of an edge that has moved.
    """
    change = pad((after - before).abs_().amax(1, keepdim=True), (1, 1, 1, 1))
    for axis in (2, 3):  # the largest among each pixel's neighbours; max_pool2d is many times slower
        size = change.shape[axis] - 2
        change = (
            change.narrow(axis, 0, size).maximum(change.narrow(axis, 1, size)).maximum(change.narrow(axis, 2, size))
        )
    kept = change.div_(_REDRAWN).square_().clamp_(max=30).neg_().exp_()
    return after.addcmul_(images - before, kept).clamp_(0, 1)
