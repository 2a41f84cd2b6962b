"""`python -m bench.interventions SCENE`: default runs against the simulator's counterfactual pictures."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from typer import Argument, Option

import cvae_fast as cf
from bench.models.garden import Garden
from cvae_fast.causal.graph import structural_hamming_distance
from cvae_fast.data.dataset import Data, Split
from cvae_fast.data.images import as_floats
from cvae_fast.data.scenes import SCENES, Scene
from cvae_fast.models.interface import ConceptModel
from cvae_fast.report.grids import Cell, as_image, grid
from cvae_fast.scoring.evaluate import against_simulator


def garden_data(scene: Garden) -> tuple[Data, torch.Tensor]:
    """The data without the sky, and the held-out pictures' values with it."""
    values = torch.from_numpy(scene.values()).float()
    images, held_out = scene.render(values), torch.from_numpy(scene.held_out(len(values)))
    train, test = (Split(images[rows], values[rows, : scene.labelled]) for rows in (~held_out, held_out))
    return Data(list(scene.concepts[: scene.labelled]), train, test), values[held_out]


def picture(model: ConceptModel, scene: Scene, image: torch.Tensor, values: torch.Tensor, path: Path) -> None:
    """One image with each concept set far from its own value, above the truth."""
    ours, truths = [Cell(image[0], "given")], [Cell(image[0], "given")]
    for i, name in enumerate(model.concepts):
        low, high = model.units.low[i].item(), model.units.high[i].item()
        value = round(low + (high - low) * (0.8 if values[0, i] < (low + high) / 2 else 0.2))
        ours.append(Cell(model.counterfactual(image, {name: value}).images[0], f"set {name} = {value}"))
        truths.append(Cell(scene.render(scene.counterfactual(values, {name: value}))[0], "the simulator's"))
    as_image(grid([ours, truths])).save(path, optimize=True)


def main(
    name: Annotated[str, Argument(help="pendulum, flow or garden.")],
    seed: Annotated[list[int] | None, Option(help="Repeatable; by default 0, 1 and 2.")] = None,
    labelled: Annotated[float, Option(help="The share of training images that keep their labels.")] = 1.0,
    runs: Annotated[Path, Option(help="Runs are kept here, and reused.")] = Path("runs"),
    grid_file: Annotated[Path | None, Option("--picture", help="Draw an example beside the truth.")] = None,
) -> None:
    scene = Garden() if name == "garden" else SCENES[name]
    data, truth = garden_data(scene) if isinstance(scene, Garden) else (data := cf.load_data(name), data.test.labels)
    hidden = torch.rand(len(data.train), 1, generator=torch.Generator().manual_seed(0)) >= labelled
    data = replace(data, train=replace(data.train, labels=data.train.labels.masked_fill(hidden, torch.nan)))
    images, values = Split(data.test.images, truth).sample(512)
    readings = []
    for each in seed or range(3):
        run = runs / (f"{name}-{each}" if labelled == 1 else f"{name}-{labelled:g}-{each}")
        model = cf.load(run) if run.exists() else cf.fit(data, each, run)
        scores, rng = cf.evaluate(model, data), np.random.default_rng(0)
        ratios = {}
        for concept, low, high in zip(model.concepts, model.units.low.tolist(), model.units.high.tolist(), strict=True):
            do = {concept: rng.uniform(low, high, len(images))}
            result = model.counterfactual(images, do).images
            ratios[concept] = against_simulator(result, scene, as_floats(images), values, do)
        print(
            f"seed {each}: MIC {scores['mic']:.1f}, TIC {scores['tic']:.1f}, PSNR {scores['psnr']:.1f}, "
            f"SHD {structural_hamming_distance(model.graph.edges, scene.edges)}, error ratios",
            ", ".join(f"{concept} {ratio:.3f}" for concept, ratio in ratios.items()),
            flush=True,
        )
        readings.append(model.encode(images))
    if len(readings) > 1:
        least = min(torch.corrcoef(by_seed).min().item() for by_seed in torch.stack(readings).permute(2, 0, 1))
        print(f"least correlation of a concept between seeds: {least:.5f}")
    if grid_file:
        picture(model, scene, images[100:101], values[100:101], grid_file)


if __name__ == "__main__":
    typer.run(main)
