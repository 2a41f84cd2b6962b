"""One optimiser step, for any model, on any device."""

import ctypes
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from cvae_fast.capture import Captured
from cvae_fast.data.pixels import as_floats
from cvae_fast.models.recipe import Stage
from cvae_fast.profiling import span
from cvae_fast.train.batches import Batches
from cvae_fast.train.optimisers import Optimisers
from cvae_fast.train.precision import NarrowWeights

_WARM_UP = (3, 12)  # steps before capture, alone and under DistributedDataParallel, which sets itself up for eleven


class Step:
    """Call it with images, labels, noise and progress on the device. It returns the terms named by `names`."""

    def __init__(self, stage: Stage, optimisers: Optimisers, mixed_precision: bool, distributed: bool = False) -> None:
        self.names: list[str] = []
        self._optimisers, objective = optimisers, _Objective(stage)
        self._objective = nn.parallel.DistributedDataParallel(objective) if distributed else objective
        device = objective.trained[0].device
        self._autocast = partial(torch.autocast, device.type, torch.bfloat16, mixed_precision, cache_enabled=False)

    def __call__(self, images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> Tensor:
        with span("forward"), self._autocast():
            terms = self._objective(as_floats(images), labels, noise, progress)
            self.names, values = list(terms), torch.stack([term.float() for term in terms.values()])
        with span("backward"):
            self._optimisers.zero_grad()
            values.sum().backward()
        with span("optimiser"):
            self._optimisers.step(progress)
        return values.detach()


class _Objective(nn.Module):
    """Shows DistributedDataParallel only the stage's parameters: it stalls on one that takes no part."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.trained, self._stage = nn.ParameterList(x for group in stage.groups for x in group["params"]), stage

    def forward(self, images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        weights = [x for x in self.trained if x.dtype == torch.float32]
        with NarrowWeights(weights) if torch.is_autocast_enabled(images.device.type) else nullcontext():
            return self._stage.terms(images, labels, noise, progress)


def prepare_step(
    stage: Stage, optimisers: Optimisers, batches: Batches, distributed: bool = False
) -> tuple[Step, Callable[..., Tensor]]:
    """The step, and the fastest way to call it on what `batches.draw` gives."""
    if batches.device.type != "cuda":
        step = Step(stage, optimisers, False, distributed)
        return step, lambda *drawn: step(*batches.gathered(*drawn))
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # DistributedDataParallel adds up gradients on the stream that it was made on
        step = Step(stage, optimisers, torch.cuda.is_bf16_supported(including_emulation=False), distributed)
    return step, Captured(lambda *drawn: step(*batches.gathered(*drawn)), _WARM_UP[distributed], stream)


def keep_freed_memory() -> None:
    """glibc otherwise hands each step's activations back to the system, and faulting them in again takes
    a third of the next step."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)
