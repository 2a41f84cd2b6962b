"""One optimiser step, for any model, on any device."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from cvae_fast.capture import Captured
from cvae_fast.data.pixels import as_floats
from cvae_fast.models.recipe import Recipe
from cvae_fast.profiling import span
from cvae_fast.train.batches import Batches
from cvae_fast.train.optimisers import Optimisers
from cvae_fast.train.precision import NarrowWeights

_WARM_UP = (3, 12)  # steps before capture, alone and under DistributedDataParallel, which sets itself up for eleven


class Step:
    """Call it with images, labels, noise and progress on the device. It returns the terms named by `names`."""

    def __init__(
        self, recipe: Recipe, optimisers: Optimisers, mixed_precision: bool, distributed: bool = False
    ) -> None:
        self.names: list[str] = []
        self._optimisers, objective = optimisers, _Objective(recipe)
        self._objective = nn.parallel.DistributedDataParallel(objective) if distributed else objective
        self._trained, device = [*objective.trained], objective.trained[0].device
        self._autocast = partial(torch.autocast, device.type, torch.bfloat16, mixed_precision, cache_enabled=False)

    def __call__(self, images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> Tensor:
        with span("forward"), self._autocast():
            terms = self._objective(as_floats(images), labels, noise, progress)
            self.names, values = list(terms), torch.stack([term.float() for term in terms.values()])
        with span("backward"):
            for parameter in self._trained:  # a capture that failed may have left some
                parameter.grad = None
            values.sum().backward()
        with span("optimiser"):
            self._optimisers.step(progress)
        return values.detach()


class _Objective(nn.Module):
    """Shows DistributedDataParallel only the recipe's parameters: it stalls on one that takes no part."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.trained = nn.ParameterList(x for group in recipe.groups for x in group["params"])
        self._terms = recipe.terms

    def forward(self, images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        weights = [x for x in self.trained if x.dtype == torch.float32]
        with NarrowWeights(weights) if torch.is_autocast_enabled(images.device.type) else nullcontext():
            return self._terms(images, labels, noise, progress)


def prepare_step(
    recipe: Recipe, optimisers: Optimisers, batches: Batches, distributed: bool = False, branching: bool = False
) -> tuple[Step, Callable[..., Tensor]]:
    """The step, and the fastest way to call it on what `batches.draw` gives."""
    if batches.device.type != "cuda":
        step = Step(recipe, optimisers, False, distributed)
        return step, lambda *drawn: step(*batches.gathered(*drawn))
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # DistributedDataParallel adds up gradients on the stream that it was made on
        step = Step(recipe, optimisers, torch.cuda.is_bf16_supported(including_emulation=False), distributed)
    # DistributedDataParallel orders its own streams after only the one that it knows.
    return step, Captured(
        lambda *drawn: step(*batches.gathered(*drawn)), _WARM_UP[distributed], stream, branching and not distributed
    )
