"""The concepts' latents, between the encoder's outputs and the decoder's inputs."""

import torch
from torch import Tensor, nn

from cvae_fast.causal.coding import Coding
from cvae_fast.causal.variables import Binary

_DEGREE_LIMIT, _LOGIT_SCALE = 3.0, 12.0  # a degree is a quarter of a small logit, and levels off


class ConceptLatents(nn.Module):
    """z `[B,n,width]` holds each concept's code, except that a binary one has its *degree*: the encoder's logit,
    squashed. How broad a smile is then need not hide in the extra latents, where no intervention would reach it.

    The networks see z flat, without its padding, and with `d` copies of each continuous or binary latent.
    """

    binary: Tensor  # [n]
    slots: Tensor  # each flat latent's place in z
    copies: Tensor
    typical: Tensor  # [n,2]: the degree to which each level of a binary concept is set

    def __init__(self, coding: Coding, d: int) -> None:
        super().__init__()
        self._codings, width = [coding], coding.width  # in a list, since the SCM owns it
        owned = [
            [i * width] * d if own == 1 else range(i * width, i * width + own) for i, own in enumerate(coding.widths)
        ]
        slots = torch.tensor([slot for own in owned for slot in own])
        # Training skips what it does not need, since on a GPU each small operator costs as much as a convolution.
        self._has_binary = any(isinstance(x, Binary) for x in coding.variables)
        self._is_flat = width == d == 1
        self.register_buffer(
            "binary", torch.tensor([isinstance(x, Binary) for x in coding.variables]), persistent=False
        )
        self.register_buffer("slots", slots, persistent=False)
        self.register_buffer("copies", slots.bincount()[slots].float(), persistent=False)
        self.register_buffer("typical", torch.tensor([-1.0, 1.0]).repeat(len(coding.widths), 1))

    @property
    def coding(self) -> Coding:
        return self._codings[0]

    def flat(self, z: Tensor) -> Tensor:
        return z.flatten(1) if self._is_flat else z.flatten(1).index_select(1, self.slots)

    def for_each_latent(self, values: Tensor) -> Tensor:
        """From one value for each concept."""
        return values[..., self.slots // self.coding.width]

    def padded(self, flat: Tensor) -> Tensor:
        if self._is_flat:
            return flat[..., None]
        zeros = flat.new_zeros(len(flat), len(self.binary) * self.coding.width)
        return zeros.index_add(1, self.slots, flat / self.copies).unflatten(1, (-1, self.coding.width))

    def of(self, outputs: Tensor, states: Tensor | None = None) -> Tensor:
        """z from the encoder's padded `outputs`, and from `states` where those are known and not binary."""
        read = self.coding.likeliest(outputs)
        codes = self.coding.codes_of(read if states is None else read.where(states.isnan(), states))
        return torch.where(self.binary[:, None], self._degrees(outputs), codes) if self._has_binary else codes

    def on_levels(self, z: Tensor, states: Tensor | None, share: float, scale: float) -> Tensor:
        """z with each degree within ±1: a `share` for its level, as in `states` if known, and the rest squashed."""
        signs = z[..., 0].sign() if states is None else (2 * states - 1).where(~states.isnan(), z[..., 0].sign())
        return torch.where(self.binary[:, None], (z / scale).tanh().lerp(signs[..., None], share), z)

    def expected(self, outputs: Tensor) -> Tensor:
        """Like `of`, but with each class weighed by its probability."""
        coding = self.coding
        classes = torch.einsum("bkl,klw->bkw", coding.logits_of(outputs).softmax(2), coding.vectors)
        return torch.where(self.binary[:, None], self._degrees(outputs), outputs.index_copy(1, coding.places, classes))

    def set_to(self, z: Tensor, states: Tensor, changed: Tensor, sure: float) -> Tensor:
        """z with `states` where `changed`. A binary concept that is already at least `sure` of its level stays."""
        codes = self.coding.codes_of(states)
        if self._has_binary:
            degrees = torch.where(states > 0, self.typical[:, 1], self.typical[:, 0])
            changed = changed & ~(self.binary & (z[..., 0] * degrees.sign() >= sure))
            codes[..., 0] = torch.where(self.binary, degrees, codes[..., 0])
        return torch.where(changed[..., None], codes, z)

    def values_of(self, z: Tensor) -> Tensor:
        """In the labels' units; a binary concept lies between its levels by its probability."""
        units = self.coding.units
        chances = (_LOGIT_SCALE * (z[..., 0].double() / _DEGREE_LIMIT).clamp(-1, 1).atanh()).sigmoid()
        return torch.where(
            self.binary, units.low.lerp(units.high, chances), self.coding.labels_of(self.coding.likeliest(z))
        )

    def label_loss(self, outputs: Tensor, states: Tensor, smoothing: float) -> Tensor:
        """`[B,n]`: the absolute error or the cross-entropy, and zero where the label is unknown."""
        coding, errors = self.coding, (outputs[..., 0] - states.nan_to_num()).abs()
        if len(coding.places):
            chances, real = coding.logits_of(outputs).log_softmax(2), coding.numbers.isfinite()
            own = chances.gather(2, coding.levels_in(states)[..., None])[..., 0]
            spread = (chances * real).sum(2) / real.sum(1)
            errors = errors.index_copy(1, coding.places, -own.lerp(spread, smoothing * (real.sum(1) / 10).clamp(max=2)))
        return errors * ~states.isnan()

    def calibrate(self, z: Tensor, states: Tensor, quantiles: tuple[float, float], least: tuple[float, float]) -> None:
        for level, sign in enumerate((-1, 1)):
            degrees = (sign * z[..., 0]).where(states == level, torch.nan)
            usual, high = degrees.nanquantile(z.new_tensor(quantiles), 0).nan_to_num()
            self.typical[:, level] = sign * usual.maximum(high.clamp(*least))

    def _degrees(self, outputs: Tensor) -> Tensor:
        return _DEGREE_LIMIT * (outputs * (2 / _LOGIT_SCALE)).tanh()
