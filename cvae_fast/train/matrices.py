"""Two update rules for weight matrices. Both even out the singular values of the momentum, since a layer's inputs
are so closely correlated that plain steps would move it along only a few directions."""

import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

MOMENTUM = 0.9
ITERATIONS, POLYNOMIAL = 4, (3.4445, -4.775, 2.0315)
WHITENING_RATE, WHITENING_TURNS = 0.2, 4


class _Momentum:
    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.state = {x: {"momentum": torch.zeros_like(x)} for x in weights}

    def _nesterov(self) -> list[Tensor]:
        """Uses up the gradients."""
        grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in self.state]
        averages = [own["momentum"] for own in self.state.values()]
        torch._foreach_lerp_(averages, grads, 1 - MOMENTUM)
        torch._foreach_lerp_(grads, averages, MOMENTUM)
        for x in self.state:
            x.grad = None
        return grads


class Muon(_Momentum):
    """Makes each step nearly orthogonal by Newton–Schulz iterations (Jordan et al., 2024).

    torch's own takes no convolutions, and iterates in bfloat16, which many processors have to emulate.
    """

    def __init__(self, decays: Mapping[Tensor, float], together: bool) -> None:
        """For the weights in `decays`. Padding all `together` costs arithmetic, and saves a GPU most launches."""

        def size(x: Tensor) -> int:
            return 0 if together else math.ceil(min(len(x), x[0].numel()) / 32)

        super().__init__(weights := sorted(decays, key=size))
        self._counts = [len([*own]) for _, own in itertools.groupby(weights, size)]
        self._decaying = {decay: [x for x in weights if decays[x] == decay] for decay in decays.values()}

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        # With channels last, this order of a kernel's axes needs no copy.
        matrices = (x.movedim(1, -1).flatten(1) for x in self._nesterov())
        directions = [x for count in self._counts for x in _orthogonalised([*itertools.islice(matrices, count)])]
        for decay, own in self._decaying.items():
            torch._foreach_mul_(own, 1 - rate * decay)
        for weight, direction in zip(self.state, directions, strict=True):
            shaped = direction.view(weight.movedim(1, -1).shape).movedim(-1, 1)
            weight.addcmul_(shaped, rate, value=-(max(1, direction.shape[0] / direction.shape[1]) ** 0.5))


def _orthogonalised(matrices: list[Tensor]) -> list[Tensor]:
    """As one batch, since padding with zeros changes nothing. The iterations run on the small Gram matrices."""
    tall = [x.shape[0] > x.shape[1] for x in matrices]
    lying = [x.T if turn else x for x, turn in zip(matrices, tall, strict=True)]
    x = lying[0].new_zeros(len(lying), *map(max, zip(*(own.shape for own in lying), strict=True)))
    places = [(k, slice(own.shape[0]), slice(own.shape[1])) for k, own in enumerate(lying)]
    for place, own in zip(places, lying, strict=True):
        x[place] = own
    (a, b, c), x = POLYNOMIAL, x.div_(x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    gram, factors = x @ x.mT, list[Tensor]()
    for _ in range(ITERATIONS):
        gram = factors[-1] @ gram @ factors[-1] if factors else gram
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(0, 1, 2).add_(a)
    for factor in factors[:-1]:
        factors[-1] = factors[-1] @ factor
    x = factors[-1] @ x
    return [x[place].T if turn else x[place] for place, turn in zip(places, tall, strict=True)]


class Whitening(_Momentum):
    """For stacks of many small matrices `[P,inputs,outputs]`, where Muon would cost more than the rest of a step.

    Each matrix keeps a preconditioner for its inputs, which shrinks along the directions in which its steps are large,
    as in preconditioned SGD (Li, 2018). The matrices take turns at that.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__(weights)
        for x, state in self.state.items():
            state["preconditioner"] = torch.eye(x.shape[1], device=x.device).repeat(len(x), 1, 1)
            state["turn"] = torch.arange(math.ceil(len(x) / WHITENING_TURNS), device=x.device)

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        for (weight, state), update in zip(self.state.items(), self._nesterov(), strict=True):
            preconditioners, turn = state["preconditioner"], state["turn"]
            direction = preconditioners @ update
            sizes = _sizes(direction)
            weight.addcmul_(direction, rate / sizes, value=-(weight.shape[1] ** 0.5))
            own = direction.index_select(0, turn).div_(sizes.index_select(0, turn))
            shrinking = own @ own.mT
            shrinking.mul_(-WHITENING_RATE / _sizes(shrinking)).diagonal(0, 1, 2).add_(1)
            renewed = shrinking @ preconditioners.index_select(0, turn) @ shrinking
            preconditioners.index_copy_(0, turn, renewed.div_(_sizes(renewed)))
            turn.add_(len(turn)).remainder_(len(weight))


def _sizes(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).add_(1e-20)
