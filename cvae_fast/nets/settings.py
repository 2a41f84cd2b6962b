"""The networks' tuned numbers. A run saves them, and is built from them again."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Widths:
    encoder: int = 32  # channels on its second grid; the other layers are in proportion
    fine: int = 48  # channels on the grid of cells
    coarse: int = 96  # on the grid of half that size
    dense: int = 256
    patch_multiply_adds: int = 900_000  # for one picture; sets the width of the patches' networks
    patch_extras: int = 16  # mixtures of the extra latents that the patches read
    denoiser: tuple[int, int, int] = (48, 80, 112)


NARROW = Widths(32, 24, 48, 128, denoiser=(24, 40, 56))


@dataclass(frozen=True)
class Rates:
    """Peak learning rates."""

    orthogonal: float = 0.01  # of the hidden matrices, under Muon
    encoder: float = 1e-3
    decoder: float = 2e-3
    embeddings: float = 6e-3
    patches: float = 0.64  # over their width
    gates: float = 0.05
    own_module: float = 1.5e-3
    encoder_decay: float = 0.1
    decoder_decay: float = 0.02


@dataclass(frozen=True)
class PixelLoss:
    """The squared error weighs `weight` over a power of the number of pixels, since neighbours say much the same."""

    weight: float = 8000.0
    power: float = 0.75
    absolute: float = 0.25  # the absolute error, relative to that, keeps flat colours flat
    cross_entropy: float = 0.06  # of this only the gradient, so that a pixel which is confidently wrong still learns


@dataclass(frozen=True)
class Gates:
    """What a nat read through a gate costs, for each unit of the patch's variance. Times are fractions of training."""

    rate_penalty: float = 0.01
    late_rate_penalty: float = 0.0001
    unshared_penalty: float = 4.0  # more for a concept that the other patches of the same object do not read
    warm_up: float = 0.1
    closing: float = 0.5


@dataclass(frozen=True)
class Alone:
    """While the patches' networks train without the trunk and the extra latents."""

    sharpening: float = 3.0  # of their first layer's first weights
    whitened_rate: float = 0.022  # of their later layers
    gates_rate: float = 0.08
    # They fit so closely that the absolute error would hide the few poor pictures, and the usual penalty would close
    # gates that a thin line needs.
    absolute: float = 0.1
    rate_penalty: float = 0.005


@dataclass(frozen=True)
class Networks:
    widths: Widths = Widths()
    rates: Rates = Rates()
    pixels: PixelLoss = PixelLoss()
    gates: Gates = Gates()
    alone: Alone = Alone()
    redrawn: float = 0.1  # a pixel whose decoding moves by this much, of 0..1, shows something else now
