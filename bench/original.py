"""`python -m bench.original`: one training step of the authors' network, each way in a process of its own."""

import json
import resource
import statistics
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import Tensor, nn
from typer import Option

from bench.timing import in_turn
from cvae_fast import original
from cvae_fast.models.original.training import PRECISIONS
from cvae_fast.models.original.wide import WideLinear
from cvae_fast.ops import backends, wide
from cvae_fast.original import pendulum

WAYS = ("plain PyTorch", "import alone", "import and original.Adam", "Trainer, float32", "Trainer, bf16")
_BATCH = 64
_ADAM_ARRAYS = 3  # the weights and their two moments


class Plain(pendulum.CausalVAE):
    """The same network in plain PyTorch, less the 88 M weights that the authors allocate and never use."""

    def encode(self, x: Tensor) -> Tensor:
        hidden = nn.Linear.forward(self.enc.net[0], x.flatten(1))  # type: ignore[arg-type]
        return self.enc.net[1:](hidden)[:, :16].view(-1, 4, 4)

    def decode(self, z: Tensor) -> Tensor:
        heads = [nn.Linear.forward(net[-1], net[:-1](x)) for net, x in zip(self.dec.nets, z.unbind(1), strict=True)]
        return (heads[0] + heads[1] + heads[2] + heads[3]) / 4


def step_for(way: str, device: str) -> Callable[[Tensor, Tensor], object]:
    if way.startswith("Trainer"):
        return original.Trainer(pendulum.CausalVAE().to(device), precision=way.split()[-1]).step
    if way == WAYS[0]:
        backends.uses_reference = lambda *_: True
    model = (Plain() if way == WAYS[0] else pendulum.CausalVAE()).to(device)
    optimiser = original.Adam(model) if "Adam" in way else torch.optim.Adam(model.parameters())

    def step(x: Tensor, label: Tensor) -> None:
        optimiser.zero_grad()
        (model.negative_elbo_bound(x, label)[0] + model.acyclicity_penalty()).backward()
        optimiser.step()

    return step


def step_floor(precision: torch.dtype) -> float:
    """A step's wide products at the best rate that this machine reaches on operands in its cache, and Adam's memory
    traffic at the rate of a change in place. That can overlap only with the products that form the gradients."""
    precision = precision if wide.CPU_HAS_BFLOAT16 else torch.float32
    left, right, large = torch.randn(1536, 1024), torch.randn(1024, _BATCH), torch.zeros(1 << 27)
    narrow, out = (left.to(precision), right.to(precision)), torch.zeros(1536, _BATCH)
    products = lambda: narrow[0] @ narrow[1], lambda: wide.add_forward(left, right, out, precision)
    multiplying = min(min(timeit.repeat(call, number=10, repeat=20)) for call in products) / 10 / left.numel()
    updating = _ADAM_ARRAYS * min(timeit.repeat(lambda: large.add_(1), number=1, repeat=10)) / large.numel()
    with torch.device("meta"):
        encoder, *heads = (
            layer.weight.numel() for layer in pendulum.CausalVAE().modules() if isinstance(layer, WideLinear)
        )
    return multiplying * (encoder + 2 * sum(heads)) + max(multiplying, updating) * (encoder + sum(heads))


def _measured(way: str, steps: int, device: str) -> tuple[float, float]:
    """A step's seconds, and the peak gigabytes."""
    with torch.device(device):
        step, x, label = step_for(way, device), torch.rand(_BATCH, 4, 96, 96), torch.rand(_BATCH, 4)
    if device == "cuda":
        for _ in range(6):  # until it is captured
            step(x, label)
        return in_turn({way: lambda: step(x, label)}, device, burst=0.1)[
            way
        ].median, torch.cuda.max_memory_allocated() / 1e9
    times = timeit.repeat(lambda: step(x, label), number=1, repeat=1 + steps)
    return statistics.median(times[1:]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def measured(way: str, steps: int, device: str = "cpu") -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measured, way, steps, device).result()


def main(
    steps: int = 3,
    device: Annotated[str, Option(help="cpu or cuda.")] = "cpu",
    out: Annotated[Path | None, Option(help="A JSON file.")] = None,
) -> None:
    results = {way: measured(way, steps, device) for way in WAYS}
    if out:
        out.write_text(json.dumps(results))
    print("| | s a step | speed-up | peak GB | floor, s |\n|---|--:|--:|--:|--:|")
    for name, (seconds, peak) in results.items():
        floor = f"{step_floor(PRECISIONS[name.split()[-1]]):.3g}" if "Trainer" in name and device == "cpu" else ""
        print(f"| {name} | {seconds:.3g} | {results[WAYS[0]][0] / seconds:.1f}× | {peak:.1f} | {floor} |")


if __name__ == "__main__":
    typer.run(main)
