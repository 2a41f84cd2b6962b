"""`python -m bench.ablation`: what each term of the objective buys, by training without it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import numpy as np
import torch
import typer
from torch import Tensor
from typer import Option

import cvae_fast as cf
from bench.interventions import SCENES, error_ratios, scene_data
from bench.models import Runs, trained
from cvae_fast.data.dataset import Split
from cvae_fast.data.pixels import as_floats

# Each term is tried on a scene that it is meant for, with that fraction of the labels.
TRIALS = {
    ("pendulum", 1.0): ("reconstruction", "label", "gate_rate", "consistency"),
    ("studio", 1.0): ("kl_extra", "leakage"),
    ("pendulum", 0.005): ("prior", "gauges"),
}


@contextmanager
def without(term: str) -> Iterator[None]:
    forward = cf.CausalVAE.forward

    def zeroed(*arguments: Any, **options: Any) -> dict[str, Tensor]:
        return {name: value * (name != term) for name, value in forward(*arguments, **options).items()}

    replacements = {
        "prior": patch("cvae_fast.train.unlabelled._likeliest", lambda model, values, errors: values),
        "gauges": patch("cvae_fast.train.read_unlabelled", lambda data: None),
    }
    with replacements.get(term, patch.object(cf.CausalVAE, "forward", zeroed)):
        yield


def main(
    term: Annotated[list[str] | None, Option(help="Repeatable; by default all.")] = None,
    steps: int = 1000,
    seed: int = 0,
    runs: Runs = Path("runs"),
) -> None:
    print("| scene | without | error ratio, causes | error ratio, effects | concept error | PSNR |")
    print("|---|---" + "|--:" * 4 + "|")
    for (name, labelled), terms in TRIALS.items():
        if not (chosen := [each for each in terms if each in (term or terms)]):
            continue
        scene = SCENES[name]
        data, truth = scene_data(scene, labelled)
        (images, values), effects = Split(data.test.images, truth).sample(512), {effect for _, effect in scene.edges}
        for each in ("nothing", *chosen):
            with without(each):
                model = trained(data, seed, runs / f"ablation-{name}-{labelled:g}-{each}-{steps}-{seed}", steps=steps)
            ratios, labels = error_ratios(model, scene, images, values), values[:, : len(data.concepts)]
            means = [np.mean([x for own, x in ratios.items() if (own in effects) == side]) for side in (False, True)]
            error = ((model.encode(images) - labels).abs().mean(0) / labels.std(0)).mean()
            with torch.no_grad():
                psnr = cf.metrics.psnr(model.decode(model.infer(as_floats(images))), as_floats(images))
            title = name if labelled == 1 else f"{name}, {labelled:.1%} labelled"
            print(f"| {title} | {each} | {means[0]:.3f} | {means[1]:.3f} | {error:.3f} | {psnr:.1f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
