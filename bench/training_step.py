"""`python -m bench.training_step`: the default model's training step, beside the same model in eager torch."""

import copy
import json
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Option

from bench.timing import Call, in_turn
from cvae_fast.causal.graph import Graph
from cvae_fast.data.dataset import Data, Split
from cvae_fast.data.images import as_floats
from cvae_fast.data.scenes import SCENES
from cvae_fast.models.causal_vae import CausalVAE
from cvae_fast.models.interface import Options
from cvae_fast.train.batches import Batches
from cvae_fast.train.devices import choose_device
from cvae_fast.train.step import keep_freed_memory, prepare_step


def workload(device: torch.device) -> tuple[CausalVAE, Batches]:
    """An untrained model for a seventh of Pendulum."""
    scene = SCENES["pendulum"]
    values, graph = scene.values()[::7], Graph()
    graph.add_nodes_from(scene.concepts)
    graph.add_edges_from(scene.edges)
    split = Split(scene.render(values), torch.from_numpy(values).float())
    model = CausalVAE.for_data(Data(list(scene.concepts), split, split), lambda _: graph, Options()).to(device)
    return model, Batches(split, 64, model.noise_size, 0, device)


def ours(model: CausalVAE, batches: Batches) -> Call:
    _, step = prepare_step(model, model.recipe(0))
    return lambda: step(*batches(0, 0.7))


def eager(model: CausalVAE, batches: Batches) -> Call:
    """The reference operators, float32, torch's default AdamW and no graph."""
    model.mechanisms.causal.backend = model.mechanisms.mask.backend = "reference"
    optimiser = torch.optim.AdamW(model.recipe(0).groups, weight_decay=0)

    def step() -> None:
        images, *others = batches(0, 0.7)
        optimiser.zero_grad()
        torch.stack([*model(as_floats(images), *others).values()]).sum().backward()
        optimiser.step()

    return step


def main(
    device: str = "auto", rounds: int = 9, out: Annotated[Path | None, Option(help="A JSON file.")] = None
) -> None:
    target = choose_device(device)
    keep_freed_memory()
    model, batches = workload(target)
    calls = {"eager": eager(copy.deepcopy(model), batches), "ours": ours(model, batches)}
    for call in [*calls.values()] * 5:
        call()
    times = {name: time.median for name, time in in_turn(calls, target.type, rounds, burst=0.1).items()}
    print(
        f"{1e3 * times['ours']:.2f} ms a step, against {1e3 * times['eager']:.2f} ms: "
        f"{times['eager'] / times['ours']:.2f}×"
    )
    if out:
        out.write_text(json.dumps(times))


if __name__ == "__main__":
    typer.run(main)
