"""`python -m bench.interventions SCENE`: default runs against the simulator's counterfactual pictures."""

from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import torch
import typer
from typer import Argument, Option

import cvae_fast as cf
from bench.models import Runs, trained
from bench.models.garden import Garden
from bench.models.studio import Studio
from cvae_fast.causal.graph import structural_hamming_distance
from cvae_fast.data.dataset import Data, Split
from cvae_fast.data.pixels import as_floats
from cvae_fast.data.scenes import SCENES as BUILT_IN
from cvae_fast.data.scenes import Scene
from cvae_fast.models.interface import ConceptModel
from cvae_fast.report.grids import Cell, as_image, grid, sweep_of

SCENES: dict[str, Scene] = {**BUILT_IN, "garden": Garden(), "studio": Studio()}


def scene_data(scene: Scene, labelled: float) -> tuple[Data, torch.Tensor]:
    """The data, with labels on that fraction or number of training pictures; and the held-out ones' values."""
    values = scene.values()
    held_out, count = scene.held_out(len(values)), getattr(scene, "labelled", None)
    table = pd.DataFrame(values[:, :count], columns=list(scene.concepts[:count]))
    training = np.random.default_rng(0).permutation(np.flatnonzero(~held_out))
    table.iloc[training[round(labelled if labelled > 1 else labelled * len(training)) :]] = np.nan
    kinds = dict.fromkeys(scene.concepts, "continuous") if count is None else None
    data = cf.load_data(scene.render(values), table.assign(split=np.where(held_out, "test", "train")), kinds=kinds)
    return data, torch.from_numpy(values[held_out])


def error_ratios(model: ConceptModel, scene: Scene, images: torch.Tensor, values: torch.Tensor) -> dict[str, float]:
    """New values span those of the held-out pictures, however few labels the model had."""
    ratios, rng = {}, np.random.default_rng(0)
    for variable, column in zip(model.variables, values.T, strict=False):
        do = {variable.name: variable.random(column.min().item(), column.max().item(), len(images), rng)}
        result = model.counterfactual(images, do).images
        truth = as_floats(scene.render(scene.counterfactual(values, do)))
        ratios[variable.name] = cf.metrics.error_ratio(result, truth, as_floats(images))
    return ratios


def picture(model: ConceptModel, scene: Scene, image: torch.Tensor, values: torch.Tensor, path: Path) -> None:
    """One image with each concept set far from its own value, above the truth."""
    ours, truths = [Cell(image[0], "given")], [Cell(image[0], "given")]
    for i, name in enumerate(model.concepts):
        sweep = sweep_of(model, i, 6)
        value = round(
            float(
                sweep[1 if len(sweep) > 3 else 0]
                if values[0, i] > sweep.mean()
                else sweep[-2 if len(sweep) > 3 else -1]
            ),
            2,
        )
        ours.append(Cell(model.counterfactual(image, {name: value}).images[0], f"{name} = {value:g}"))
        truths.append(Cell(scene.render(scene.counterfactual(values, {name: value}))[0], "the simulator's"))
    as_image(grid([ours, truths])).save(path, optimize=True)


def main(
    name: Annotated[str, Argument(help="pendulum, flow, garden or studio.")],
    seed: Annotated[list[int] | None, Option(help="Repeatable; by default 0, 1 and 2.")] = None,
    labelled: Annotated[float, Option(help="The fraction or number of training images that keep their labels.")] = 1.0,
    steps: int | None = None,
    runs: Runs = Path("runs"),
    grid_file: Annotated[Path | None, Option("--picture", help="Draw an example beside the truth.")] = None,
) -> None:
    scene = SCENES[name]
    data, truth = scene_data(scene, labelled)
    edges = {(cause, effect) for cause, effect in scene.edges if cause in data.concepts}
    images, values = Split(data.test.images, truth).sample(512)
    readings = []
    for each in seed or range(3):
        model = trained(data, each, runs / f"{name}-{labelled:g}-{steps or 'default'}-{each}", steps=steps)
        scores = cf.evaluate(model, data)
        ratios = error_ratios(model, scene, images, values)
        with torch.no_grad():
            alone = cf.metrics.psnr(model.decode(model.infer(as_floats(images))), as_floats(images))
        print(
            f"seed {each}: MIC {scores['mic']:.1f}, TIC {scores['tic']:.1f}, PSNR {scores['psnr']:.1f} "
            f"({alone:.1f} without the detail code), "
            f"SHD {structural_hamming_distance(model.graph.edges, edges)}, error ratios",
            ", ".join(f"{concept} {ratio:.3f}" for concept, ratio in ratios.items()),
            flush=True,
        )
        if model.takes_prior_knowledge:
            dependence = torch.corrcoef(model.noise(data.test.images).T).fill_diagonal_(0).abs().max()
            print(f"largest correlation between parts of the noise: {dependence:.3f}")
        readings.append(model.encode(images))
    if len(readings) > 1:
        least = min(torch.corrcoef(by_seed).min().item() for by_seed in torch.stack(readings).permute(2, 0, 1))
        print(f"least correlation of a concept between seeds: {least:.5f}")
    if grid_file:
        picture(model, scene, images[100:101], values[100:101], grid_file)


if __name__ == "__main__":
    typer.run(main)
