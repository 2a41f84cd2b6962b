"""One optimiser step, for any model, on any device."""

import ctypes
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from cvae_fast.data.pixels import as_floats
from cvae_fast.models.recipe import Stage
from cvae_fast.profiling import span
from cvae_fast.train.optimisers import Optimisers

_EAGER_STEPS = 3  # before capture, for the libraries and the optimiser to set themselves up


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
        return self._stage.terms(images, labels, noise, progress)


class Captured:
    """Runs a function eagerly a few times, then records it as a CUDA graph and replays that."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function, self._calls = function, 0
        self._graph, self._stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self, *inputs: Tensor) -> Tensor:
        self._calls += 1
        if self._calls <= _EAGER_STEPS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                result = self._function(*inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return result
        if self._calls == _EAGER_STEPS + 1:
            self._inputs = [x.clone() for x in inputs]
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._result = self._function(*self._inputs)
        for recorded, x in zip(self._inputs, inputs, strict=True):
            recorded.copy_(x)
        self._graph.replay()
        return self._result


def prepare_step(
    stage: Stage, optimisers: Optimisers, device: torch.device, distributed: bool = False
) -> tuple[Step, Callable[..., Tensor]]:
    """The step, and the fastest way to call it on the device."""
    on_gpu = device.type == "cuda"
    step = Step(stage, optimisers, on_gpu and torch.cuda.is_bf16_supported(including_emulation=False), distributed)
    return step, Captured(step) if on_gpu and not distributed else step


def keep_freed_memory() -> None:
    """glibc otherwise hands each step's activations back to the system, and faulting them in again takes
    a third of the next step."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)
