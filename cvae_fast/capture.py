"""Turns a training step into a CUDA graph, where that can be done."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from cvae_fast.branching import LANES, Branching
from cvae_fast.profiling import span


class Captured:
    """Runs `function` as it is `warm_up` times, for the libraries and the optimiser to set themselves up. Then it
    records it, and replays that. One that cannot be recorded goes on as it is, with a warning. With
    `branching`, its independent operators run side by side."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        warm_up: int = 3,
        stream: torch.cuda.Stream | None = None,
        branching: bool = False,
    ) -> None:
        self._function, self._calls_left, self._stream = function, warm_up, stream or torch.cuda.Stream()
        lanes = [torch.cuda.Stream() for _ in range(LANES * branching)]
        self._recorded = partial(_branched, function, lanes) if branching else function
        self.graph: torch.cuda.CUDAGraph | None = None
        self.obstacle: str | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        """The result is overwritten by the next call."""
        if not (self._calls_left or self.graph or self.obstacle):
            self._record(inputs)
        if self.graph is None:
            self._calls_left = max(0, self._calls_left - 1)
            return self._on_stream(self._function if self._calls_left or self.obstacle else self._watched, inputs)
        torch._foreach_copy_(self._inputs, inputs)
        with span("replay"):
            self.graph.replay()
        return self._result

    def _on_stream(self, function: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Tensor:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def _watched(self, *inputs: Tensor) -> Tensor:
        """Finds the usual obstacle beforehand, since torch does not recover cleanly from every failed recording."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self._recorded(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if waits := [x for x in caught if "called a synchronizing" in str(x.message)]:
            self._give_up(f"it waits for the GPU, in {waits[0].filename} at line {waits[0].lineno}")
        return result

    def _record(self, inputs: tuple[Tensor, ...]) -> None:
        self._inputs, graph = [x.clone() for x in inputs], torch.cuda.CUDAGraph()
        try:
            # The outer context puts the caller's stream back, which a failed recording does not. Other threads, such
            # as NCCL's watchdog or a loader's, may go on using CUDA.
            with torch.cuda.stream(self._stream), torch.cuda.graph(graph, None, self._stream, "thread_local"):
                self._result = self._recorded(*self._inputs)
        except RuntimeError as error:  # nothing that was recorded has run
            self._give_up(str(error.__context__ or error).splitlines()[0])
        else:
            self.graph = graph

    def _give_up(self, obstacle: str) -> None:
        self.obstacle = obstacle
        warnings.warn(f"going on more slowly, without a CUDA graph: {obstacle}", stacklevel=2)


def _branched(function: Callable[..., Tensor], lanes: list[torch.cuda.Stream], *inputs: Tensor) -> Tensor:
    with Branching(lanes):
        return function(*inputs)
