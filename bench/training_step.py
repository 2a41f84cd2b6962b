"""`python -m bench.training_step`: the default model's training step, beside the same model in eager torch."""

import copy
import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch.utils._python_dispatch import TorchDispatchMode
from typer import Option

from bench.timing import Call, in_turn
from cvae_fast.causal.graph import Graph
from cvae_fast.cli.process import tune_process
from cvae_fast.data.loading import load_data
from cvae_fast.data.scenes import SCENES
from cvae_fast.models.causal_vae import CausalVAE
from cvae_fast.models.interface import Options
from cvae_fast.models.recipe import Recipe
from cvae_fast.train.batches import Batches
from cvae_fast.train.devices import choose_device
from cvae_fast.train.optimisers import Optimisers
from cvae_fast.train.step import Step, prepare_step

_FREE = {"_unsafe_view", "squeeze_", "promote_types", "_local_scalar_dense"}


def workload(device: torch.device) -> tuple[CausalVAE, Batches]:
    """An untrained model for a seventh of Pendulum."""
    scene = SCENES["pendulum"]
    values, graph = scene.values()[::7], Graph()
    graph.add_nodes_from(scene.concepts)
    graph.add_edges_from(scene.edges)
    data = load_data(scene.render(values), values, scene.concepts, kinds=dict.fromkeys(scene.concepts, "continuous"))
    model = CausalVAE.for_data(data, lambda _: graph, Options()).to(device)
    return model, Batches(data.train, torch.arange(len(data.train)), model.recipe(0), 0, device)


def ours(model: CausalVAE, batches: Batches) -> Call:
    recipe = model.recipe(0)
    _, step = prepare_step(recipe, Optimisers(recipe, model.device, distributed=False), batches, branching=True)
    return lambda: step(*batches.draw(0, 0.7))


def eager(model: CausalVAE, batches: Batches) -> Call:
    """In float32, and with no graph."""
    recipe = model.recipe(0)
    step = Step(recipe, Optimisers(recipe, model.device, distributed=False), mixed_precision=False)
    return lambda: step(*batches(0, 0.7))


def operators_in(call: Call) -> Counter[str]:
    """Those that do any work; a view or an empty tensor does none."""
    counts = Counter[str]()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = operator.overloadpacket.__name__
            if operator.namespace == "aten" and not (operator.is_view or "empty" in name or name in _FREE):
                counts[name] += 1
            return operator(*args, **(kwargs or {}))

    with Counting():
        call()
    return counts


def as_on_a_gpu(model: CausalVAE, recipe: Recipe, batches: Batches) -> Call:
    """The step that is captured there, on any device."""
    optimisers, inputs = Optimisers(recipe, model.device, distributed=False, together=True), batches(0, 0.7)
    (step := Step(recipe, optimisers, mixed_precision=True))(*inputs)
    return lambda: step(*inputs)


def main(
    device: str = "auto", rounds: int = 9, out: Annotated[Path | None, Option(help="A JSON file.")] = None
) -> None:
    target = choose_device(device)
    tune_process()
    model, batches = workload(target)
    calls = {"eager": eager(copy.deepcopy(model), batches), "ours": ours(model, batches)}
    for call in [*calls.values()] * 5:
        call()
    times = {name: time.median for name, time in in_turn(calls, target.type, rounds, burst=0.1).items()}
    print(
        f"{1e3 * times['ours']:.2f} ms a step, against {1e3 * times['eager']:.2f} ms: "
        f"{times['eager'] / times['ours']:.2f}×"
    )
    whole = model.recipe(0)
    first = next(model.rounds(whole, batches.split, None))
    for name, recipe in (("with the extra latents", whole), ("in the first round", first)):
        counts = operators_in(as_on_a_gpu(model, recipe, batches))
        commonest = ", ".join(f"{count} {operator}" for operator, count in counts.most_common(12))
        print(f"{counts.total()} operators on a GPU, {name}: {commonest}")
    if out:
        out.write_text(json.dumps(times))


if __name__ == "__main__":
    typer.run(main)
