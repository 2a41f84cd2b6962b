"""Concepts of every kind as tensors that networks can read, all concepts at once."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from cvae_fast.causal.units import Units
from cvae_fast.causal.variables import Discrete, Variable


class Coding(nn.Module):
    """A concept's *state* is its standardised value or, if it is discrete, its level's position: `[B,n]`.

    Its *code* is that value or its level's vector, padded with zeros to one width: `[B,n,width]`. A level's logit
    is the product of its vector with what a network gives in place of a code.
    """

    discrete: Tensor  # [n]
    places: Tensor  # [k]: the discrete concepts
    vectors: Tensor  # [k,levels,width]
    numbers: Tensor  # [k,levels], padded with infinity

    def __init__(self, variables: Sequence[Variable]) -> None:
        super().__init__()
        self.units, self.variables = Units(variables), list(variables)
        own = {i: variable for i, variable in enumerate(variables) if isinstance(variable, Discrete)}
        codes = {i: variable.codes() for i, variable in own.items()}
        self.widths = [codes[i].shape[1] if i in own else 1 for i in range(len(variables))]
        self.width, levels = max(self.widths), max(map(len, codes.values()), default=1)
        vectors = torch.zeros(len(own), levels, self.width)
        numbers = torch.full((len(own), levels), torch.inf, dtype=torch.float64)
        for k, (i, code) in enumerate(codes.items()):
            vectors[k, : len(code), : code.shape[1]], numbers[k, : len(code)] = code, torch.tensor(own[i].numbers)
        discrete, places = (
            torch.tensor([i in own for i in range(len(variables))]),
            torch.tensor([*own], dtype=torch.int64),
        )
        for name, tensor in (("discrete", discrete), ("places", places), ("vectors", vectors), ("numbers", numbers)):
            self.register_buffer(name, tensor, persistent=False)

    def states_of(self, labels: Tensor) -> Tensor:
        """NaN stays NaN."""
        states = self.units.standardise(labels)
        if not len(self.places):
            return states
        own = labels[:, self.places]
        nearest = (own[..., None] - self.numbers).abs().argmin(2).float()
        return states.index_copy(1, self.places, nearest.where(~own.isnan(), torch.nan))

    def labels_of(self, states: Tensor) -> Tensor:
        levels = self.numbers.T.gather(0, self.levels_in(states))
        return self.units.restore(states).index_copy(1, self.places, levels)

    def levels_in(self, states: Tensor) -> Tensor:
        """`[B,k]`; the first where it is unknown."""
        return states[:, self.places].nan_to_num().long()

    def codes_of(self, states: Tensor) -> Tensor:
        codes = pad(states.nan_to_num()[..., None], (0, self.width - 1))
        if not len(self.places):
            return codes
        own = torch.arange(len(self.places), device=states.device)
        return codes.index_copy(1, self.places, self.vectors[own, self.levels_in(states)])

    def logits_of(self, outputs: Tensor) -> Tensor:
        """`[B,k,levels]` from `[B,n,width]`."""
        with torch.autocast(outputs.device.type, enabled=False):
            logits = torch.einsum("bkw,klw->bkl", outputs[:, self.places].float(), self.vectors)
        return logits.masked_fill(self.numbers.isinf(), -1e4)

    def likeliest(self, outputs: Tensor) -> Tensor:
        """The states that outputs, or codes, stand for."""
        if not len(self.places):
            return outputs[..., 0].clone()
        return outputs[..., 0].index_copy(1, self.places, self.logits_of(outputs).argmax(2).to(outputs.dtype))
