"""What a decoder does, and one around a user's module."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from cvae_fast.data.pixels import ImageShape
from cvae_fast.errors import InputError
from cvae_fast.nets.parts import Groups, OwnModule, dilated

_FLAT = 0.02  # a picture with less contrast says nothing of a gain


class Decoder(nn.Module, ABC):
    """p(x | latents). Calling it decodes latents `[B,L]`, the concepts' first, into pictures `[B,C,H,W]` in 0..1."""

    def reconstruct(self, images: Tensor, decoded: Tensor) -> Tensor:
        """`decoded`, with what any further latents of the decoder's own hold of `images`."""
        return decoded

    def edit(self, images: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """The counterfactual pictures, from the given ones and their decodings before and after an intervention.
        It may overwrite `after`."""
        return with_own_detail(images, before, after)


class TrainableDecoder(Decoder):
    @abstractmethod
    def losses(self, latents: Tensor, images: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        """Batch means. `noise` is standard normal, like the concepts' latents; `progress` runs from 0 to 1."""

    @abstractmethod
    def parameter_groups(self) -> Groups: ...

    def calibrate(self, images: Tensor) -> None:
        """Adapts the first weights to a sample of the pictures."""

    def guard(self, redundancy: Tensor, exact: Tensor) -> None:
        """Learns, for each of the concepts' latents, how dear it should be to read, and whether it is an effect
        that its causes decide exactly, or such a cause."""

    def finish(self, residues: Iterable[Tensor]) -> None:
        """Whatever it fits after training, to what its decodings miss."""


class ModuleDecoder(TrainableDecoder):
    """Any module from `[B,L]` to the pixels' Bernoulli logits."""

    def __init__(self, module: nn.Module, image_shape: ImageShape, latents: int, rate: float) -> None:
        super().__init__()
        try:
            self.own = OwnModule(module, torch.zeros(2, latents))
        except RuntimeError as error:
            raise InputError(f"the decoder must take latents [B, {latents}]: {error}") from None
        self._shape, self._rate = image_shape, rate
        if self.own.example_output not in (image_shape, (torch.Size(image_shape).numel(),)):
            raise InputError(
                f"the decoder must return logits {['B', *image_shape]}, got {['B', *self.own.example_output]}"
            )

    def forward(self, latents: Tensor) -> Tensor:
        return self.own(latents).reshape(-1, *self._shape).sigmoid()

    def losses(self, latents: Tensor, images: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        total = binary_cross_entropy_with_logits(self.own(latents).reshape_as(images), images, reduction="sum")
        return {"reconstruction": total / len(images)}

    def parameter_groups(self) -> Groups:
        return [{"params": self.own.trainable(), "lr": self._rate}]


def retoned(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """`before` with the gain and offset in each channel that bring it nearest to `after`; and that gain."""
    centres = [x.mean((2, 3), keepdim=True) for x in (before, after)]
    centred = before - centres[0]
    change = (centred * (after - before)).mean((2, 3), keepdim=True)
    gain = 1 + change / (centred.square().mean((2, 3), keepdim=True) + _FLAT**2)
    return torch.addcmul(centres[1], gain, centred), gain


def with_own_detail(images: Tensor, before: Tensor, after: Tensor, redrawn: float = 0.1) -> Tensor:
    """`after`, plus what `before` missed of `images`, wherever the decoding has not changed.

    That residue is the picture's own noise, which a counterfactual keeps. Beside a change it is dropped,
    since it would be the ghost of an edge that has moved.
    """
    return after.addcmul_(images - before, _kept(_moved(before, after), redrawn)).clamp_(0, 1)


def with_retoned_detail(images: Tensor, before: Tensor, after: Tensor, redrawn: float) -> Tensor:
    """Likewise, and also where the decoding is only dimmed or tinted, so that a photograph keeps its texture."""
    toned, gain = retoned(before, after)
    plainly, beyond_tone = _moved(before, after), _moved(toned, after)
    residue = (images - before).mul_(torch.where(beyond_tone < plainly, gain, 1))
    return after.addcmul_(residue, _kept(plainly.minimum(beyond_tone), redrawn)).clamp_(0, 1)


def _moved(before: Tensor, after: Tensor) -> Tensor:
    return dilated((after - before).abs_().amax(1, keepdim=True))


def _kept(moved: Tensor, redrawn: float) -> Tensor:
    return moved.div_(redrawn).square_().clamp_(max=30).neg_().exp_()
